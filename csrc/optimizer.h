// The scalar formulas of puffer_train/engines/optimizer.py.
#pragma once

#include "elementary.h"

namespace pt {

constexpr int kNewtonSchulzSteps = 5;

// X = a·X + (b·G + c·G²)·X, with G = X·Xᵀ.
struct NewtonSchulz {
  float a, b, c;
};

PT_INLINE constexpr NewtonSchulz newton_schulz(int step) {
  return step == 0   ? NewtonSchulz{4.0848f, -6.8946f, 2.9270f}
         : step == 1 ? NewtonSchulz{3.9505f, -6.3029f, 2.6377f}
         : step == 2 ? NewtonSchulz{3.7418f, -5.5913f, 2.3037f}
         : step == 3 ? NewtonSchulz{2.8769f, -3.1427f, 1.2046f}
                     : NewtonSchulz{2.8366f, -3.0525f, 1.2012f};
}

// What the whole gradient is multiplied by, from its sum of squares.
PT_INLINE float clip_factor(float squares, float max_grad_norm) {
  return minimum(max_grad_norm / (fast_sqrt(squares) + 1e-6f), 1.0f);
}

// Advances the moment by the clipped gradient, and gives the element of X.
PT_INLINE float muon_lookahead(float gradient, float momentum, float& moment) {
  moment = gradient + momentum * moment;
  return gradient + momentum * moment;
}

// What X is multiplied by before the first step, from its sum of squares.
PT_INLINE float muon_shrink(float squares) { return 1.0f / (fast_sqrt(squares) + 1e-12f); }

PT_INLINE float muon_gain(i64 rows, i64 columns) {
  return fast_sqrt(maximum(1.0f, float(rows) / float(columns)));
}

// 1 - (1 - rate)^count, by squaring in a form that does not cancel.
PT_INLINE float filled_share(float rate, i64 count) {
  float share = 0.0f;
  for (; count; count >>= 1, rate *= 2.0f - rate) {
    if (count & 1) share += rate - share * rate;
  }
  return share;
}

class Adam {
 public:
  // `updates` counts this one.
  PT_INLINE Adam(float momentum, i64 updates)
      : first_rate_(1.0f - momentum),
        first_debias_(1.0f / filled_share(first_rate_, updates)),
        second_debias_(1.0f / filled_share(kSecondRate, updates)) {}

  // Advances the moments by the clipped gradient. A parameter moves by -rate times the result.
  PT_INLINE float direction(float gradient, float& first, float& second) const {
    first += first_rate_ * (gradient - first);
    second += kSecondRate * (gradient * gradient - second);
    return first * first_debias_ / (fast_sqrt(second * second_debias_) + 1e-8f);
  }

 private:
  static constexpr float kSecondRate = 0.001f;
  float first_rate_, first_debias_, second_debias_;
};

}  // namespace pt
