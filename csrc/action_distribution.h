// The distribution that a policy's head describes: categorical heads, then Gaussian values.
//
// T is float for one row, or a CPU vector with a row in each lane. A row's parts are anything that
// can be indexed, in the order of puffer_train/core/schema.py:
//   head[i]     T: every head's logits, then the means
//   legal[i]    a condition for each logit (bool, a byte or a vector comparison), or `AllLegal`
//   actions[i]  T: each head's index, then the continuous values
//   log_std[i]  float
#pragma once

#include "elementary.h"

#ifdef __CUDACC__
#define PT_LAMBDA
#else
#define PT_LAMBDA __attribute__((always_inline))
#endif

namespace pt {

template <int kValue>
struct Constant {
  PT_INLINE constexpr operator int() const { return kValue; }
};

// Sizes known when compiling: every loop unrolls, so that a row can live in registers.
template <int kContinuous, int... kSizes>
struct FixedActions {
  static constexpr int heads = sizeof...(kSizes), logits = (0 + ... + kSizes);
  static constexpr int continuous = kContinuous;

  // Calls visit(the head's number, the index of its first logit, its size).
  template <class Visit>
  PT_INLINE void for_each_head([[maybe_unused]] Visit visit) const {
    [[maybe_unused]] int number = 0, first = 0;
    ((visit(number++, first, Constant<kSizes>{}), first += kSizes), ...);
  }
};

struct RuntimeActions {
  const int* sizes;
  int heads, logits, continuous;

  template <class Visit>
  PT_INLINE void for_each_head(Visit visit) const {
    for (int number = 0, first = 0; number < heads; first += sizes[number++]) {
      visit(number, first, sizes[number]);
    }
  }
};

struct AllLegal {
  PT_INLINE constexpr bool operator[](i64) const { return true; }
};

// The log-probability of an illegal action. It is finite so that p * log p is 0.
constexpr float kImpossible = -1e30f;
constexpr float kHalfLogTwoPi = 0.918938533204672742f;

template <class T, class Condition>
PT_INLINE T masked(T logit, Condition legal) {
  return legal ? logit : splat<T>(-infinity());
}

// The logarithm of a weight in [0, 1], given the largest logit.
template <class T>
PT_INLINE T log_weight(T logit, T top) {
  return maximum(logit - top, splat<T>(kImpossible));
}

// One categorical head, summed up.
template <class T>
struct Softmax {
  T top, total, log_total, entropy;

  // From the sums of weight and of weight * log weight. The floor on the total, which is at least 1
  // anyway if any action is legal, keeps a row without one finite.
  static PT_INLINE Softmax from_sums(T top, T total, T moment) {
    total = maximum(total, splat<T>(1.0f));
    const T log_total = fast_log(total);
    return {top, total, log_total, log_total - moment * reciprocal(total)};
  }

  PT_INLINE T logprob(T logit) const { return log_weight(logit, top) - log_total; }
  PT_INLINE T weight(T logit) const { return fast_exp(log_weight(logit, top)); }
};

// Of logit(0) ... logit(size - 1), which are already masked.
template <class T, class Size, class Logit>
PT_INLINE Softmax<T> softmax(Size size, Logit logit) {
  T top = splat<T>(-kLargest), total{}, moment{};
  PT_UNROLL
  for (int i = 0; i < size; ++i) top = maximum(top, logit(i));
  PT_UNROLL
  for (int i = 0; i < size; ++i) {
    const T logarithm = log_weight(logit(i), top), weight = fast_exp(logarithm);
    total += weight;
    moment += weight * logarithm;
  }
  return Softmax<T>::from_sums(top, total, moment);
}

// `deviations` is (action - mean) / std.
template <class T>
PT_INLINE T gaussian_logprob(T deviations, float log_std) {
  return -0.5f * deviations * deviations - (log_std + kHalfLogTwoPi);
}

PT_INLINE float gaussian_entropy(float log_std) { return log_std + (kHalfLogTwoPi + 0.5f); }

}  // namespace pt
