// The elementary functions of the operators, good to a few units in float32's last place.
//
// T is float or, on the CPU, a compiler vector of floats. A GPU uses its special-function units; a
// CPU uses branch-free polynomials, so a lane of any vector gets the same answer. NaN passes
// through.
#pragma once

#include "portable.h"

namespace pt {

constexpr float kLargest = 0x1.fffffep127f;
constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

PT_INLINE float infinity() { return bits_float(0x7F800000u); }
PT_INLINE float not_a_number() { return bits_float(0x7FC00000u); }

template <class T>
PT_INLINE T splat(float x) {
  return x - T{};
}

// Both give their first argument where it is NaN.
template <class T>
PT_INLINE T maximum(T a, T b) {
  return a < b ? b : a;
}

template <class T>
PT_INLINE T minimum(T a, T b) {
  return a > b ? b : a;
}

template <class T>
PT_INLINE T clamped(T x, float low, float high) {
  return minimum(maximum(x, splat<T>(low)), splat<T>(high));
}

template <class T>
PT_INLINE T magnitude(T x) {
  return maximum(x, -x);
}

#ifdef __CUDA_ARCH__

#define PT_SPECIAL_FUNCTION(name, instruction)      \
  PT_INLINE float name(float x) {                   \
    float y;                                        \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }
PT_SPECIAL_FUNCTION(fast_exp2, "ex2.approx.ftz.f32")
PT_SPECIAL_FUNCTION(fast_log2, "lg2.approx.ftz.f32")
PT_SPECIAL_FUNCTION(reciprocal, "rcp.approx.ftz.f32")
PT_SPECIAL_FUNCTION(fast_sqrt, "sqrt.approx.ftz.f32")
PT_SPECIAL_FUNCTION(fast_rsqrt, "rsqrt.approx.ftz.f32")
PT_SPECIAL_FUNCTION(rough_tanh, "tanh.approx.f32")
#undef PT_SPECIAL_FUNCTION

// The maximum in one instruction, for where a NaN is noticed some other way.
PT_INLINE float larger(float a, float b) { return fmaxf(a, b); }

// a * b + c in one instruction, where the compiler would choose two.
PT_INLINE float fused_sum(float a, float b, float c) { return __fmaf_rn(a, b, c); }

PT_INLINE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
PT_INLINE float fast_log(float x) { return fast_log2(x) * kLn2; }
PT_INLINE float cos_of_turns(float turns) { return -__cosf((turns - 0.5f) * 6.28318530717958648f); }

PT_INLINE float sigmoid(float x) { return reciprocal(1.0f + fast_exp(-x)); }

// It spends one special-function slot, not two, for an error of 3e-4: enough for bfloat16.
PT_INLINE float rough_sigmoid_of_twice(float x) { return 0.5f * rough_tanh(x) + 0.5f; }

#else

// The unsigned integers of T's shape.
template <class T>
struct Words {
  typedef u32 Type __attribute__((vector_size(sizeof(T))));
};
template <>
struct Words<float> {
  using Type = u32;
};

template <class T>
PT_INLINE T larger(T a, T b) {
  return maximum(a, b);
}

template <class T>
PT_INLINE T reciprocal(T x) {
  return 1.0f / x;
}

PT_INLINE float fused_sum(float a, float b, float c) { return a * b + c; }
PT_INLINE float fast_sqrt(float x) { return __builtin_sqrtf(x); }

template <class T>
PT_INLINE T fast_sqrt(T x) {
  for (unsigned lane = 0; lane < sizeof(T) / sizeof(float); ++lane) x[lane] = fast_sqrt(x[lane]);
  return x;
}

template <class T>
PT_INLINE T fast_rsqrt(T x) {
  return 1.0f / fast_sqrt(x);
}

// Exactly 0 below -87.7 and infinite above 88.4.
template <class T>
PT_INLINE T fast_exp(T x) {
  using Bits = typename Words<T>::Type;
  // Adding this leaves round(x / ln 2) + 127, the biased exponent, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  x = clamped(x, -88.0f, 88.8f);
  const T rounded = x * kLog2E + kRounder;
  const T power = rounded - kRounder;
  const T r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts
  T series = r * 8.2903141e-3f + 4.1897928e-2f;
  series = series * r + 1.6667636e-1f;
  series = series * r + 4.9999150e-1f;
  series = series * r + 9.9999970e-1f;
  series = series * r + 1.0f;
  return series * __builtin_bit_cast(T, __builtin_bit_cast(Bits, rounded) << 23);
}

// Of positive, normal numbers.
template <class T>
PT_INLINE T fast_log(T x) {
  using Bits = typename Words<T>::Type;
  constexpr u32 kRootHalf = 0x3F3504F3u, kOne = 0x3F800000u;
  // x = 2^power * m with m in [1/sqrt 2, sqrt 2), and log m = 2 atanh((m - 1) / (m + 1)).
  const Bits bits = __builtin_bit_cast(Bits, x) + (kOne - kRootHalf);
  const T power = __builtin_bit_cast(T, (bits >> 23) | 0x4B000000u) - (0x1p23f + 127.0f);
  const T m = __builtin_bit_cast(T, (bits & 0x007FFFFFu) + kRootHalf);
  const T s = (m - 1.0f) / (m + 1.0f), square = s * s;
  T series = square * (2.0f / 9) + 2.0f / 7;
  series = series * square + 2.0f / 5;
  series = series * square + 2.0f / 3;
  series = series * square + 2.0f;
  return x <= kLargest ? power * kLn2 + series * s : x;
}

// cos(2 pi turns), for turns in [0, 1].
template <class T>
PT_INLINE T cos_of_turns(T turns) {
  const T angle = (magnitude(turns - 0.5f) - 0.25f) * 6.28318530717958648f, square = angle * angle;
  T series = square * (-1.0f / 39916800) + 1.0f / 362880;
  series = series * square - 1.0f / 5040;
  series = series * square + 1.0f / 120;
  series = series * square - 1.0f / 6;
  return (series * square + 1.0f) * angle;
}

template <class T>
PT_INLINE T sigmoid(T x) {
  return reciprocal(1.0f + fast_exp(-x));
}

PT_INLINE float rough_sigmoid_of_twice(float x) { return sigmoid(2.0f * x); }

#endif

// log(1 + exp(-|x|)), with a small relative error however large x is.
template <class T>
PT_INLINE T softplus_excess(T x) {
  const T small = fast_exp(-magnitude(x));
  const T series = small * (1.0f - small * (0.5f - small * (1.0f / 3 - small * 0.25f)));
  return small < 0.04f ? series : fast_log(1.0f + small);
}

template <class T>
PT_INLINE T softplus(T x) {
  return maximum(x, T{}) + softplus_excess(x);
}

// exp(x) for a factor that is applied thousands of times, where a bias near 1 would compound.
template <class T>
PT_INLINE T decay_factor(T x) {
  const T series = 1.0f + x * (1.0f + x * (0.5f + x * (1.0f / 6 + x * (1.0f / 24))));
  return magnitude(x) < 0.04f ? series : fast_exp(x);
}

}  // namespace pt
