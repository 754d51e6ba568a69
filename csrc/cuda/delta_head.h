// One head of a gated delta layer, whose 32 x 32 state a warp holds. Every kernel that steps it
// goes through these functions, so they round alike.
//
//   S̃ = decay S      error = v - kᵀ S̃      S = S̃ + k (beta error)ᵀ      out = qᵀ S
#pragma once

#include "cuda/fused/tiles.h"
#include "elementary.h"

namespace pt {

constexpr int kHeadWidth = 32, kHeadState = kHeadWidth * kHeadWidth;

template <int kCount>
struct alignas(16) Floats {
  float at[kCount];
  PT_INLINE float& operator[](int i) { return at[i]; }
  PT_INLINE float operator[](int i) const { return at[i]; }
};

// A lane has eight keys, from 8 (lane() % 4), of four values, from 4 (lane() / 4).
using Keys = Floats<8>;
using Values = Floats<4>;

PT_INLINE int first_key() { return lane() % 4 * 8; }
PT_INLINE int first_value() { return lane() / 4 * 4; }

PT_INLINE Keys widened_keys(uint4 x, float factor) {
  const Sums wide = widened(x);
  Keys keys;
  PT_UNROLL
  for (int i = 0; i < 8; ++i) keys[i] = wide[i] * factor;
  return keys;
}

PT_INLINE Values widened_values(uint2 x, float factor) {
  return {{low_bf16(x.x) * factor, high_bf16(x.x) * factor, low_bf16(x.y) * factor,
           high_bf16(x.y) * factor}};
}

// Of two vectors that four neighbouring lanes hold.
PT_INLINE float head_dot(const Keys& a, const Keys& b) {
  float sum = 0;
  PT_UNROLL
  for (int i = 0; i < 8; ++i) sum = fused_sum(a[i], b[i], sum);
  return warp_sum<4>(sum);
}

// Gives the factor.
PT_INLINE float make_unit(Keys& x) {
  const float factor = fast_rsqrt(head_dot(x, x) + 1e-6f);
  PT_UNROLL
  for (int i = 0; i < 8; ++i) x[i] *= factor;
  return factor;
}

struct DeltaGates {
  float log_decay, log_decay_slope, decay, beta;

  PT_INLINE DeltaGates(float a, float b, float a_log, float dt_bias, bool reset) {
    const float rate = -fast_exp(a_log), x = __fadd_rn(a, dt_bias);
    log_decay = rate * softplus(x), log_decay_slope = rate * sigmoid(x);
    decay = reset ? 0.0f : decay_factor(log_decay), beta = sigmoid(b);
  }
};

// A layer's projection has every head's q, then their k, v, a and b.
enum DeltaPart { kQ, kK, kV, kA, kB };

PT_INLINE int delta_column(int part, int heads, int head) {
  return part < kA ? (part * heads + head) * kHeadWidth
                   : (3 * kHeadWidth + part - kA) * heads + head;
}

// What a lane needs of one token's, before the norm.
struct DeltaProjection {
  uint4 vectors[3];
  uint2 own_values;
  float a, b;

  // `at(column)` points into the token's row, where eight columns lie together.
  template <class At>
  PT_INLINE DeltaProjection(int heads, int head, const At& at) {
    const auto first = [&](int part) { return delta_column(part, heads, head); };
    PT_UNROLL
    for (int i = 0; i < 3; ++i) vectors[i] = *reinterpret_cast<uint4*>(at(first(i) + first_key()));
    own_values = *reinterpret_cast<uint2*>(at(first(kV) + first_value()));
    a = load_one(at(first(kA))), b = load_one(at(first(kB)));
  }
};

struct DeltaToken {
  float inverse;  // of the rms
  Keys q, k, v;
  Values own_values;
  float q_factor, k_factor, a, b;
  DeltaGates gates;

  PT_INLINE DeltaToken(const DeltaProjection& raw, float inverse_rms, float a_log, float dt_bias,
                       bool reset)
      : inverse(inverse_rms),
        q(widened_keys(raw.vectors[kQ], inverse)),
        k(widened_keys(raw.vectors[kK], inverse)),
        v(widened_keys(raw.vectors[kV], inverse)),
        own_values(widened_values(raw.own_values, inverse)),
        q_factor(make_unit(q)),
        k_factor(make_unit(k)),
        a(raw.a * inverse),
        b(raw.b * inverse),
        gates(a, b, a_log, dt_bias, reset) {}
};

class DeltaState {
 public:
  PT_INLINE void load(const float* matrix) {
    PT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float4 x = *reinterpret_cast<const float4*>(matrix + own_offset(i));
      rows_[i] = {{x.x, x.y, x.z, x.w}};
    }
  }

  PT_INLINE void store(float* matrix) const {
    PT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Values& x = rows_[i];
      *reinterpret_cast<float4*>(matrix + own_offset(i)) = {x[0], x[1], x[2], x[3]};
    }
  }

  // In shared memory, where this order meets no bank conflict.
  struct Held {
    Values rows[8][kWarp];
  };
  PT_INLINE void load(const Held& held) {
    PT_UNROLL
    for (int i = 0; i < 8; ++i) rows_[i] = held.rows[i][lane()];
  }
  PT_INLINE void store(Held& held) const {
    PT_UNROLL
    for (int i = 0; i < 8; ++i) held.rows[i][lane()] = rows_[i];
  }

  PT_INLINE static int own_offset(int row) {
    return (first_key() + row) * kHeadWidth + first_value();
  }

  // A factor of 0 clears it, whatever it held.
  PT_INLINE void scale(float factor) {
    if (factor == 0.0f) *this = {};
    PT_UNROLL
    for (int i = 0; i < 32; ++i) rows_[i / 4][i % 4] = __fmul_rn(rows_[i / 4][i % 4], factor);
  }

  PT_INLINE void add_outer(const Keys& k, const Values& v) {
    PT_UNROLL
    for (int i = 0; i < 32; ++i) {
      rows_[i / 4][i % 4] = fused_sum(k[i / 4], v[i % 4], rows_[i / 4][i % 4]);
    }
  }

  // kᵀ S.
  PT_INLINE Values under(const Keys& k) const {
    Values sums{};
    PT_UNROLL
    for (int i = 0; i < 32; ++i)
      sums[i % 4] = fused_sum(k[i / 4], rows_[i / 4][i % 4], sums[i % 4]);
    PT_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] = warp_sum<4>(sums[j]);
    return sums;
  }

  // The lane's part of S v.
  PT_INLINE Keys times(const Values& v) const {
    Keys sums{};
    PT_UNROLL
    for (int i = 0; i < 32; ++i)
      sums[i / 4] = fused_sum(rows_[i / 4][i % 4], v[i % 4], sums[i / 4]);
    return sums;
  }

  PT_INLINE float dot(const DeltaState& other) const {
    float sum = 0;
    PT_UNROLL
    for (int i = 0; i < 32; ++i) sum += rows_[i / 4][i % 4] * other.rows_[i / 4][i % 4];
    return warp_sum(sum);
  }

  // One step. It turns `v` into the error, and gives the output.
  PT_INLINE Values step(const Keys& q, const Keys& k, Values& v, float decay, float beta) {
    scale(decay);
    const Values recalled = under(k);
    Values correction;
    PT_UNROLL
    for (int j = 0; j < 4; ++j) {
      v[j] = __fadd_rn(v[j], -recalled[j]);
      correction[j] = v[j] * beta;
    }
    add_outer(k, correction);
    return under(q);
  }

  // Where the whole warp has the same token.
  PT_INLINE Values step(DeltaToken token) {
    return step(token.q, token.k, token.own_values, token.gates.decay, token.gates.beta);
  }

 private:
  Values rows_[8] = {};
};

}  // namespace pt
