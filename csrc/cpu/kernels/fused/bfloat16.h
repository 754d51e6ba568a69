// The matrix product with both factors rounded to bfloat16 and its sums in float32, by AMX or by
// AVX-512 BF16. Both take numbers in pairs that are adjacent in depth.
#pragma once

#include "matrix.h"

namespace pt::PT_ISA {

// A right factor's pairs lie as (columns / 16, pair_depth(depth), 16), padded with zeros.
constexpr i64 pair_depth(i64 depth) { return round_up(depth, 32) / 2; }

void pack_pairs(i64 depth, i64 columns, const float* from, i64 depth_stride, i64 column_stride,
                float* pairs);

void multiply_pairs(Arithmetic arithmetic, Product size, Left left, Right right, float* out,
                    i64 out_stride, bool add);

}  // namespace pt::PT_ISA
