// Python's operators, for the headers that puffer_train/games/translator writes. Each is harmless
// for any argument: where Python would raise, the caller notes it with `raise_if` and goes on.
#pragma once

#include "runner.h"

#ifdef __CUDACC__
#define PT_RARELY(condition) (condition)
#define PT_LARGE_METHOD PT_INLINE
#define PT_INFINITY (1.f / 0.f)
#define PT_NAN (0.f / 0.f)
// Written by a program, a header has unused variables, dead lines and tests of constants.
#pragma nv_diag_suppress 111, 128, 177, 186, 550, 549
#else
#define PT_RARELY(condition) __builtin_expect(bool(condition), 0)
#define PT_LARGE_METHOD __attribute__((noinline))  // a runner calls each from several places
#define PT_INFINITY __builtin_huge_valf()
#define PT_NAN __builtin_nanf("")
#endif

namespace pt::py {

constexpr int kLargestInt = 0x7fffffff;

PT_INLINE u32 bits_of(int x) { return u32(x); }
PT_INLINE u64 bits_of(i64 x) { return u64(x); }

// Keeps the first site that raises.
PT_INLINE void raise_if(bool wrong, int& raised, int site) {
  if (PT_RARELY(wrong)) raised = raised ? raised : site;
}

PT_INLINE int index(int at, int length, int& raised, int site) {
  if (PT_RARELY(u32(at) >= u32(length))) {
    at = int(u32(at) + u32(length));
    const bool outside = u32(at) >= u32(length);
    raise_if(outside, raised, site);
    return outside ? 0 : at;
  }
  return at;
}

// For an agent or a head, which is never counted from the end.
PT_INLINE int within(int at, int count, int& raised, int site) {
  const bool outside = u32(at) >= u32(count);
  raise_if(outside, raised, site);
  return outside ? 0 : at;
}

PT_INLINE int slice_end(int at, int length) {
  return at < 0 ? puffer::max(at + length, 0) : puffer::min(at, length);
}

PT_INLINE int saturated(i64 x) { return int(puffer::clamp<i64>(x, -kLargestInt - 1, kLargestInt)); }

// Whole numbers wrap: a signed overflow would let the compiler drop the test of an index.
template <class T>
PT_INLINE T add(T a, T b) {
  return T(bits_of(a) + bits_of(b));
}

template <class T>
PT_INLINE T sub(T a, T b) {
  return T(bits_of(a) - bits_of(b));
}

template <class T>
PT_INLINE T mul(T a, T b) {
  return T(bits_of(a) * bits_of(b));
}

template <class T>
PT_INLINE T floor_divide(T a, T b) {
  if (PT_RARELY(b == 0 || b == -1)) return sub(T(0), a);  // both may trap
  const T rest = a % b;
  return a / b - (b > 0 ? rest < 0 : rest > 0);
}

template <class T>
PT_INLINE T modulo(T a, T b) {
  if (PT_RARELY(b == 0 || b == -1)) return 0;
  const T rest = a % b;
  return (b > 0 ? rest < 0 : rest > 0) ? rest + b : rest;
}

PT_INLINE float modulo(float a, float b) {
  const float rest = PT_LIBM(fmodf)(a, b);
  if (rest == 0) return PT_LIBM(copysignf)(0.f, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

PT_INLINE float floor_divide(float a, float b) {
  const float rest = PT_LIBM(fmodf)(a, b);
  const float whole = PT_LIBM(rintf)((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  return whole == 0 ? PT_LIBM(copysignf)(0.f, a / b) : whole;
}

template <class T>
PT_INLINE T shift_left(T a, int count) {
  return u32(count) < 8 * sizeof(T) ? T(bits_of(a) << count) : 0;
}

template <class T>
PT_INLINE T shift_right(T a, int count) {
  return a >> puffer::min(u32(count), u32(8 * sizeof(T) - 1));
}

template <class T>
PT_INLINE T power(T base, T exponent) {
  T result = 1;
  for (; exponent > 0; exponent >>= 1, base = mul(base, base)) {
    if (exponent & 1) result = mul(result, base);
  }
  return result;
}

#ifndef __CUDACC__
template <class T>
bool power_overflows(T base, T exponent) {
  T result = 1;
  for (T i = 0; i < puffer::min(exponent, T(64)); ++i) {
    if (__builtin_mul_overflow(result, base, &result)) return true;
  }
  return false;
}
#endif

// Towards zero. NaN fails the test too.
template <class T>
PT_INLINE T truncated(float x, int& raised, int site) {
  constexpr float kLimit = sizeof(T) == 4 ? 0x1p31f : 0x1p63f;
  const bool fits = x >= -kLimit && x < kLimit;
  raise_if(!fits, raised, site);
  return T(fits ? x : 0.f);
}

PT_INLINE int range_length(int start, int stop, int step) {
  if (step > 0 ? start >= stop : start <= stop || step == 0) return 0;
  const u32 span = step > 0 ? u32(stop) - u32(start) : u32(start) - u32(stop);
  const u32 stride = step > 0 ? u32(step) : -u32(step);
  return int(puffer::min((span - 1) / stride + 1, u32(kLargestInt)));
}

// The contract's own is exact only up to 10,000.
PT_INLINE puffer::SinCos sincos(float angle) {
  if (PT_RARELY(!(puffer::abs(angle) <= 1e4f))) {
    constexpr double kTurn = 6.283185307179586;
    angle = float(angle - kTurn * PT_LIBM(rint)(angle / kTurn));
    if (!(puffer::abs(angle) <= 1e4f)) return {angle - angle, angle - angle + 1};
  }
  return puffer::sincos(angle);
}

// Rounded as `games.Random` does it, also on a GPU.
PT_INLINE float uniform(puffer::Random& random, float low, float high) {
  return low + puffer::product(high - low, random.uniform());
}

}  // namespace pt::py
