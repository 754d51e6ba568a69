// How an operator's arguments reach its kernel, on either device: one struct whose arrays come
// first, then i64 and `Real` fields. puffer_train/ops/kernels.py packs it in the same order.
#pragma once

#ifdef PT_ISA
#include "cpu/simd.h"
#else
#include "cuda/device.h"
#endif
#include "elementary.h"

namespace pt {

// In the order of TYPES in kernels.py.
enum class Type : i64 { absent, float32, bfloat16, float16, float64, int32, int64, flag };

struct alignas(8) Real {
  float value;
  PT_INLINE operator float() const { return value; }
};

// A tensor or None. Offsets and strides count elements. A dimension that the tensor lacks has a
// stride of 0, and a fourth must have 1.
struct Array {
  void* data;
  Type type;
  i64 stride[3];

  PT_INLINE explicit operator bool() const { return type != Type::absent; }

  PT_INLINE i64 at(i64 i, i64 j = 0, i64 k = 0) const {
    return i * stride[0] + j * stride[1] + k * stride[2];
  }

  template <class Element>
  PT_INLINE Element* as(i64 offset) const {
    return static_cast<Element*>(data) + offset;
  }

  PT_INLINE bool flag(i64 offset) const { return *as<u8>(offset); }

  PT_INLINE i64 integer(i64 offset) const {
    return type == Type::int32 ? *as<i32>(offset) : *as<i64>(offset);
  }

  PT_INLINE float get(i64 offset) const {
    if (type == Type::float32) return *as<float>(offset);
    if (type == Type::bfloat16) return load_one(as<bf16>(offset));
    if (type == Type::float16) return load_one(as<f16>(offset));
    if (type == Type::float64) return float(*as<double>(offset));
    return float(integer(offset));
  }

  PT_INLINE void set(i64 offset, float x) const {
    if (type == Type::float32) {
      *as<float>(offset) = x;
    } else if (type == Type::bfloat16) {
      store_one(as<bf16>(offset), x);
    } else if (type == Type::float16) {
      store_one(as<f16>(offset), x);
    } else if (type == Type::float64) {
      *as<double>(offset) = x;
    } else if (type == Type::int32) {
      *as<i32>(offset) = i32(x);
    } else {
      *as<i64>(offset) = i64(x);
    }
  }
};

PT_INLINE constexpr i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
PT_INLINE constexpr i64 parts_of(i64 count, i64 size) { return (count + size - 1) / size; }

}  // namespace pt
