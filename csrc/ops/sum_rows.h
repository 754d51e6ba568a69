// The arguments of the second stage of a sum, which takes the place of atomics.
#pragma once

#include "ops/array.h"

namespace pt {

struct SumArguments {
  Array partials;  // (parts, width) float32
  Array total;     // (width,)
  i64 parts, width;
};

}  // namespace pt
