// Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a key and a counter.
#pragma once

#include "portable.h"

namespace pt {

struct RandomBits {
  u32 word[4];
};

PT_INLINE RandomBits philox(u64 key, u64 counter_low, u64 counter_high) {
  u32 k0 = u32(key), k1 = u32(key >> 32);
  u32 c0 = u32(counter_low), c1 = u32(counter_low >> 32);
  u32 c2 = u32(counter_high), c3 = u32(counter_high >> 32);
  PT_UNROLL
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(0xD2511F53u) * c0, second = u64(0xCD9E8D57u) * c2;
    c0 = u32(second >> 32) ^ c1 ^ k0;
    c1 = u32(second);
    c2 = u32(first >> 32) ^ c3 ^ k1;
    c3 = u32(first);
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  return {{c0, c1, c2, c3}};
}

// In [0, 1), exact in float32.
PT_INLINE float unit_float(u32 bits) { return float(bits >> 8) * 0x1p-24f; }

}  // namespace pt
