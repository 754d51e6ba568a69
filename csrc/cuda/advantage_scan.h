// GAE and V-trace: a warp takes a sequence from its end, 32 steps at a time, and composes the
// steps' maps A -> delta + carry * A by doubling.
#pragma once

#include "advantages.h"
#include "cuda/operators.h"

namespace pt {

// `terms_at(step)` gives a step's AdvantageTerms, and `store(step, advantage)` takes its result.
template <class TermsAt, class Store>
PT_INLINE void scan_advantages(i64 steps, TermsAt terms_at, Store store) {
  const int lane = threadIdx.x % kWarp;
  float later = 0.0f;
  for (i64 first = (parts_of(steps, kWarp) - 1) * kWarp; first >= 0; first -= kWarp) {
    const i64 step = first + lane;
    AdvantageTerms<float> terms{0.0f, 0.0f};
    if (step < steps) terms = terms_at(step);
    PT_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float delta = __shfl_down_sync(kWholeWarp, terms.delta, distance);
      const float carry = __shfl_down_sync(kWholeWarp, terms.carry, distance);
      if (lane + distance < kWarp) terms = {terms.delta + terms.carry * delta, terms.carry * carry};
    }
    const float advantage = terms.delta + terms.carry * later;
    if (step < steps) store(step, advantage);
    later = __shfl_sync(kWholeWarp, advantage, 0);
  }
}

}  // namespace pt
