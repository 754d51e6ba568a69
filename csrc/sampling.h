// Drawing one row's action. action_distribution.h describes the arguments.
#pragma once

#include "action_distribution.h"
#include "philox.h"

namespace pt {

// Keeps actions apart from whatever else is drawn under the same seed.
constexpr u64 kActionStream = 0x616374696F6E7321ull;

// The uniform numbers of one row at one step: one for each head, then two for each Gaussian value.
class RowUniforms {
 public:
  PT_INLINE RowUniforms(u64 seed, u64 row, u64 step) : seed_(seed), row_(row), step_(step) {}

  // The bits of numbers 4 * index to 4 * index + 3.
  PT_INLINE RandomBits block(u32 index) const {
    return philox(seed_ ^ kActionStream, row_ + (u64(index) << 44), step_);
  }

  PT_INLINE float next() {
    if (drawn_ % 4 == 0) bits_ = block(drawn_ / 4);
    ++drawn_;
    // Shifted along, as a run-time index would move the words out of a GPU's registers.
    const u32 word = bits_.word[0];
    bits_ = {{bits_.word[1], bits_.word[2], bits_.word[3], 0}};
    return unit_float(word);
  }

 private:
  u64 seed_, row_, step_;
  u32 drawn_ = 0;
  RandomBits bits_{};
};

template <class T>
PT_INLINE T nan_to_num(T x) {
  return x == x ? clamped(x, -kLargest, kLargest) : T{};
}

// Box and Muller's transform.
template <class T, class Uniforms>
PT_INLINE T standard_normal(Uniforms& uniforms) {
  const T radius = fast_sqrt(maximum(-2.0f * fast_log(1.0f - uniforms.next()), T{}));
  return radius * cos_of_turns(uniforms.next());
}

template <class T>
struct Choice {
  T index, logprob;
};

// The last possible action whose share of [0, total) starts at or before uniform * total, so that
// rounding never gives an illegal one. Greedy takes the first of the largest.
template <class T, class Size, class Logit>
PT_INLINE Choice<T> sample_categorical(Size size, Logit logit, T uniform, bool greedy) {
  const Softmax<T> distribution = softmax<T>(size, logit);
  T index{}, chosen = logit(0);
  if (greedy) {
    PT_UNROLL
    for (int i = 1; i < size; ++i) {
      index = logit(i) > chosen ? splat<T>(float(i)) : index;
      chosen = maximum(chosen, logit(i));
    }
  } else {
    const T point = uniform * distribution.total;
    T start{};
    PT_UNROLL
    for (int i = 0; i < size; ++i) {
      const T weight = distribution.weight(logit(i));
      const auto take = (start <= point) & (weight > 0.0f);
      index = take ? splat<T>(float(i)) : index;
      chosen = take ? logit(i) : chosen;
      start += weight;
    }
  }
  return {index, distribution.logprob(chosen)};
}

// Writes the Gaussian values, which start at `first_mean` and `first_action`; gives their logprob.
template <class T, class Head, class LogStd, class Uniforms, class Actions>
PT_INLINE T sample_gaussians(int count, const Head& head, int first_mean, const LogStd& log_std,
                             Uniforms& uniforms, bool greedy, Actions& actions, int first_action) {
  T logprob{};
  PT_UNROLL
  for (int i = 0; i < count; ++i) {
    const float spread = log_std[i];
    const T noise = greedy ? T{} : standard_normal<T>(uniforms);
    actions[first_action + i] = head[first_mean + i] + fast_exp(spread) * noise;
    logprob += gaussian_logprob(noise, spread);
  }
  return logprob;
}

// Writes the row's action and gives its log-probability. `uniforms.next()` gives a T.
template <class T = float, class Layout, class Head, class Legal, class LogStd, class Uniforms,
          class Actions>
PT_INLINE T sample_row(const Layout& layout, const Head& head, const Legal& legal,
                       const LogStd& log_std, Uniforms uniforms, bool greedy, Actions&& actions) {
  T logprob{};
  layout.for_each_head([&](int number, int first, auto size) PT_LAMBDA {
    const auto logit = [&](int i) PT_LAMBDA {
      return masked(nan_to_num<T>(head[first + i]), legal[first + i]);
    };
    const Choice<T> choice = sample_categorical<T>(size, logit, uniforms.next(), greedy);
    actions[number] = choice.index;
    logprob += choice.logprob;
  });
  return logprob + sample_gaussians<T>(layout.continuous, head, layout.logits, log_std, uniforms,
                                       greedy, actions, layout.heads);
}

}  // namespace pt
