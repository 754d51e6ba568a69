// How the layered kernels keep a bfloat16 matrix: in panels of 64 x 64, one column of panels after
// another, padded with finite numbers. A panel lies in global memory as the tensor cores want it in
// shared memory, so fetching it is one plain copy, and it serves a product in either direction.
#pragma once

#include "cuda/fused/tiles.h"

namespace pt {

constexpr int kPanel = 64, kPanelTiles = kPanel / kSide;
constexpr int kRowBytes = 2 * kPanel, kPanelBytes = kPanel * kRowBytes;

// Of eight columns of a row. Each of eight rows has them in another order, and so in other banks.
PT_INLINE int octet_offset(int row, int octet) { return row * kRowBytes + (octet ^ row % 8) * 16; }

// Packed in puffer_train/engines/layered/panels.py.
struct Panels {
  u8* data;
  i64 rows;  // of panels

  PT_INLINE u8* panel(i64 row, i64 column) const {
    return data + (column * rows + row) * kPanelBytes;
  }

  PT_INLINE bf16* element(u32 row, u32 column) const {
    u8* const first = panel(row / kPanel, column / kPanel);
    return reinterpret_cast<bf16*>(first + octet_offset(row % kPanel, column % kPanel / 8)) +
           column % 8;
  }

  // `column` is a multiple of 8.
  PT_INLINE uint4& octet(u32 row, u32 column) const {
    return *reinterpret_cast<uint4*>(element(row, column));
  }
};

// The row that a lane names for `load_8x8s`, of the tile at these lines and this depth, in tiles.
// kAcross says that lines are the panel's columns.
template <bool kAcross>
PT_INLINE int tile_offset(int line, int k) {
  const int lines = 2 * line + lane() / 8 % 2, depth = 2 * k + lane() / 16;
  return kAcross ? octet_offset(8 * depth + lane() % 8, lines)
                 : octet_offset(8 * lines + lane() % 8, depth);
}

// Adds up each of 8 numbers over the lanes of equal lane() % 4. A lane gets sum lane() / 4.
PT_INLINE float sum_over_quads(float (&x)[8]) {
  PT_UNROLL
  for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane() & 4 * half;
    PT_UNROLL
    for (int i = 0; i < half; ++i) {
      const float kept = upper ? x[half + i] : x[i], given = upper ? x[i] : x[half + i];
      x[i] = kept + __shfl_xor_sync(kWholeWarp, given, 4 * half);
    }
  }
  return x[0];
}

}  // namespace pt
