// What every CUDA kernel may use: half-width storage and sums over a warp.
#pragma once

#include "cuda/ptx.h"
#include "portable.h"

namespace pt {

constexpr int kWarp = 32;
constexpr u32 kWholeWarp = 0xFFFFFFFFu;

// Storage only: they are loaded into, and stored from, floats.
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

PT_INLINE float low_bf16(u32 pair) { return bits_float(pair << 16); }
PT_INLINE float high_bf16(u32 pair) { return bits_float(pair & 0xFFFF0000u); }

PT_INLINE float load_one(const float* from) { return *from; }
PT_INLINE float load_one(const bf16* from) { return low_bf16(from->bits); }
PT_INLINE float load_one(const f16* from) { return widen_f16(from->bits); }
PT_INLINE void store_one(float* to, float x) { *to = x; }
PT_INLINE void store_one(bf16* to, float x) { to->bits = u16(pack_bf16(x, 0.0f)); }
PT_INLINE void store_one(f16* to, float x) { to->bits = u16(pack_f16(x, 0.0f)); }

// Over each aligned group of kLanes lanes. The whole warp calls it, and every lane gets the result.
template <int kLanes = kWarp, class T>
PT_INLINE T warp_sum(T x) {
  PT_UNROLL
  for (int apart = kLanes / 2; apart > 0; apart /= 2) x += __shfl_xor_sync(kWholeWarp, x, apart);
  return x;
}

}  // namespace pt
