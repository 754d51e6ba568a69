// One observed feature as the network takes it. T is float or a CPU vector.
#pragma once

#include "elementary.h"

namespace pt {

template <class T>
PT_INLINE T scaled_feature(T raw, T center, T scale, T limit) {
#ifdef __CUDA_ARCH__
  // Half the instructions, but it loses NaN. Whoever produces observations reports that.
  return fminf(fmaxf((raw - center) * scale, -limit), limit);
#else
  return minimum(maximum((raw - center) * scale, -limit), limit);
#endif
}

}  // namespace pt
