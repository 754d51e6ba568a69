// CUDA's built-in names on a CPU. Blocks run one after another, and a block's threads are fibers.
#pragma once

#include <math.h>

struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

namespace emulator {

using Word = unsigned long long;

extern bool has_awaited;  // the last kernel

unsigned char* dynamic_bytes();
int lane();
// Waits for `threads` threads, or for all that are still running if that is 0.
void block_barrier(int number, int threads);
// Waits until another thread changes the number.
void await_change(const int& number);
// Waits for the lanes of `mask`, and gives each of them the 32 lanes' `bytes` (64 at most).
const unsigned char (*exchange(unsigned mask, const void* value, int bytes))[64];

template <class T>
T from_lane(unsigned mask, T value, int source) {
  __builtin_memcpy(&value, exchange(mask, &value, sizeof value)[source], sizeof value);
  return value;
}

template <int... kIndex>
struct Indices {};

template <class... Arguments, int... kIndex>
void call(void (*kernel)(Arguments...), [[maybe_unused]] void** values, Indices<kIndex...>) {
  kernel(*static_cast<Arguments*>(values[kIndex])...);
}

template <int kCount, int... kIndex>
constexpr auto indices() {
  if constexpr (kCount == 0) {
    return Indices<kIndex...>{};
  } else {
    return indices<kCount - 1, kCount - 1, kIndex...>();
  }
}

template <class... Arguments>
void call(void (*kernel)(Arguments...), void** values) {
  call(kernel, values, indices<sizeof...(Arguments)>());
}

}  // namespace emulator

#define EMULATED_VECTORS(name, T)                            \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)

inline void __syncthreads() { emulator::block_barrier(0, 0); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::from_lane(mask, 0, 0); }
inline void __threadfence() {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __trap() { __builtin_trap(); }

template <class T>
T __shfl_sync(unsigned mask, T x, int source, int width = 32) {
  return emulator::from_lane(mask, x, emulator::lane() / width * width + (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int apart, int = 32) {
  return emulator::from_lane(mask, x, emulator::lane() ^ apart);
}

template <class T>
T __shfl_up_sync(unsigned mask, T x, int apart, int width = 32) {
  const int own = emulator::lane();
  return emulator::from_lane(mask, x, own % width >= apart ? own - apart : own);
}

template <class T>
T __shfl_down_sync(unsigned mask, T x, int apart, int width = 32) {
  const int own = emulator::lane();
  return emulator::from_lane(mask, x, own % width + apart < width ? own + apart : own);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const auto votes = emulator::exchange(mask, &vote, 1);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane][0] != 0) << lane;
  return bits & mask;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

inline int __syncthreads_count(bool vote) {
  static int votes = 0;
  votes += vote;
  __syncthreads();
  const int result = votes;
  __syncthreads();
  votes = 0;
  __syncthreads();
  return result;
}

inline bool __syncthreads_or(bool vote) { return __syncthreads_count(vote) != 0; }

#define EMULATED_ATOMIC(name, result)       \
  template <class T, class U>               \
  T name(T* address, U operand) {           \
    const T old = *address, x = T(operand); \
    *address = result;                      \
    return old;                             \
  }
EMULATED_ATOMIC(atomicAdd, old + x)
EMULATED_ATOMIC(atomicOr, old | x)
EMULATED_ATOMIC(atomicExch, x)
EMULATED_ATOMIC(atomicMin, x < old ? x : old)
EMULATED_ATOMIC(atomicMax, x > old ? x : old)
EMULATED_ATOMIC(atomicInc, old >= x ? 0 : old + 1)

#define EMULATED_LOAD(name)  \
  template <class T>         \
  T name(const T* address) { \
    return *address;         \
  }
EMULATED_LOAD(__ldg)
EMULATED_LOAD(__ldcg)
EMULATED_LOAD(__ldcs)

template <class T>
void __stwb(T* address, T x) {
  *address = x;
}

template <class T>
void __stcs(T* address, T x) {
  *address = x;
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(emulator::Word x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float cospif(float x) { return float(cos(M_PI * x)); }
