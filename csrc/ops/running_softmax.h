// A softmax summed up in one pass, by the lanes of a CPU vector or by a team of GPU threads.
#pragma once

#include "action_distribution.h"

namespace pt {

template <class T>
struct RunningSoftmax {
  T top = splat<T>(-kLargest), total{}, moment{};

  // In batches, as raising `top` costs an exponential.
  template <int kCount>
  PT_INLINE void add(const T (&logits)[kCount]) {
    T highest = top;
    PT_UNROLL
    for (int i = 0; i < kCount; ++i) highest = larger(highest, logits[i]);
    raise(highest);
    T weights{}, moments{};
    PT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const T weight = fast_exp(logits[i] - top);
      weights += weight;
      moments += weight * larger(splat<T>(kImpossible), logits[i] - top);
    }
    total += weights;
    moment += moments;
  }

  PT_INLINE void raise(T highest) {
    const T shift = log_weight(top, highest), rescale = fast_exp(shift);
    moment = (moment + total * shift) * rescale;
    total *= rescale;
    top = highest;
  }

  template <class Team>
  PT_INLINE Softmax<float> finish() {
    const float highest = Team::max(top);
    raise(splat<T>(highest));
    return Softmax<float>::from_sums(highest, Team::sum(total), Team::sum(moment));
  }
};

}  // namespace pt
