// One step back in time of GAE or V-trace.
#pragma once

#include "elementary.h"

namespace pt {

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
