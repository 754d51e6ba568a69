// RMSNorm around a product. W rmsnorm(x) is taken as (W x) r, with r = 1 / rms(x), from the sums of
// squares that whoever wrote x left.
//
// Backward, with c = (W x) r and its gradient d: the products take r d, and x's gradient is
// Wᵀ (r d) - x k, where the `pull` k = r² (d · c) / width.
#pragma once

#include "cuda/layered/panels.h"
#include "elementary.h"

namespace pt {

constexpr float kRmsEps = 1e-5f;

// Sums down the columns of a matrix lie in parts: (columns of panels, parts, 64).
template <class T>
PT_INLINE T& part_of(T* sums, u32 parts, u32 column, u32 part) {
  return sums[u64(column / kPanel * parts + part) * kPanel + column % kPanel];
}

// One of those sums on its way from memory. A few parts are not waited for until it is used.
template <int kParts>
class PendingSum {
 public:
  PT_INLINE void start(const float* sums, u32 column) {
    const float* const first = &part_of(sums, kParts, column, 0);
    PT_UNROLL
    for (int i = 0; i < kParts; ++i) {
      held_[i % kHeld] = i < kHeld ? first[i * kPanel] : held_[i % kHeld] + first[i * kPanel];
    }
  }

  PT_INLINE float total() const {
    float sum = held_[0];
    PT_UNROLL
    for (int i = 1; i < kHeld && i < kParts; ++i) sum += held_[i];
    return sum;
  }

 private:
  static constexpr int kHeld = 4;
  float held_[kHeld];
};

PT_INLINE float inverse_rms(float squares, float inverse_width) {
  return fast_rsqrt(squares * inverse_width + kRmsEps);
}

PT_INLINE float norm_pull(float dot, float inverse_rms, float inverse_width) {
  return dot * (inverse_rms * inverse_rms * inverse_width);
}

}  // namespace pt
