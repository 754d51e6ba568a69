// The arguments of `advantages`.
#pragma once

#include "../advantages.h"
#include "ops/array.h"

namespace pt {

// (B, T), with T contiguous.
struct AdvantageArguments {
  Array rewards, values, next_values, ended, ratios, out;
  Array setting_tensors[4];  // each takes the place of its number
  i64 batch, steps;
  Real numbers[4];

  PT_INLINE float setting(int i) const {
    return setting_tensors[i] ? setting_tensors[i].get(0) : numbers[i].value;
  }

  PT_INLINE AdvantageSettings settings() const {
    return {setting(0), setting(1), ratios ? setting(2) : 1.0f, ratios ? setting(3) : 1.0f};
  }
};

}  // namespace pt
