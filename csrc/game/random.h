// A world's random numbers. Public: see docs/game-contract.md.
#pragma once

#include "../philox.h"
#include "maths.h"

namespace puffer {

// PCG32 (O'Neill, 2014): one multiplication a draw, and the same bits on every device.
struct Random {
  u64 state;

  PT_INLINE u32 bits() {
    const u64 old = state;
    state = old * 6364136223846793005ull + 1442695040888963407ull;
    const u32 mixed = u32(((old >> 18) ^ old) >> 27), turn = u32(old >> 59);
    return mixed >> turn | mixed << (-turn & 31);
  }

  // One of 0 to count - 1.
  PT_INLINE int below(int count) { return int(u64(bits()) * u32(count) >> 32); }

  // The place of one of the set bits, of which there must be one at least.
  PT_INLINE int one_of(u64 candidates) {
    for (int skipped = below(count_bits(candidates)); skipped; --skipped) {
      candidates &= candidates - 1;
    }
    return lowest_bit(candidates);
  }

  // In [0, 1).
  PT_INLINE float uniform() { return pt::unit_float(bits()); }
  PT_INLINE float uniform(float low, float high) { return low + (high - low) * uniform(); }
  PT_INLINE bool chance(float probability) { return uniform() < probability; }

  // Mean 0, deviation 1.
  PT_INLINE float normal() {
    const float radius = puffer::sqrt(-2 * puffer::log(1 - uniform()));
    return radius * puffer::cos(2 * pi * uniform());
  }
};

}  // namespace puffer
