// MFMA and WMMA with one square block of `size` rows. Lane l holds row l % size of A and column l % size
// of B and of the sums; its part is l / size. The layouts are those that AMD's matrix instruction
// calculator (ROCm/amd_matrix_instruction_calculator) prints for CDNA2, CDNA3, RDNA3 and RDNA4:
//
//                 k of input element e, with E to a lane    row of sum i
//   MFMA          E part + e                                4 part + i % 4 + (256 / size) (i / 4)
//   gfx11 WMMA    e; both halves of the wave hold it all    2 i + part
//   gfx12 WMMA    E part + e                                8 part + i
//
// The calculator lacks CDNA4, whose wider instructions follow the MFMA rule. For gfx12's 16-bit types it
// interleaves k in fours; A and B are permuted alike, so the sums are the same.
#include "machine.h"

namespace emu {
static int row_of_sum(Family family, int size, int part, int i) {
  if (family == Family::mfma) return 4 * part + i % 4 + 256 / size * (i / 4);
  return family == Family::wmma_gfx11 ? 2 * i + part : 8 * part + i;
}

void amd_matrix(Family family, int size, int k, Type type, const void* a, const void* b, void* sums) {
  struct Lane { Family family; int size, k; Type type; const void *a, *b; void* sums; } mine{family, size, k, type, a, b, sums};
  with_warp("a matrix instruction", &mine, [](void** payloads) {
    auto lanes = (Lane**)payloads;
    auto [family, size, k_count, type, _a, _b, _sums] = *lanes[0];
    int lane_count = launch.lanes;
    bool replicated = family == Family::wmma_gfx11;
    int held = replicated ? k_count : k_count * size / lane_count;
    float a[32][64], b[32][64];
    for (int l = 0; l < lane_count; l++) {
      Lane &lane = *lanes[l], &twin = *lanes[l % size];
      if (replicated && (memcmp(lane.a, twin.a, held * width_of(type)) || memcmp(lane.b, twin.b, held * width_of(type))))
        fail("lanes %d and %d must give gfx11's WMMA the same operands", l % size, l);
      for (int e = 0; e < held; e++) {
        int k = replicated ? e : l / size * held + e;
        a[l % size][k] = element(type, lane.a, e);
        b[l % size][k] = element(type, lane.b, e);
      }
    }
    for (int l = 0; l < lane_count; l++)
      for (int i = 0; i < size * size / lane_count; i++) {
        float sum = 0, *row = a[row_of_sum(family, size, l / size, i)];
        for (int k = 0; k < k_count; k++) sum += row[k] * b[l % size][k];
        if (type == Type::s8) ((int*)lanes[l]->sums)[i] += (int)sum;
        else ((float*)lanes[l]->sums)[i] += sum;
      }
  });
}
}  // namespace emu
