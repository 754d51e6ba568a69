// csrc/cuda/ptx.h for the emulator.
#pragma once

#include "portable.h"

namespace pt {

inline u8* dynamic_shared() { return emulator::dynamic_bytes(); }

inline void await_last_kernel() { emulator::has_awaited = true; }
inline void admit_next_kernel() {}
inline void follow_last_kernel() { await_last_kernel(); }

inline u32 round_to_bf16(float x) {
  const u32 bits = float_bits(x);
  return x != x ? 0x7FFFu : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

inline u32 pack_bf16(float low, float high) {
  return round_to_bf16(low) | round_to_bf16(high) << 16;
}

inline u32 pack_f16(float low, float high) {
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high)))
                                                      << 16;
}

inline float widen_f16(u16 bits) { return float(__builtin_bit_cast(_Float16, bits)); }

inline float half_of(u32 pair, int half) {
  return bits_float(half ? pair >> 16 << 16 : pair << 16);
}

inline u32 square_bf16_pair(u32 pair) {
  return pack_bf16(half_of(pair, 0) * half_of(pair, 0), half_of(pair, 1) * half_of(pair, 1));
}

inline void sync_some(int number, int threads) { emulator::block_barrier(number, threads); }
inline void prefetch_to_l2(const void*) {}

// A copy spoils its target at once, and arrives only when it is waited for.
struct PendingCopies {
  struct Copy {
    void* to;
    const void* from;
    int bytes, group;
  } ring[1024];
  int started, done, groups;
};

inline PendingCopies& own_copies() {
  static PendingCopies all[512];
  return all[threadIdx.x];
}

template <int kBytes>
inline void start_copy(void* to, const void* from) {
  if (u64(to) % kBytes || u64(from) % kBytes) __builtin_trap();
  PendingCopies& own = own_copies();
  __builtin_memset(to, 0xFF, kBytes);
  own.ring[own.started++ % 1024] = {to, from, kBytes, own.groups};
}

inline void close_copy_group() { ++own_copies().groups; }

template <int kPending>
inline void await_copy_groups() {
  for (PendingCopies& own = own_copies(); own.done < own.started; ++own.done) {
    const auto& copy = own.ring[own.done % 1024];
    if (copy.group >= own.groups - kPending) break;
    __builtin_memcpy(copy.to, copy.from, copy.bytes);
  }
}

inline uint4 load_through_l1(const uint4* address) { return *address; }
inline uint4 load_past_l1(const uint4* address) { return *address; }

inline void mma_16x8x16(float* sums, uint4 a, u32 b_left, u32 b_right) {
  const u32 own[6] = {a.x, a.y, a.z, a.w, b_left, b_right};
  const auto lanes = reinterpret_cast<const u32(*)[16]>(emulator::exchange(~0u, own, sizeof own));
  const int row = emulator::lane() / 4, first_column = emulator::lane() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      const u32 left = lanes[row * 4 + k % 4][i / 2 + k / 4 * 2];
      const u32 right = lanes[(first_column + i % 2) * 4 + k % 4][4 + k / 4];
      sums[i] += half_of(left, 0) * half_of(right, 0) + half_of(left, 1) * half_of(right, 1);
    }
  }
}

inline u32 transpose_8x8(u32 pair) {
  const auto lanes = reinterpret_cast<const u16(*)[32]>(emulator::exchange(~0u, &pair, 4));
  const int row = emulator::lane() / 4, column = emulator::lane() % 4 * 2;
  return lanes[column * 4 + row / 2][row % 2] | u32(lanes[column * 4 + 4 + row / 2][row % 2]) << 16;
}

template <bool kTransposed>
inline uint4 load_8x8s(const void* named) {
  const auto rows = reinterpret_cast<const u16(*)[32]>(emulator::exchange(~0u, named, 16));
  const int row = emulator::lane() / 4, column = emulator::lane() % 4 * 2;
  const auto at = [&](int matrix, int half) -> u32 {
    return kTransposed ? rows[matrix * 8 + column + half][row]
                       : rows[matrix * 8 + row][column + half];
  };
  const auto pair = [&](int matrix) { return at(matrix, 0) | at(matrix, 1) << 16; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline void store_8x8s(void* named, uint4 x) {
  const auto lanes = reinterpret_cast<const u32(*)[16]>(emulator::exchange(~0u, &x, sizeof x));
  const int matrix = emulator::lane() / 8, row = emulator::lane() % 8;
  for (int i = 0; i < 4; ++i) static_cast<u32*>(named)[i] = lanes[4 * row + i][matrix];
}

constexpr bool kHasGroupMma = true;  // a policy of width 32 takes the other way

inline u64 describe_blocks(const void* first, u32 line_bytes, u32 depth_bytes, u32 offset) {
  const u64 start = static_cast<const u8*>(first) + offset - dynamic_shared();
  if ((start | line_bytes | depth_bytes) % 16 || start >> 18) __builtin_trap();
  return start | u64(line_bytes) << 20 | u64(depth_bytes) << 40;
}

constexpr u64 kSwizzled = u64(1) << 62;

inline u64 describe_panels(u32 start, u32 offset) {
  if (start % 1024 || offset % 32 || start >> 18) __builtin_trap();
  return (start + offset) | kSwizzled;
}

inline void show_to_group_mma() {}
inline void open_mma_group() {}
inline void pin_register(float&) {}
inline void pin_registers(uint4&) {}

// As late as it may: a product is worked out when it is waited for.
struct PendingProducts {
  struct Product {
    float* sums;
    u64 left, right;
    bool left_across, right_across, adds;
    int first_column, group;
  } ring[256];
  int started, done, groups;
};

inline PendingProducts& own_products() {
  static PendingProducts all[512];
  return all[threadIdx.x];
}

template <int kTiles, bool kLeftAcross, bool kRightAcross, class Sums>
inline void group_mma(Sums* sums, u64 left, u64 right, bool adds) {
  PendingProducts& own = own_products();
  for (int i = 0; i < kTiles; ++i) {
    if (own.started - own.done == 256) __builtin_trap();
    own.ring[own.started++ % 256] = {sums[i].at,   left, right,  kLeftAcross,
                                     kRightAcross, adds, 16 * i, own.groups};
  }
}

inline void close_mma_group() { ++own_products().groups; }

inline void read_line(u64 described, bool across, int line, float (&to)[16]) {
  for (int k = 0; described & kSwizzled && k < 16; ++k) {
    const u32 own = across ? line / 64 * 8192 + k * 128 + line % 64 * 2 : line * 128 + k * 2;
    const u32 place = u32(described) + own;
    to[k] = half_of(*reinterpret_cast<u16*>(dynamic_shared() + (place ^ (place >> 3 & 0x70))), 0);
  }
  if (described & kSwizzled) return;
  const u8* first =
      dynamic_shared() + described % (1 << 20) + line / 8 * (described >> 20 & 0xFFFFF);
  for (int k = 0; k < 16; ++k) {
    const u16* block = reinterpret_cast<const u16*>(first + k / 8 * (described >> 40));
    to[k] = half_of(block[across ? k % 8 * 8 + line % 8 : line % 8 * 8 + k % 8], 0);
  }
}

template <int kPending>
__attribute__((noinline)) void await_mma_groups() {
  const int row = threadIdx.x / 32 % 4 * 16 + emulator::lane() / 4,
            column = emulator::lane() % 4 * 2;
  for (PendingProducts& own = own_products(); own.done < own.started; ++own.done) {
    const auto& p = own.ring[own.done % 256];
    if (p.group >= own.groups - kPending) break;
    float lefts[2][16], rights[4][16];
    for (int i = 0; i < 2; ++i) read_line(p.left, p.left_across, row + 8 * i, lefts[i]);
    for (int i = 0; i < 4; ++i) {
      read_line(p.right, p.right_across, p.first_column + column + i / 2 * 8 + i % 2, rights[i]);
    }
    for (int e = 0; e < 8; ++e) {
      const float *a = lefts[e / 2 % 2], *b = rights[e / 4 * 2 + e % 2];
      if (!p.adds) p.sums[e] = 0;
      for (int k = 0; k < 16; k += 2) p.sums[e] += a[k] * b[k] + a[k + 1] * b[k + 1];
    }
  }
  __syncwarp();
}

}  // namespace pt
