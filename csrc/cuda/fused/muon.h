// Newton-Schulz steps on one matrix, in a block's shared memory.
#pragma once

#include "cuda/fused/tiles.h"
#include "optimizer.h"

namespace pt {

template <int kRows, int kColumns>
struct MuonShared {
  static constexpr bool kTall = kRows > kColumns;
  static constexpr int kShort = kTall ? kColumns : kRows, kLong = kTall ? kRows : kColumns;

  SharedMatrix<kRows, kColumns> matrix;
  SharedTile gram[kShort][kShort], polynomial[kShort][kShort];

  // X is the matrix, or its transpose if that is wider. These give its tile, or that transposed.
  template <bool kTransposed>
  PT_INLINE Tile x(int row, int column) const {
    return kTall ? matrix.template load<!kTransposed>(column, row)
                 : matrix.template load<kTransposed>(row, column);
  }
  PT_INLINE void store_transposed_x(int row, int column, Tile tile) {
    matrix.store(kTall ? column : row, kTall ? row : column, kTall ? tile : transposed(tile));
  }
};

// Every thread of a block of kWarps warps calls it, once the matrix is stored and the block has
// synchronised. The matrix times `shrink` has a norm of at most 1.
template <int kWarps, int kRows, int kColumns>
PT_INLINE void orthogonalize(MuonShared<kRows, kColumns>& shared, float shrink) {
  constexpr int kShort = MuonShared<kRows, kColumns>::kShort;
  constexpr int kLong = MuonShared<kRows, kColumns>::kLong;
  // Both square matrices are symmetric, so a tile on or below the diagonal gives its mirror too.
  const auto fill_symmetric = [&](auto& matrix, const auto& compute) {
    for (int i = warp(); i < kShort * (kShort + 1) / 2; i += kWarps) {
      int row = 0, column = i;
      while (column > row) column -= ++row;
      const Tile tile = rounded(compute(row, column));
      matrix[row][column].store(tile);
      if (row != column) matrix[column][row].store(transposed(tile));
    }
    __syncthreads();
  };
#pragma unroll 1
  for (int step = 0; step < kNewtonSchulzSteps; ++step, shrink = 1.0f) {
    const NewtonSchulz factors = newton_schulz(step);
    fill_symmetric(shared.gram, [&](int row, int column) {
      Sums sums[2];  // two chains of products, as each waits for the one before
      PT_UNROLL
      for (int k = 0; k < kLong; ++k) {
        multiply_add(sums[k % 2], shared.template x<false>(row, k),
                     shared.template x<false>(column, k));
      }
      PT_UNROLL
      for (int e = 0; e < kOwn; ++e) sums[0][e] = (sums[0][e] + sums[1][e]) * shrink * shrink;
      return sums[0];
    });
    fill_symmetric(shared.polynomial, [&](int row, int column) {
      Sums sums;
      PT_UNROLL
      for (int k = 0; k < kShort; ++k) {
        multiply_add(sums, shared.gram[row][k].load(), shared.gram[column][k].load());
      }
      const Sums gram = widened(shared.gram[row][column].load());
      PT_UNROLL
      for (int e = 0; e < kOwn; ++e) sums[e] = factors.b * gram[e] + factors.c * sums[e];
      return sums;
    });
    // A warp reads and writes whole columns of X, so it can work in place.
    for (int column = warp(); column < kLong; column += kWarps) {
      Tile old[kShort];  // transposed, as the results are
      PT_UNROLL
      for (int k = 0; k < kShort; ++k) old[k] = shared.template x<true>(k, column);
      Sums sums[kShort];
      PT_UNROLL
      for (int row = 0; row < kShort; ++row) {
        PT_UNROLL
        for (int k = 0; k < kShort; ++k)
          multiply_add(sums[row], old[k], shared.polynomial[row][k].load());
      }
      __syncwarp();
      PT_UNROLL
      for (int row = 0; row < kShort; ++row) {
        const Sums before = widened(old[row]);
        PT_UNROLL
        for (int e = 0; e < kOwn; ++e)
          sums[row][e] = shrink * (factors.a * before[e] + sums[row][e]);
        shared.store_transposed_x(row, column, rounded(sums[row]));
      }
    }
    __syncthreads();
  }
}

}  // namespace pt
