// ldmatrix, mma.sync and wgmma.
//
// The register layouts are the PTX ISA's matrix fragments, as CUTLASS states them in
// include/cute/atom/mma_traits_sm80.hpp; the shared layouts are the canonical ones that it documents in
// mma_traits_sm90_gmma.hpp. Lane l is in group l / 4, at place l % 4. With P elements to a register:
//   A, register r, element e: row group + 8 (r % 2), k = P place + e + 4 P (r / 2)
//   B, register r, element e: column group,          k = P place + e + 4 P r
//   C and D, element i:       row group + 8 (i / 2 % 2), column 2 place + i % 2 + 8 (i / 4)
#include <memory>

#include "machine.h"

namespace emu {
using Row = float[32];  // one row of A or column of B, along k

static void* at(Registers registers, int index) { return registers.begin()[index]; }

void move_matrices(Registers registers, u32 row_address, bool transposed, bool is_store) {
  struct Lane { Registers registers; u16* row; bool transposed, is_store; } mine{registers, nullptr, transposed, is_store};
  if (lane() < 8 * registers.size()) check(mine.row = (u16*)shared(row_address), 16, 16, is_store);
  with_warp("ldmatrix or stmatrix", &mine, [](void** payloads) {
    auto lanes = (Lane**)payloads;
    for (int l = 0; l < 32; l++)
      for (size_t matrix = 0; matrix < lanes[l]->registers.size(); matrix++)
        for (int half = 0; half < 2; half++) {
          int row = l / 4, column = l % 4 * 2 + half;
          if (lanes[l]->transposed) std::swap(row, column);
          u16 &stored = lanes[8 * matrix + row]->row[column], &held = ((u16*)at(lanes[l]->registers, matrix))[half];
          if (lanes[l]->is_store) stored = held;
          else held = stored;
        }
  });
}

static void gather_a(Row* rows, int l, Type type, Registers registers) {
  int packed = 4 / width_of(type);
  for (size_t r = 0; r < registers.size(); r++)
    for (int e = 0; e < packed; e++)
      rows[l / 4 + 8 * (r % 2)][packed * (l % 4) + e + 4 * packed * (r / 2)] = element(type, at(registers, r), e);
}

static float product(const Row* a, const Row* b, int k_count, int l, int i) {
  const float *row = a[l / 4 + 8 * (i / 2 % 2)], *column = b[2 * (l % 4) + i % 2 + 8 * (i / 4)];
  float sum = 0;  // exact for integers: 32 products of bytes stay below 2^24
  for (int k = 0; k < k_count; k++) sum += row[k] * column[k];
  return sum;
}

// Element i of d becomes that of c, if there is a c, plus the product.
static void accumulate(Type type, void* const* d, void* const* c, int i, float product) {
  if (type == Type::f32) *(float*)d[i] = (c ? *(float*)c[i] : 0) + product;
  else if (type == Type::s32) *(int*)d[i] = (c ? *(int*)c[i] : 0) + (int)product;
  else ((u16*)d[i / 2])[i % 2] = encode(type, (c ? element(type, c[i / 2], i % 2) : 0) + product);
}

void mma(Type sum, Type a_type, Type b_type, Registers d, Registers a, Registers b, Registers c) {
  struct Lane { Type sum, a_type, b_type; Registers d, a, b, c; } mine{sum, a_type, b_type, d, a, b, c};
  with_warp("mma.sync", &mine, [](void** payloads) {
    auto lanes = (Lane**)payloads;
    Lane& first = *lanes[0];
    Row a[16], b[8];
    int packed = 4 / width_of(first.a_type), b_registers = first.b.size();
    for (int l = 0; l < 32; l++) {
      gather_a(a, l, first.a_type, lanes[l]->a);
      for (int r = 0; r < b_registers; r++)
        for (int e = 0; e < packed; e++)
          b[l / 4][packed * (l % 4) + e + 4 * packed * r] = element(first.b_type, at(lanes[l]->b, r), e);
    }
    for (int l = 0; l < 32; l++)
      for (int i = 0; i < 4; i++)
        accumulate(first.sum, lanes[l]->d.begin(), lanes[l]->c.begin(), i, product(a, b, 4 * packed * b_registers, l, i));
  });
}

// m16n8k8, with one element to a register.
void mma_f64(Registers d, Registers a, Registers b, Registers c) {
  struct Lane { Registers d, a, b, c; } mine{d, a, b, c};
  with_warp("mma.sync", &mine, [](void** payloads) {
    auto lanes = (Lane**)payloads;
    double a[16][8], b[8][8];
    for (int l = 0; l < 32; l++) {
      for (int r = 0; r < 4; r++) a[l / 4 + 8 * (r % 2)][l % 4 + 4 * (r / 2)] = *(double*)at(lanes[l]->a, r);
      for (int r = 0; r < 2; r++) b[l / 4][l % 4 + 4 * r] = *(double*)at(lanes[l]->b, r);
    }
    for (int l = 0; l < 32; l++)
      for (int i = 0; i < 4; i++) {
        double sum = *(double*)at(lanes[l]->c, i);
        for (int k = 0; k < 8; k++) sum += a[l / 4 + 8 * (i / 2)][k] * b[2 * (l % 4) + i % 2][k];
        *(double*)at(lanes[l]->d, i) = sum;
      }
  });
}

// The shared memory that a wgmma in flight reads, which must not change until it is waited for.
struct Operands {
  struct Chunk { u8* place; u8 bytes[16]; };
  std::vector<Chunk> chunks;

  void read(Row* rows, int row_count, Type type, u64 descriptor, bool transposed) {
    u32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
    u32 mode = (u32[]){0, 128, 64, 32}[descriptor >> 62], pitch = mode ? mode : 16;
    if (descriptor & 0x3FFFC000C000C000) fail("the descriptor %#llx has a base offset or stray bits", descriptor);
    int width = width_of(type), per_chunk = 16 / width, per_pitch = pitch / width;
    if (transposed && width != 2) fail("only 16-bit wgmma operands can be transposed");
    for (int row = 0; row < row_count; row += transposed ? per_chunk : 1)
      for (int k = 0; k < 2 * per_chunk; k += transposed ? 1 : per_chunk) {
        u32 offset = !transposed ? row % 8 * pitch + row / 8 * stride + k / per_chunk * (mode ? 16 : leading)
                                 : row % per_pitch * width + row / per_pitch * (mode ? leading : stride) +
                                       k % 8 * pitch + k / 8 * (mode ? stride : leading);
        Chunk chunk{async_shared(map_to_rank(swizzled(start + offset, mode), cluster_rank()), 16, false)};
        memcpy(chunk.bytes, chunk.place, 16);
        chunks.push_back(chunk);
        for (int e = 0; e < per_chunk; e++) (transposed ? rows[row + e][k] : rows[row][k + e]) = element(type, chunk.bytes, e);
      }
  }

  void release() {
    for (Chunk& chunk : std::exchange(chunks, {}))
      if (memcmp(chunk.place, chunk.bytes, 16))
        fail("byte %ld of shared memory changed while a wgmma was reading it", chunk.place - current->block->shared);
  }
};

void wgmma(Wgmma instruction, Registers d, Registers a) {
  if (!current->wgmma_fenced) fail("wgmma with no wgmma.fence before it");
  struct Lane { Wgmma instruction; Registers a; std::shared_ptr<Operands> operands; std::vector<float> products; } mine{instruction, a};
  with_warp_group("wgmma", &mine, [](void** payloads) {
    auto lanes = (Lane**)payloads;
    Wgmma& first = lanes[0]->instruction;
    auto operands = std::make_shared<Operands>();
    static Row a[64], b[256];
    if (!lanes[0]->a.size()) operands->read(a, 64, first.a, first.a_descriptor, first.a_transposed);
    operands->read(b, first.n, first.b, first.b_descriptor, first.b_transposed);
    for (int t = 0; t < 128; t++) gather_a(a + t / 32 * 16, t % 32, first.a, lanes[t]->a);
    for (int t = 0; t < 128; t++) {
      if (lanes[t]->instruction.a_descriptor != first.a_descriptor || lanes[t]->instruction.b_descriptor != first.b_descriptor)
        fail("threads 0 and %d of a warp group give wgmma different descriptors", t);
      lanes[t]->operands = operands;
      lanes[t]->products.resize(first.n / 2);
      for (int i = 0; i < first.n / 2; i++)
        lanes[t]->products[i] = first.a_scale * first.b_scale * product(a + t / 32 * 16, b, 32 / width_of(first.a), t % 32, i);
    }
  });
  if (launch.eager) mine.operands->chunks.clear();
  // Until the wait, the accumulators keep their old values.
  current->wgmmas.issue([instruction, d = std::vector<void*>(d), operands = mine.operands, products = std::move(mine.products)] {
    operands->release();
    for (size_t i = 0; i < products.size(); i++)
      accumulate(instruction.sum, d.data(), instruction.accumulate ? d.data() : nullptr, i, products[i]);
  });
}

void wgmma_fence() { current->wgmma_fenced = true; }
void wgmma_commit() { current->wgmmas.commit(); }

void wgmma_wait(u32 groups_left) {
  current->wgmmas.finish(groups_left);
}
}  // namespace emu
