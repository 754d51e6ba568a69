// The action layout that the sampler and the PPO loss are compiled for.
//   PT_LAYOUT  the number of Gaussian values, then each head's size
//   PT_BATCH   0 for a thread to a row; else a warp takes a row, with so many loads in flight
#pragma once

#include "cuda/operators.h"
#include "ops/wide_heads.h"

namespace pt {

using Layout = FixedActions<PT_LAYOUT>;
constexpr int kHeadSize = Layout::logits + Layout::continuous;
constexpr int kActionSize = Layout::heads + Layout::continuous;

__device__ const int layout_numbers[] = {PT_LAYOUT};

PT_INLINE RuntimeActions looped_layout() {
  return {layout_numbers + 1, Layout::heads, Layout::logits, Layout::continuous};
}

// Unrolled into registers, unless that would be too much code.
PT_INLINE auto narrow_layout() {
  if constexpr (Layout::logits <= 64) {
    return Layout{};
  } else {
    return looped_layout();
  }
}

// All of a row's loads are issued before the first is used.
struct NarrowRow {
  float head[kHeadSize];
  bool legal[Layout::logits + 1];

  PT_INLINE void read(const Slice& head_row, const Slice& masks) {
    PT_UNROLL
    for (int i = 0; i < kHeadSize; ++i) head[i] = head_row[i];
    PT_UNROLL
    for (int i = 0; i < Layout::logits; ++i) legal[i] = masks.allows(i);
  }
};

// The `Team` of ops/wide_heads.h.
struct Warp : Team<32> {
  using T = float;
  static constexpr int kWidth = 32, kBatch = PT_BATCH;

  static PT_INLINE int number() { return threadIdx.x % 32; }
  static PT_INLINE float lane() { return float(number()); }
  static PT_INLINE bool leads() { return number() == 0; }

  static PT_INLINE float load(const Array& array, i64 offset, int count) {
    return number() < count ? array.get(offset + number()) : 0.0f;
  }
  static PT_INLINE bool allowed(const Array& masks, i64 offset, int count) {
    return number() < count && (!masks || masks.flag(offset + number()));
  }
  static PT_INLINE void store(const Array& array, i64 offset, float x, int count) {
    if (number() < count) array.set(offset + number(), x);
  }
};

}  // namespace pt
