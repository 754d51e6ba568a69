// The fused engine's storage and its one matrix product.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "cpu/kernel.h"
#include "cpu/simd.h"

namespace pt::PT_ISA {

// A block of the product is kBlockRows x kPanel, and fills most of the registers.
constexpr int kBlockRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kLine = 16;  // floats in a cache line

constexpr i64 divide_up(i64 x, i64 unit) { return (x + unit - 1) / unit; }
constexpr i64 round_up(i64 x, i64 unit) { return divide_up(x, unit) * unit; }

PT_INLINE void prefetch(const float* start, i64 count) {
  for (i64 i = 0; i < count; i += kLine) __builtin_prefetch(start + i, 0, 2);
}

// Of products. The later two are in bfloat16.h. Mirrored in puffer_train/engines/fused_cpu.py.
enum class Arithmetic : i64 { float32, avx512_bf16, amx };

// That this processor and this instruction set have. With each, they have those before it.
Arithmetic fastest_arithmetic();

// A product's left factor, read one number at a time and so at any strides.
struct Left {
  const float* data;
  i64 row_stride, depth_stride;
};

// A product's right factor, read in panels of kPanel adjacent columns.
struct Right {
  const float* data;
  i64 depth_stride, panel_stride;
  bool in_pairs = false;  // of bfloat16, which have an order of their own
};

// Zeros at first. Rows are whole cache lines, so a vector may run past the last column.
class Matrix {
 public:
  Matrix() = default;
  // An odd number of lines in a row spreads a column over all of the cache's sets.
  Matrix(i64 rows, i64 columns) : Matrix(rows, columns, (divide_up(columns, kLine) | 1) * kLine) {}
  static Matrix dense(i64 rows, i64 columns) { return {rows, columns, round_up(columns, kLine)}; }

  i64 rows() const { return rows_; }
  i64 columns() const { return columns_; }
  i64 stride() const { return stride_; }
  float* operator[](i64 row) const { return data_.get() + row * stride_; }

  Left left() const { return {data_.get(), stride_, 1}; }
  Left transposed() const { return {data_.get(), 1, stride_}; }
  Right right() const { return {data_.get(), stride_, kPanel}; }

 private:
  static constexpr std::align_val_t kAlignment{kLine * sizeof(float)};
  struct Free {
    void operator()(float* data) const { operator delete(data, kAlignment); }
  };

  Matrix(i64 rows, i64 columns, i64 stride) : rows_(rows), columns_(columns), stride_(stride) {
    const std::size_t bytes = rows * stride * sizeof(float);
    data_.reset(static_cast<float*>(std::memset(operator new(bytes, kAlignment), 0, bytes)));
  }

  i64 rows_ = 0, columns_ = 0, stride_ = 0;
  std::unique_ptr<float, Free> data_;
};

// A right factor as that arithmetic reads it fastest.
class Packed {
 public:
  Packed() = default;
  Packed(Arithmetic arithmetic, i64 depth, i64 columns);

  // Columns [first, last), where `first` begins a panel.
  void fill(const float* from, i64 depth_stride, i64 column_stride, i64 first, i64 last);
  Right right() const { return {panels_[0], kPanel, panels_.stride(), in_pairs_}; }

 private:
  i64 depth_ = 0;
  bool in_pairs_ = false;
  Matrix panels_;
};

struct Product {
  i64 rows, columns, depth;
};

// out = left · right, or with `add`, out += left · right. Columns are rounded up to whole vectors.
// An element is summed in order of depth, so its bits do not depend on the rows around it.
void multiply(Arithmetic arithmetic, Product size, Left left, Right right, float* out,
              i64 out_stride, bool add = false);

PT_INLINE void multiply(Arithmetic arithmetic, Product size, Left left, Right right,
                        const Matrix& out, bool add = false) {
  multiply(arithmetic, size, left, right, out[0], out.stride(), add);
}

// to[column][row] = from[row][column].
void transpose(i64 rows, i64 columns, const float* from, i64 from_stride, float* to, i64 to_stride);

}  // namespace pt::PT_ISA
