// cp.async, mbarriers and TMA. A copy poisons its destination when it is issued and lands as late as it
// may, so both reading too soon and reusing a slot too soon give NaN.
#include "machine.h"

namespace emu {
constexpr u64 MBARRIER_MARK = 0xFFFFBA55FFFFBA55;

static u32 offset_of(u32 address) { return (u8*)cluster_shared(address) - block_of(address).shared; }

static Mbarrier& mbarrier_at(u32 address) {
  auto* word = (u64*)cluster_shared(address);
  check(word, 8, 8, false);
  if (*word != MBARRIER_MARK)
    fail("the mbarrier at %u of block %u is not initialised, or was overwritten", offset_of(address), block_of(address).index);
  return block_of(address).mbarriers[offset_of(address)];
}

static void advance(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.phase ^= 1;
  barrier.pending = barrier.expected;
}

void mbarrier_init(u32 address, u32 count) {
  if (count < 1 || count >= 1 << 20) fail("an mbarrier cannot count %u arrivals", count);
  check(shared(address), 8, 8, false);
  *(u64*)shared(address) = MBARRIER_MARK;
  mbarrier_at(address) = {0, count, count};
}

void mbarrier_expect(u32 address, u32 bytes) {
  if ((mbarrier_at(address).bytes += bytes) >= 1 << 20) fail("an mbarrier cannot expect a mebibyte");
}

void mbarrier_arrive(u32 address, u32 count) {
  Mbarrier& barrier = mbarrier_at(address);
  if ((barrier.pending -= count) < 0) fail("more arrivals than the mbarrier at %u expects", offset_of(address));
  advance(barrier);
}

bool mbarrier_wait(u32 address, u32 parity) {
  shared(address);
  if (parity > 1) fail("a phase parity of %u", parity);
  sleep_while(mbarrier_at(address).phase, parity, "an mbarrier");
  return true;
}

static void complete_on(u32 address, std::function<void()> effect) {
  Mbarrier& barrier = mbarrier_at(address);
  if (launch.eager) effect();
  else barrier.in_flight.push_back(std::move(effect));
}

bool land_copies_for(const u64* watched) {
  for (Block& block : blocks)
    for (auto& [offset, barrier] : block.mbarriers)
      if (watched == &barrier.phase && !barrier.in_flight.empty()) {
        for (u64 phase = barrier.phase; phase == barrier.phase && !barrier.in_flight.empty(); barrier.in_flight.pop_front())
          barrier.in_flight.front()();
        return true;
      }
  return false;
}

void copy_async(u32 address, u64 from, u32 bytes, u32 source_bytes) {
  if (source_bytes > bytes) fail("cp.async of %u bytes from a source of %u", bytes, source_bytes);
  if (source_bytes) check(global(from), source_bytes, bytes, false);
  void* to = shared(address);
  check(to, bytes, bytes, true);
  memset(to, POISON, bytes);
  current->copies.issue([=, issuer = current] {
    Thread* running = std::exchange(current, issuer);
    check(to, bytes, bytes, true);
    memset(mempcpy(to, (void*)from, source_bytes), 0, bytes - source_bytes);
    current = running;
  });
}

void copy_commit() { current->copies.commit(); }
void copy_wait(u32 groups_left) { current->copies.finish(groups_left); }

void copy_arrive(u32 address) {
  // The earlier copies now belong to the mbarrier; their groups stay behind, empty.
  Queue earlier = current->copies;
  current->copies.open.clear();
  for (auto& group : current->copies.groups) group.clear();
  complete_on(address, [=]() mutable {
    earlier.commit();
    earlier.finish(0);
    mbarrier_arrive(address, 1);
  });
}

// One 16-byte chunk of a box: where it is in shared memory, and the part that is inside the tensor.
struct Chunk { u32 address; u8* global; u32 bytes; };

static std::vector<Chunk> chunks_of(u64 map_address, Coordinates coordinates, u32 address) {
  const TensorMap& map = *(TensorMap*)map_address;
  const int* start = coordinates.begin();
  if (map.magic != TENSOR_MAP_MAGIC) fail("this is not a tensor map");
  if (map.rank != coordinates.size()) fail("%zu coordinates for a tensor map of rank %u", coordinates.size(), map.rank);
  if (address % 128) fail("misaligned: a TMA box at byte %u of shared memory", offset_of(address));
  if (start[0] * (int)map.element_bytes % 16) fail("misaligned: a TMA box starts at element %d of a row", start[0]);
  long row_bytes = map.box[0] * map.element_bytes, rows = 1;
  if (map.swizzle_bytes && row_bytes != map.swizzle_bytes) fail("rows narrower than their swizzle are not emulated");
  for (u32 axis = 1; axis < map.rank; axis++) rows *= map.box[axis];

  std::vector<Chunk> chunks;
  for (long row = 0; row < rows; row++) {
    u8* row_start = (u8*)map.address;
    bool inside = true;
    for (long axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      long position = start[axis] + rest % map.box[axis];
      inside &= position >= 0 && position < (long)map.shape[axis];
      row_start += position * map.strides[axis];
    }
    for (long byte = 0; byte < row_bytes; byte += 16) {
      long position = (long)start[0] * map.element_bytes + byte;
      long left = inside && position >= 0 ? (long)map.shape[0] * map.element_bytes - position : 0;
      chunks.push_back({swizzled(address + row * row_bytes + byte, map.swizzle_bytes), row_start + position, (u32)std::clamp(left, 0l, 16l)});
    }
  }
  return chunks;
}

static void load_box(u32 to, u64 map, Coordinates start, u32 address) {
  if (&block_of(to) != &block_of(address)) fail("a TMA box and its mbarrier are in different blocks");
  std::vector<Chunk> chunks = chunks_of(map, start, to);
  for (Chunk& chunk : chunks) {
    if (chunk.bytes) check(chunk.global, chunk.bytes, 16, false);
    memset(async_shared(chunk.address, 16, true), POISON, 16);
  }
  complete_on(address, [=] {
    for (const Chunk& chunk : chunks)
      memset(mempcpy(cluster_shared(chunk.address), chunk.global, chunk.bytes), 0, 16 - chunk.bytes);
    Mbarrier& barrier = mbarrier_at(address);
    barrier.bytes -= 16 * chunks.size();
    advance(barrier);
  });
}

void store_async(Registers registers, u32 to, u32 address) {
  if (&block_of(to) != &block_of(address)) fail("an st.async and its mbarrier are in different blocks");
  std::string bytes;
  for (void* each : registers) bytes.append((char*)each, 4);
  check(cluster_shared(to), bytes.size(), bytes.size(), true);
  memset(cluster_shared(to), POISON, bytes.size());
  mbarrier_at(address);
  complete_on(address, [=] {
    memcpy(cluster_shared(to), bytes.data(), bytes.size());
    Mbarrier& barrier = mbarrier_at(address);
    barrier.bytes -= bytes.size();
    advance(barrier);
  });
}

void copy_to_block(u32 to, u32 from, u32 bytes, u32 address) {
  if (&block_of(to) != &block_of(address)) fail("a bulk copy and its mbarrier are in different blocks");
  if (&block_of(to) == &block_of(from)) fail("a bulk copy within one block");
  if ((to | from | bytes) % 16) fail("a bulk copy that is not in units of 16 bytes");
  std::string issued;
  for (u32 byte = 0; byte < bytes; byte += 16) issued.append((char*)async_shared(from + byte, 16, false), 16);
  memset(cluster_shared(to), POISON, bytes);
  complete_on(address, [=] {
    if (memcmp(cluster_shared(from), issued.data(), bytes)) fail("shared memory changed under a bulk copy");
    memcpy(cluster_shared(to), issued.data(), bytes);
    Mbarrier& barrier = mbarrier_at(address);
    barrier.bytes -= bytes;
    advance(barrier);
  });
}

void tensor_load(u32 to, u64 map, Coordinates start, u32 barrier, int multicast_mask) {
  if (multicast_mask < 0) return load_box(to, map, start, barrier);
  for (u32 rank = 0; rank < 16; rank++)
    if (multicast_mask >> rank & 1) load_box(map_to_rank(to, rank), map, start, map_to_rank(barrier, rank));
}

void tensor_store(u64 map, Coordinates start, u32 from) {
  shared(from);
  if (std::min(start) < 0) fail("a TMA store at a negative coordinate");
  std::vector<Chunk> chunks = chunks_of(map, start, from);
  std::string issued;
  for (Chunk& chunk : chunks) {
    if (chunk.bytes) check(chunk.global, chunk.bytes, 16, true);
    issued.append((char*)async_shared(chunk.address, 16, false), 16);
  }
  current->bulk_stores.issue([=] {
    for (size_t index = 0; index < chunks.size(); index++) {
      const Chunk& chunk = chunks[index];
      if (memcmp(cluster_shared(chunk.address), &issued[16 * index], chunk.bytes))
        fail("byte %u of shared memory changed while a TMA store was reading it", offset_of(chunk.address));
      memcpy(chunk.global, &issued[16 * index], chunk.bytes);
    }
  });
}

void bulk_commit() { current->bulk_stores.commit(); }
void bulk_wait(u32 groups_left) { current->bulk_stores.finish(groups_left); }
}  // namespace emu
