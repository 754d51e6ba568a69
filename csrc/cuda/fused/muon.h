// Newton-Schulz steps on one matrix, in a block's shared memory.
#pragma once

#include "cuda/fused/products.h"
#include "optimizer.h"

namespace pt {

template <int kRows, int kColumns>
struct MuonShared {
  static constexpr bool kTall = kRows >= kColumns;
  static constexpr int kShort = kTall ? kColumns : kRows, kLong = kTall ? kRows : kColumns;

  SharedMatrix<kShort, kShort> gram, polynomial;
  SharedMatrix<kRows, kColumns, true> matrix;

  // Of Y, which is the matrix, or its transpose if that is taller.
  template <bool kOfRows>
  PT_INLINE auto lines() const {
    if constexpr (kOfRows == kTall) {
      return matrix.rows();
    } else {
      return matrix.columns();
    }
  }
  PT_INLINE void store(int row, int column, Tile tile) {
    matrix.store(kTall ? row : column, kTall ? column : row, kTall ? tile : transposed(tile));
  }
};

// Every thread of a block of kWarps warps calls it, once the matrix is stored. The matrix times
// `shrink` has a norm of at most 1. A step is Y = a·Y + Y·(b·G + c·G²), with G = Yᵀ·Y.
template <int kWarps, int kRows, int kColumns>
PT_INLINE void orthogonalize(MuonShared<kRows, kColumns>& shared, float shrink) {
  constexpr int kShort = MuonShared<kRows, kColumns>::kShort;
  constexpr int kLong = MuonShared<kRows, kColumns>::kLong;
  // Two teams halve the square matrices. More would spend longer reading them than they save.
  constexpr int kTeams = kShort % 2 == 0 && 2 * kShort <= kWarps ? 2 : 1, kSpan = kShort / kTeams;
  const int own = uniform_warp(), row = own % kShort, first = own / kShort * kSpan;
  const bool squares = own < kTeams * kShort;
  const auto rows = shared.template lines<true>();
  const auto columns = shared.template lines<false>();
#pragma unroll 1
  for (int step = 0; step < kNewtonSchulzSteps; ++step, shrink = 1.0f) {
    const NewtonSchulz factors = newton_schulz(step);
    Product<1, kSpan, kShort> gram, square;
    sync_for_products();
    if (squares) {
      gram.start(columns, row, columns.from(first));
      gram.finish();
      PT_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        PT_UNROLL
        for (float& x : gram.at[0][i].at) x *= shrink * shrink;
        shared.gram.store(row, first + i, rounded(gram.at[0][i]));
      }
    }
    sync_for_products();
    if (squares) {
      square.start(shared.gram.rows(), row, shared.gram.rows().from(first));
      square.finish();
      PT_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        Sums sums = widened(rounded(gram.at[0][i]));
        PT_UNROLL
        for (int e = 0; e < kOwn; ++e)
          sums[e] = factors.b * sums[e] + factors.c * square.at[0][i][e];
        shared.polynomial.store(row, first + i, rounded(sums));
      }
    }
    sync_for_products();
    // A warp reads and writes whole rows of Y, so it can work in place.
    for (int line = own; line < kLong; line += kWarps) {
      Product<1, kShort, kLong> change;
      change.start(rows, line, shared.polynomial.rows());
      change.finish();
      PT_UNROLL
      for (int i = 0; i < kShort; ++i) {
        Sums sums = widened(rows.left(line, i));
        __syncwarp();
        PT_UNROLL
        for (int e = 0; e < kOwn; ++e)
          sums[e] = shrink * (factors.a * sums[e] + change.at[0][i][e]);
        shared.store(line, i, rounded(sums));
      }
    }
  }
  __syncthreads();
}

}  // namespace pt
