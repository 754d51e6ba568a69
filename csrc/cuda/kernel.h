// Declares a kernel that several runs can share. Under PT_LOCKSTEP it takes a table with each
// run's arguments, and blockIdx.z is the run. Its body is the same, and so are its results.
#pragma once

#include "portable.h"

#ifdef PT_LOCKSTEP

namespace pt {

// Mirrored in puffer_train/backend/lockstep.py.
constexpr int kMostRuns = 64, kMostArgumentBytes = 32760;

template <class First, class... Rest>
struct Arguments {
  Arguments<First> first;
  Arguments<Rest...> rest;

  template <auto kBody, class... Before>
  PT_INLINE void pass(const Before&... before) const {
    rest.template pass<kBody>(before..., first.value);
  }
};

template <class Last>
struct alignas(8) Arguments<Last> {
  static_assert(alignof(Last) <= 8);
  Last value;

  template <auto kBody, class... Before>
  PT_INLINE void pass(const Before&... before) const {
    kBody(before..., value);
  }
};

// It goes by value, as a kernel reads its parameters with no register to hold them.
template <class Body>
struct RunTable;

template <class... Parameters>
struct RunTable<void(Parameters...)> {
  static constexpr int kFitting = kMostArgumentBytes / sizeof(Arguments<Parameters...>);
  Arguments<Parameters...> runs[kFitting < kMostRuns ? kFitting : kMostRuns];
};

}  // namespace pt

#define PT_RUN_KERNEL_WITH(attributes, name, ...)                            \
  PT_INLINE void name##_of_run(__VA_ARGS__);                                 \
  extern "C" __global__ void attributes name(                                \
      const __grid_constant__ pt::RunTable<decltype(name##_of_run)> table) { \
    table.runs[blockIdx.z].pass<name##_of_run>();                            \
  }                                                                          \
  PT_INLINE void name##_of_run(__VA_ARGS__)

#else

#define PT_RUN_KERNEL_WITH(attributes, name, ...) \
  extern "C" __global__ void attributes name(__VA_ARGS__)

#endif

#define PT_RUN_KERNEL(name, ...) PT_RUN_KERNEL_WITH(, name, __VA_ARGS__)
