// One register of floats, on whichever instruction set this object is compiled for.
//
// `Vec` has the arithmetic operators, also against a float; a comparison gives a `Mask`, and
// `mask ? a : b` chooses by lane. The functions of elementary.h take it.
#pragma once

#include "elementary.h"

namespace pt {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Mask = i32 __attribute__((vector_size(4 * kLanes)));
using Bits = u32 __attribute__((vector_size(4 * kLanes)));

// Storage only: they are loaded into, and stored from, floats.
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

PT_INLINE Vec splat(float x) { return x - Vec{}; }

PT_INLINE Mask lane_numbers() {
  Mask numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

#ifdef __AVX2__
// GCC makes a comparison and a blend of the general form.
template <>
PT_INLINE Vec maximum(Vec a, Vec b) {
  Vec result;
  asm("vmaxps %2, %1, %0" : "=v"(result) : "v"(b), "v"(a));
  return result;
}

template <>
PT_INLINE Vec minimum(Vec a, Vec b) {
  Vec result;
  asm("vminps %2, %1, %0" : "=v"(result) : "v"(b), "v"(a));
  return result;
}
#endif

// Lane i receives lane i ^ kDistance.
template <int kDistance>
PT_INLINE Vec exchange(Vec x) {
#ifdef __clang__
  Vec result = x;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = x[lane ^ kDistance];
  return result;
#else
  return __builtin_shuffle(x, lane_numbers() ^ kDistance);
#endif
}

template <int kDistance = kLanes / 2>
PT_INLINE float sum_lanes(Vec x) {
  x += exchange<kDistance>(x);
  if constexpr (kDistance > 1) return sum_lanes<kDistance / 2>(x);
  return x[0];
}

template <int kDistance = kLanes / 2>
PT_INLINE float max_lanes(Vec x) {
  x = maximum(x, exchange<kDistance>(x));
  if constexpr (kDistance > 1) return max_lanes<kDistance / 2>(x);
  return x[0];
}

// Loads and stores need no alignment. Narrowing rounds to the nearest, ties to even.

namespace simd {

// A typedef, as Clang ignores the alignment of an alias.
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4)));
using Halves = u16 __attribute__((vector_size(2 * kLanes)));

PT_INLINE Bits load_halves(const void* from) {
  Halves halves;
  __builtin_memcpy(&halves, from, sizeof halves);
#ifdef __AVX2__
  Bits bits;
  asm("vpmovzxwd %1, %0" : "=v"(bits) : "v"(halves));
  return bits;
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

PT_INLINE void store_halves(void* to, Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  __builtin_memcpy(to, &halves, sizeof halves);
}

}  // namespace simd

PT_INLINE Vec load(const float* from) { return *reinterpret_cast<const simd::LooseVec*>(from); }
PT_INLINE void store(float* to, Vec x) { *reinterpret_cast<simd::LooseVec*>(to) = x; }

PT_INLINE Vec load(const bf16* from) { return Vec(simd::load_halves(from) << 16); }

PT_INLINE void store(bf16* to, Vec x) {
  const Bits bits = Bits(x), rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  simd::store_halves(to, x == x ? rounded : Bits{} + 0x7fc0u);
}

PT_INLINE Vec load(const f16* from) {
  const Bits half = simd::load_halves(from), shifted = (half & 0x7fffu) << 13;
  const Bits magnitude = shifted >= 0x0f800000u ? shifted | 0x7f800000u  // infinite or NaN
                                                : Bits(Vec(shifted) * 0x1p112f);
  return Vec(magnitude | (half & 0x8000u) << 16);
}

PT_INLINE void store(f16* to, Vec x) {
  const Vec size = Vec(Bits(x) & 0x7fffffffu);
  const Bits normal = (Bits(size) - (112u << 23) + 0xfffu + (Bits(size) >> 13 & 1u)) >> 13;
  const Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));  // the addition rounds
  const Bits beyond = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits magnitude = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : beyond;
  simd::store_halves(to, magnitude | (Bits(x) >> 16 & 0x8000u));
}

// The first `count` lanes, or all if there are fewer lanes. No other memory is touched.
template <class T>
PT_INLINE Vec load(const T* from, i64 count, float rest = 0.f) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T some[kLanes] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) some[lane] = from[lane];
  }
  return lane_numbers() < i32(count) ? load(some) : splat(rest);
}

template <class T>
PT_INLINE void store(T* to, Vec x, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
  T all[kLanes];
  store(all, x);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[lane] = all[lane];
  }
}

template <class T>
PT_INLINE float load_one(const T* from) {
  return load(from, 1)[0];
}
PT_INLINE float load_one(const float* from) { return *from; }
PT_INLINE float load_one(const bf16* from) { return bits_float(u32(from->bits) << 16); }

template <class T>
PT_INLINE void store_one(T* to, float x) {
  store(to, splat(x), 1);
}
PT_INLINE void store_one(float* to, float x) { *to = x; }

}  // namespace pt
