// What the operators' kernels share: types fixed when compiling, teams of threads, wide accesses.
#pragma once

#include "cuda/device.h"
#include "ops/array.h"

namespace pt {

PT_INLINE i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

#ifdef PT_TYPES
#define PT_QUOTED(text) #text
#define PT_SPELLED(macro) PT_QUOTED(macro)

// PT_TYPES is a letter, then the digit of each array's `Type`.
constexpr int kArrays = sizeof(PT_SPELLED(PT_TYPES)) - 2;

template <int kArray>
constexpr Type kTypeOf = Type(PT_SPELLED(PT_TYPES)[kArray + 1] - '0');

// Overwrites each array's type with the same as a constant, which removes every branch on it.
template <int kArray = 0, class Arguments>
PT_INLINE void fix_types(Arguments& arguments) {
  if constexpr (kArray < kArrays) {
    reinterpret_cast<Array*>(&arguments)[kArray].type = kTypeOf<kArray>;
    fix_types<kArray + 1>(arguments);
  }
}

template <Type kType>
struct Stored {
  using Element = float;
};
template <>
struct Stored<Type::bfloat16> {
  using Element = bf16;
};
template <>
struct Stored<Type::float16> {
  using Element = f16;
};

template <int kArray>
using ElementOf = typename Stored<kTypeOf<kArray>>::Element;
#endif

// kCount adjacent elements as they lie in memory. They are converted only when indexed, so a load
// that was issued early holds nothing up.
template <class Element, int kCount>
struct Pack {
  static constexpr int kBytes = sizeof(Element) * kCount, kWords = (kBytes + 3) / 4;
  struct alignas(kWords < 4 ? 4 * kWords : 16) Words {
    u32 word[kWords];
  } bits;

  static PT_INLINE Pack load(const Element* from) {
    if constexpr (kBytes == 2) {
      return {{{*reinterpret_cast<const u16*>(from)}}};
    } else {
      return {*reinterpret_cast<const Words*>(from)};
    }
  }

  static PT_INLINE Pack of(const float* values) {
    Pack pack;
    PT_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(Element) == 4) {
        pack.bits.word[i] = float_bits(values[i]);
      } else {
        pack.bits.word[i] = pair_of(Element{}, values[2 * i], values[kCount > 1 ? 2 * i + 1 : 0]);
      }
    }
    return pack;
  }

  // By an intrinsic, as the compiler tends to split a plain assignment into single words.
  PT_INLINE void store(Element* to) const {
    if constexpr (kBytes == 2) {
      *reinterpret_cast<u16*>(to) = u16(bits.word[0]);
    } else if constexpr (kWords == 1) {
      *reinterpret_cast<u32*>(to) = bits.word[0];
    } else if constexpr (kWords == 2) {
      __stwb(reinterpret_cast<uint2*>(to), uint2{bits.word[0], bits.word[1]});
    } else {
      PT_UNROLL
      for (int i = 0; i < kWords; i += 4) {
        const u32* four = bits.word + i;
        __stwb(reinterpret_cast<uint4*>(to) + i / 4, uint4{four[0], four[1], four[2], four[3]});
      }
    }
  }

  PT_INLINE float operator[](int i) const {
    if constexpr (sizeof(Element) == 4) {
      return bits_float(bits.word[i]);
    } else {
      return half_of(Element{}, bits.word[i / 2], i % 2);
    }
  }

 private:
  static PT_INLINE u32 pair_of(bf16, float low, float high) { return pack_bf16(low, high); }
  static PT_INLINE u32 pair_of(f16, float low, float high) { return pack_f16(low, high); }
  static PT_INLINE float half_of(bf16, u32 word, bool high) {
    return high ? high_bf16(word) : low_bf16(word);
  }
  static PT_INLINE float half_of(f16, u32 word, bool high) {
    return widen_f16(u16(high ? word >> 16 : word));
  }
};

// Of the rows first, first + step, ... below `rows`, with kLoads loads in flight.
template <int kLoads, class T>
PT_INLINE T sum_column(const T* column, i64 stride, i64 first, int step, i64 rows) {
  T sum = 0;
  for (; first < rows; first += step * kLoads) {
    T values[kLoads];
    PT_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const i64 row = first + step * i;
      values[i] = row < rows ? column[row * stride] : T(0);
    }
    PT_UNROLL
    for (int i = 0; i < kLoads; ++i) sum += values[i];
  }
  return sum;
}

// Combines the lanes of a warp whose numbers differ only in the bits from kLow to below kHigh.
template <int kLow, int kHigh, class Combine>
PT_INLINE float across_lanes(float x, Combine combine) {
  PT_UNROLL
  for (int distance = kHigh / 2; distance >= kLow; distance /= 2) {
    x = combine(x, __shfl_xor_sync(kWholeWarp, x, distance));
  }
  return x;
}

struct Add {
  PT_INLINE float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  PT_INLINE float operator()(float a, float b) const { return larger(a, b); }
};

// kSize neighbouring threads: part of a warp, a warp, or the whole block. Each gets the same bits,
// and whole warps must call.
template <int kSize>
struct Team {
  static PT_INLINE float sum(float x) { return reduce(x, Add{}); }
  static PT_INLINE float max(float x) { return reduce(x, Larger{}); }

  template <class Combine>
  static PT_INLINE float reduce(float x, Combine combine) {
    if constexpr (kSize <= 32) {
      return across_lanes<1, kSize>(x, combine);
    } else {
      constexpr int kWarps = kSize / 32;
      __shared__ float of_warp[kWarps];
      x = across_lanes<1, 32>(x, combine);
      __syncthreads();  // the last call's results have been read
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
      __syncthreads();
      return across_lanes<1, kWarps>(of_warp[threadIdx.x % kWarps], combine);
    }
  }
};

}  // namespace pt
