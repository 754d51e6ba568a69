// RMSNorm around a product. W rmsnorm(x) is taken as (W x) r, with r = 1 / rms(x), from the sums of
// squares that whoever wrote x left.
//
// Backward, with c = (W x) r and its gradient d: the products take r d, and x's gradient is
// Wᵀ (r d) - x k, where the `pull` k = r² (d · c) / width.
#pragma once

#include "cuda/layered/panels.h"
#include "elementary.h"

namespace pt {

constexpr float kNormEps = 1e-5f;

// Sums down the columns of a matrix lie in parts: (columns of panels, parts, 64).
template <class T>
PT_INLINE T& part_of(T* sums, u32 parts, u32 column, u32 part) {
  return sums[u64(column / kPanel * parts + part) * kPanel + column % kPanel];
}

// One of those sums on its way from memory. A few parts are not waited for until it is used.
template <int kParts>
class PendingSum {
 public:
  template <class Part>
  PT_INLINE void start(const Part& part) {
    PT_UNROLL
    for (int i = 0; i < kParts; ++i)
      held_[i % kHeld] = i < kHeld ? part(i) : held_[i % kHeld] + part(i);
  }

  PT_INLINE void start(const float* sums, u32 column) {
    const float* const first = &part_of(sums, kParts, column, 0);
    start([&](int i) { return __ldcg(first + i * kPanel); });
  }

  PT_INLINE float total() const {
    float sum = held_[0];
    PT_UNROLL
    for (int i = 1; i < kHeld && i < kParts; ++i) sum += held_[i];
    return sum;
  }

 private:
  static constexpr int kHeld = 4;
  float held_[kHeld];
};

// A lane's four columns of a tile, by column slot.
struct alignas(16) Slots {
  float at[4];
  PT_INLINE float operator[](int slot) const { return at[slot]; }
};

// Whose sum a lane gets from `sum_over_quads`, of the slots of two tiles.
PT_INLINE int token_of_quad_sum() {
  return lane() / 16 * kSide + column_of(element_at(0, lane() / 4 % 4));
}

// Gathers a warp's sums down kPanels of columns.
template <int kPanels>
class ColumnAdder {
 public:
  // Tiles come in pairs, 2i and 2i + 1, in either order. `x` is summed over the lane's two rows.
  PT_INLINE void add(int tile, const Slots& x, bool ends_pair) {
    PT_UNROLL
    for (int slot = 0; slot < 4; ++slot) pair_[tile % 2 * 4 + slot] = x[slot];
    if (ends_pair) sums_[tile / 2] = sum_over_quads(pair_);
  }

  PT_INLINE void write(float* columns) const {
    const int own = token_of_quad_sum();
    PT_UNROLL
    for (int i = 0; i < 2 * kPanels; ++i) columns[2 * kSide * i + own] = sums_[i];
  }

 private:
  float pair_[8], sums_[2 * kPanels] = {};
};

PT_INLINE Slots column_squares(Tile x) {
  const Sums squares = widened(squared(x));
  Slots sums;
  PT_UNROLL
  for (int slot = 0; slot < 4; ++slot) {
    sums.at[slot] = squares[element_at(0, slot)] + squares[element_at(1, slot)];
  }
  return sums;
}

PT_INLINE float inverse_rms(float squares, float inverse_width) {
  return fast_rsqrt(squares * inverse_width + kNormEps);
}

PT_INLINE float norm_pull(float dot, float inverse_rms, float inverse_width) {
  return dot * (inverse_rms * inverse_rms * inverse_width);
}

}  // namespace pt
