// 16 x 16 matrices that a warp holds together, eight elements to a lane, for the tensor cores.
#pragma once

#include "cuda/device.h"

namespace pt {

constexpr int kSide = 16, kOwn = 8;

PT_INLINE constexpr int tiles_for(int size) { return (size + kSide - 1) / kSide; }
PT_INLINE int lane() { return threadIdx.x % kWarp; }
PT_INLINE int warp() { return threadIdx.x / kWarp; }
// The same, in a way that shows the compiler that all lanes agree.
PT_INLINE int uniform_warp() { return __shfl_sync(kWholeWarp, warp(), 0); }

// A lane's elements lie in two rows and four columns.
PT_INLINE constexpr int row_slot(int element) { return element / 2 % 2; }
PT_INLINE constexpr int column_slot(int element) { return element / 4 * 2 + element % 2; }
PT_INLINE constexpr int element_at(int row, int column) {
  return column / 2 * 4 + row * 2 + column % 2;
}
PT_INLINE int row_of(int element) { return lane() / 4 + 8 * row_slot(element); }
PT_INLINE int column_of(int element) { return element / 4 * 8 + lane() % 4 * 2 + element % 2; }

using Tile = uint4;  // bfloat16
constexpr u32 kPairOfOnes = 0x3F803F80u;

struct Sums {
  float at[kOwn] = {};
  PT_INLINE float& operator[](int element) { return at[element]; }
  PT_INLINE float operator[](int element) const { return at[element]; }
};

PT_INLINE Tile rounded(const Sums& x) {
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]),
          pack_bf16(x[6], x[7])};
}

PT_INLINE Sums widened(Tile x) {
  return {{low_bf16(x.x), high_bf16(x.x), low_bf16(x.y), high_bf16(x.y), low_bf16(x.z),
           high_bf16(x.z), low_bf16(x.w), high_bf16(x.w)}};
}

PT_INLINE Tile transposed(Tile x) {
  return {transpose_8x8(x.x), transpose_8x8(x.z), transpose_8x8(x.y), transpose_8x8(x.w)};
}

// sums += a times the transpose of b.
PT_INLINE void multiply_add(Sums& sums, Tile a, Tile b) {
  mma_16x8x16(sums.at, a, b.x, b.z);
  mma_16x8x16(sums.at + 4, a, b.y, b.w);
}

// Every row of `sums` gains, in column i, the sum of row i of b. No shuffle does this as cheaply.
PT_INLINE void add_row_sums(Sums& sums, Tile b) {
  multiply_add(sums, Tile{kPairOfOnes, kPairOfOnes, kPairOfOnes, kPairOfOnes}, b);
}

PT_INLINE Tile squared(Tile x) {
  return {square_bf16_pair(x.x), square_bf16_pair(x.y), square_bf16_pair(x.z),
          square_bf16_pair(x.w)};
}

// In global memory, on its way to registers: each lane's share in one piece.
struct StoredTile {
  Tile lanes[kWarp];

  PT_INLINE void store(Tile x) { lanes[lane()] = x; }
  PT_INLINE Tile load() const { return __ldcg(lanes + lane()); }  // leaves L1 to the weights
  PT_INLINE Tile load_often() const { return load_through_l1(lanes + lane()); }
};

}  // namespace pt
