// Maths for games, in float32, on both devices. Public: see docs/game-contract.md.
#pragma once

#include "../portable.h"

// Forces a function inline, which keeps a small game's state in a GPU's registers.
#define PUFFER_INLINE PT_INLINE
// Before a loop: unroll it on a GPU, so that an array which it indexes can stay in registers.
#define PUFFER_UNROLL PT_UNROLL

#ifdef __CUDACC__
#define PT_LIBM(name) ::name
#else
#define PT_LIBM(name) __builtin_##name
#endif

namespace puffer {

using pt::i32;
using pt::i64;
using pt::u16;
using pt::u32;
using pt::u64;
using pt::u8;

constexpr float pi = 3.14159265358979f;
constexpr float largest = 3.402823466e38f;

template <class T>
PT_INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PT_INLINE T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
PT_INLINE T clamp(T x, T low, T high) {
  return puffer::min(puffer::max(x, low), high);
}

PT_INLINE int abs(int x) { return x < 0 ? -x : x; }
PT_INLINE float abs(float x) { return PT_LIBM(fabsf)(x); }
PT_INLINE float sqrt(float x) { return PT_LIBM(sqrtf)(x); }
PT_INLINE float floor(float x) { return PT_LIBM(floorf)(x); }
PT_INLINE float exp(float x) { return PT_LIBM(expf)(x); }
PT_INLINE float log(float x) { return PT_LIBM(logf)(x); }
PT_INLINE float pow(float x, float power) { return PT_LIBM(powf)(x, power); }
PT_INLINE float tanh(float x) { return PT_LIBM(tanhf)(x); }
PT_INLINE float atan2(float y, float x) { return PT_LIBM(atan2f)(y, x); }

// The nearest integer, with halves rounded away from zero.
PT_INLINE int nearest(float x) { return int(x + (x < 0 ? -0.5f : 0.5f)); }

// a * b, rounded before anything is added to it. A GPU fuses a plain product with the sum that
// follows, and the CPU build does not, so this is how a game gets the same bits on both.
PT_INLINE float product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

#ifdef __CUDACC__
PT_INLINE int count_bits(u64 bits) { return __popcll(bits); }
PT_INLINE int lowest_bit(u64 bits) { return __ffsll(i64(bits)) - 1; }
#else
PT_INLINE int count_bits(u64 bits) { return __builtin_popcountll(bits); }
PT_INLINE int lowest_bit(u64 bits) { return __builtin_ffsll(i64(bits)) - 1; }
#endif

struct SinCos {
  float sin, cos;
};

// Within 2e-7 for |angle| up to 10,000, and the same on both devices. CUDA's own sinf brings a slow
// path and a stack frame.
PT_INLINE SinCos sincos(float angle) {
  const int quarters = nearest(product(angle, 2 / pi));
  // π/2 in three parts, the first two short enough that their products are exact.
  const float q = float(quarters);
  const float x = angle - q * 1.5703125f - q * 4.837512969970703e-4f - product(q, 7.54979013e-8f);
  const float xx = product(x, x), xxxx = product(xx, xx);
  // Taylor's series, in pairs of terms that can be worked out side by side.
  const float odd =
      (product(xx, 1 / 120.f) - 1 / 6.f) + product(xxxx, product(xx, 1 / 362880.f) - 1 / 5040.f);
  const float even =
      (product(xx, 1 / 24.f) - 1 / 2.f) + product(xxxx, product(xx, 1 / 40320.f) - 1 / 720.f);
  const float s = x + product(product(x, xx), odd), c = 1 + product(xx, even);
  const float sine = quarters & 1 ? c : s, cosine = quarters & 1 ? -s : c;
  return quarters & 2 ? SinCos{-sine, -cosine} : SinCos{sine, cosine};
}

PT_INLINE float sin(float angle) { return puffer::sincos(angle).sin; }
PT_INLINE float cos(float angle) { return puffer::sincos(angle).cos; }

}  // namespace puffer
