// RMSNorm's arguments and arithmetic. T is float or a CPU vector.
#pragma once

#include "ops/array.h"

namespace pt {

// Rows are contiguous. The backward pass recomputes each row's scale.
struct NormArguments {
  Array x, weight;
  Array out;  // backward: its gradient
  Array x_gradient;
  Array weight_partials;  // (parts, width) float32, to be summed; absent where not wanted
  i64 rows, width, parts;
  Real eps;
};

PT_INLINE float rms_scale(float sum_of_squares, float per_element, float eps) {
  return fast_rsqrt(sum_of_squares * per_element + eps);
}

// `weighted` is the output's gradient times the weight; `mean_product` is the row's mean of
// weighted * x.
template <class T>
PT_INLINE T rmsnorm_gradient(T x, T weighted, float scale, float mean_product) {
  return (weighted - x * (scale * scale * mean_product)) * scale;
}

}  // namespace pt
