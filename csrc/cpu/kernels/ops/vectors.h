// Vectors from and to an `Array` of any float type. The branch on the type is always predicted.
#pragma once

#include <sys/mman.h>

#include "cpu/kernel.h"
#include "cpu/threads.h"
#include "ops/array.h"

namespace pt::PT_ISA {

// Elements in a tile of work: enough to pay for handing it to a thread.
constexpr i64 kGrain = 16384;

PT_INLINE i64 rows_per_tile(i64 row_size) { return parts_of(kGrain, row_size > 0 ? row_size : 1); }

// Up to kLanes elements of any type, `step` apart. The other lanes are `rest`.
__attribute__((noinline)) inline Vec gather(const Array& array, i64 offset, i64 step, i64 count,
                                            float rest = 0.0f) {
  if (count >= kLanes && step == 1 && array.type == Type::float16)
    return load(array.as<f16>(offset));
  Vec x = splat(rest);
  if (count >= kLanes && array.type == Type::float32) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = *array.as<float>(offset + lane * step);
    return x;
  }
  for (int lane = 0; lane < smaller(count, kLanes); ++lane) {
    x[lane] = array.get(offset + lane * step);
  }
  return x;
}

__attribute__((noinline)) inline void scatter(const Array& array, i64 offset, i64 step, Vec x,
                                              i64 count) {
  if (count >= kLanes && step == 1 && array.type == Type::float16)
    return store(array.as<f16>(offset), x);
  const Array to = array;  // a copy, which no store can change
  for (int lane = 0; lane < smaller(count, kLanes); ++lane) to.set(offset + lane * step, x[lane]);
}

PT_INLINE bool likely(bool condition) { return __builtin_expect(condition, 1); }

// Contiguous elements. `count` is how many are left; it may be anything.
PT_INLINE Vec read(const Array& array, i64 offset, i64 count, float rest = 0.0f) {
  if (likely(count >= kLanes)) {
    if (likely(array.type == Type::float32)) return load(array.as<float>(offset));
    if (likely(array.type == Type::bfloat16)) return load(array.as<bf16>(offset));
  }
  return gather(array, offset, 1, count, rest);
}

PT_INLINE void write(const Array& array, i64 offset, Vec x, i64 count) {
  if (likely(count >= kLanes)) {
    if (likely(array.type == Type::float32)) return store(array.as<float>(offset), x);
    if (likely(array.type == Type::bfloat16)) return store(array.as<bf16>(offset), x);
  }
  scatter(array, offset, 1, x, count);
}

// A large result comes straight from the system, and faulting it in by small pages takes longer
// than computing it.
inline void prefer_huge_pages([[maybe_unused]] const Array& result, [[maybe_unused]] i64 count) {
#ifdef MADV_HUGEPAGE
  constexpr u64 kPage = 2 << 20;
  const u64 bytes = u64(count) * (result.type == Type::float32 ? 4 : 2);
  if (!result || bytes < 8 * kPage) return;
  const u64 begin = (u64(result.data) + kPage - 1) & -kPage,
            end = (u64(result.data) + bytes) & -kPage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// False beyond `count`.
PT_INLINE Mask read_flags(const Array& array, i64 offset, i64 count) {
  using Bytes = u8 __attribute__((vector_size(kLanes)));
  Bytes bytes = {};
  if (likely(count >= kLanes)) {
    __builtin_memcpy(&bytes, array.as<u8>(offset), kLanes);
  } else {
    for (int lane = 0; lane < kLanes; ++lane)
      bytes[lane] = lane < count && array.flag(offset + lane);
  }
  return __builtin_convertvector(bytes, Mask) != 0;
}

// The `Team` of ops/wide_heads.h and ops/running_softmax.h.
struct Lanes {
  using T = Vec;
  static constexpr int kWidth = kLanes, kBatch = 4;

  static PT_INLINE float sum(Vec x) { return sum_lanes(x); }
  static PT_INLINE float max(Vec x) { return max_lanes(x); }
  static PT_INLINE Vec lane() { return __builtin_convertvector(lane_numbers(), Vec); }
  static PT_INLINE bool leads() { return true; }

  static PT_INLINE Vec load(const Array& array, i64 offset, int count) {
    return read(array, offset, count);
  }
  static PT_INLINE Mask allowed(const Array& masks, i64 offset, int count) {
    return masks ? read_flags(masks, offset, count) : lane_numbers() < count;
  }
  static PT_INLINE void store(const Array& array, i64 offset, Vec x, int count) {
    write(array, offset, x, count);
  }
};

}  // namespace pt::PT_ISA
