#include "matrix.h"

#include <algorithm>

#include "bfloat16.h"

namespace pt::PT_ISA {
namespace {

// A panel of this depth stays in the first cache, and this many rows beside it in the second.
constexpr i64 kDepthBlock = std::max(4096 / kPanel, 128), kRowBlock = 32 * kBlockRows;

template <int kRows, int kVectors>
PT_INLINE void multiply_block(i64 depth, Left left, Right right, float* out, i64 out_stride,
                              bool add) {
  Vec sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors, vector = i % kVectors;
    sums[row][vector] = add ? load(out + row * out_stride + vector * kLanes) : Vec{};
  }
#pragma GCC unroll 2
  for (; depth > 0; --depth, left.data += left.depth_stride, right.data += right.depth_stride) {
    Vec columns[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      columns[vector] = load(right.data + vector * kLanes);
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = splat(left.data[row * left.row_stride]);
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] += factor * columns[vector];
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors, vector = i % kVectors;
    store(out + row * out_stride + vector * kLanes, sums[row][vector]);
  }
}

// Takes blocks of kRows while that leaves no block too short to hide the latency of its sums.
template <int kRows, int kVectors>
void multiply_rows(i64 rows, i64 depth, Left left, Right right, float* out, i64 out_stride,
                   bool add) {
  for (; rows == kRows || rows >= kRows + std::min(kRows, 4); rows -= kRows) {
    multiply_block<kRows, kVectors>(depth, left, right, out, out_stride, add);
    left.data += kRows * left.row_stride;
    out += kRows * out_stride;
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_rows<kRows - 1, kVectors>(rows, depth, left, right, out, out_stride, add);
  }
}

template <int kVectors = kPanelVectors>
PT_INLINE void multiply_panel(Product size, Left left, Right right, float* out, i64 out_stride,
                              bool add) {
  if (size.columns > (kVectors - 1) * kLanes) {
    multiply_rows<kBlockRows, kVectors>(size.rows, size.depth, left, right, out, out_stride, add);
  } else if constexpr (kVectors > 1) {
    multiply_panel<kVectors - 1>(size, left, right, out, out_stride, add);
  }
}

}  // namespace

void multiply(Arithmetic arithmetic, Product size, Left left, Right right, float* out,
              i64 out_stride, bool add) {
  if (arithmetic != Arithmetic::float32)
    return multiply_pairs(arithmetic, size, left, right, out, out_stride, add);
  for (i64 k = 0; k < size.depth; k += kDepthBlock) {
    for (i64 row = 0; row < size.rows; row += kRowBlock) {
      Left rows = left;
      rows.data += row * left.row_stride + k * left.depth_stride;
      for (i64 column = 0; column < size.columns; column += kPanel) {
        Right panel = right;
        panel.data += column / kPanel * right.panel_stride + k * right.depth_stride;
        const Product part{std::min(size.rows - row, kRowBlock), size.columns - column,
                           std::min(size.depth - k, kDepthBlock)};
        multiply_panel(part, rows, panel, out + row * out_stride + column, out_stride, add || k);
      }
    }
  }
}

void transpose(i64 rows, i64 columns, const float* from, i64 from_stride, float* to,
               i64 to_stride) {
  for (i64 first = 0; first < rows; first += kLine) {
    const i64 last = std::min(first + kLine, rows);
    for (i64 column = 0; column < columns; ++column) {
      for (i64 row = first; row < last; ++row) {
        to[column * to_stride + row] = from[row * from_stride + column];
      }
    }
  }
}

Packed::Packed(Arithmetic arithmetic, i64 depth, i64 columns)
    : depth_(depth),
      in_pairs_(arithmetic != Arithmetic::float32),
      panels_(Matrix::dense(divide_up(columns, kPanel),
                            (in_pairs_ ? pair_depth(depth) : depth) * kPanel)) {}

void Packed::fill(const float* from, i64 depth_stride, i64 column_stride, i64 first, i64 last) {
  if (in_pairs_) {
    return pack_pairs(depth_, last - first, from + first * column_stride, depth_stride,
                      column_stride, panels_[first / kPanel]);
  }
  for (; first < last; first += kPanel) {
    const i64 width = std::min<i64>(kPanel, last - first);
    float* panel = panels_[first / kPanel];
    for (i64 k = 0; k < depth_; ++k) {
      for (i64 j = 0; j < width; ++j) {
        panel[k * kPanel + j] = from[k * depth_stride + (first + j) * column_stride];
      }
    }
  }
}

}  // namespace pt::PT_ISA
