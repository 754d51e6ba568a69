// What lets one header compile for the CPU and, under NVRTC, for the GPU.
#pragma once

#ifdef __CUDACC__
#define PT_INLINE __device__ __forceinline__
#define PT_UNROLL _Pragma("unroll")
#else
#define PT_INLINE inline __attribute__((always_inline))
#define PT_UNROLL
#endif

namespace pt {

// NVRTC has no <cstdint>.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#ifdef __CUDACC__
PT_INLINE u32 float_bits(float x) { return __float_as_uint(x); }
PT_INLINE float bits_float(u32 bits) { return __uint_as_float(bits); }
#else
PT_INLINE u32 float_bits(float x) { return __builtin_bit_cast(u32, x); }
PT_INLINE float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
#endif

}  // namespace pt
