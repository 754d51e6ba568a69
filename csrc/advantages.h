// What the end of an episode means for values, and one step back in time of GAE or V-trace.
#pragma once

#include "elementary.h"

namespace pt {

// A row's `next_value`, as puffer_train/collect/base.py has it. A truncated episode has ended too.
PT_INLINE float bootstrap(bool ended, bool truncated, float final_value, float following_value) {
  return truncated ? final_value : ended ? 0.0f : following_value;
}

// In the order of `Settings`.
struct AdvantageSettings {
  float gamma, gae_lambda, rho_clip, c_clip;
};

// A step's advantage is delta + carry * the next step's.
template <class T>
struct AdvantageTerms {
  T delta, carry;
};

// GAE has a ratio and clips of 1.
template <class T, class Condition>
PT_INLINE AdvantageTerms<T> advantage_terms(T reward, T value, T next_value, Condition ended,
                                            T ratio, const AdvantageSettings& settings) {
  const T rho = minimum(ratio, splat<T>(settings.rho_clip));
  const T c = minimum(ratio, splat<T>(settings.c_clip));
  return {rho * (reward + settings.gamma * next_value - value),
          ended ? T{} : settings.gamma * settings.gae_lambda * c};
}

}  // namespace pt
