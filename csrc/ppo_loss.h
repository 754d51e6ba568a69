// One row's PPO loss, statistics and gradient. action_distribution.h describes the arguments.
#pragma once

#include "action_distribution.h"
#include "schema.h"

namespace pt {

template <class T>
struct PpoTargets {
  T old_logprob;
  T advantage;  // from `weighted_advantage`
  T old_value, value_target;
  T share;  // of the mean: 1 / the number of valid rows, or 0 for a row that does not count
};

// Every part but the ratio is multiplied by the row's share, so a minibatch only sums them.
template <class T>
struct PpoRow {
  T statistics[kStatistics];
  T ratio;  // 1 where the row does not count
  T value_gradient, logprob_gradient, entropy_gradient;
};

template <class T>
PT_INLINE T weighted_advantage(T advantage, T priority, float mean, float deviation) {
  return priority * (advantage - mean) * reciprocal(deviation + 1e-8f);
}

// The loss, from the statistics of a row or their sums.
PT_INLINE float total_loss(const float* statistics, const LossCoefficients& coefficients) {
  return statistics[kPolicyLoss] + coefficients.vf_coef * statistics[kValueLoss] -
         coefficients.ent_coef * statistics[kEntropy];
}

template <class T>
PT_INLINE PpoRow<T> ppo_terms(T logprob, T entropy, T value, const PpoTargets<T>& targets,
                              const LossCoefficients& coefficients) {
  const T share = targets.share;
  const float clip = coefficients.clip_coef, value_clip = coefficients.vf_clip_coef;
  const T log_ratio = share > 0.0f ? logprob - targets.old_logprob : T{};
  const T ratio = fast_exp(log_ratio);
  const T plain = -targets.advantage * ratio;
  const T clipped = -targets.advantage * clamped(ratio, 1.0f - clip, 1.0f + clip);

  const T change = value - targets.old_value, error = value - targets.value_target;
  const T clipped_error =
      magnitude(change) > value_clip
          ? targets.old_value + clamped(change, -value_clip, value_clip) - targets.value_target
          : error;
  const T square = error * error, clipped_square = clipped_error * clipped_error;

  PpoRow<T> row;
  row.statistics[kPolicyLoss] = share * maximum(plain, clipped);
  row.statistics[kValueLoss] = share * 0.5f * maximum(square, clipped_square);
  row.statistics[kEntropy] = share * entropy;
  row.statistics[kApproxKl] = share * (ratio - 1.0f - log_ratio);
  row.statistics[kClipFraction] = magnitude(ratio - 1.0f) > clip ? share : T{};
  row.statistics[kReplayError] = share * magnitude(log_ratio);
  row.ratio = ratio;
  row.value_gradient = square < clipped_square ? T{} : share * coefficients.vf_coef * error;
  row.logprob_gradient = plain < clipped ? T{} : share * plain;
  row.entropy_gradient = share * -coefficients.ent_coef;
  return row;
}

// d log p(action) / d logit = [chosen] - p, and d entropy / d logit = -p (log p + entropy).
template <class T, class Condition>
PT_INLINE T logit_gradient(const Softmax<T>& distribution, T logit, Condition chosen,
                           T logprob_gradient, T entropy_gradient) {
  const T probability = distribution.weight(logit) * reciprocal(distribution.total);
  const T surprise = distribution.logprob(logit) + distribution.entropy;
  return (chosen ? logprob_gradient : T{}) -
         probability * (logprob_gradient + entropy_gradient * surprise);
}

// Adds the Gaussian values' part to `logprob` and `entropy`.
template <class T, class Layout, class Head, class LogStd, class Actions>
PT_INLINE void gaussians_forward(const Layout& layout, const Head& head, const LogStd& log_std,
                                 const Actions& actions, T& logprob, T& entropy) {
  PT_UNROLL
  for (int i = 0; i < layout.continuous; ++i) {
    const float spread = log_std[i];
    const T distance = actions[layout.heads + i] - head[layout.logits + i];
    logprob += gaussian_logprob(distance * fast_exp(-spread), spread);
    entropy += gaussian_entropy(spread);
  }
}

template <class T, class Layout, class Head, class LogStd, class Actions, class HeadGradient,
          class LogStdGradient>
PT_INLINE void gaussians_backward(const Layout& layout, const Head& head, const LogStd& log_std,
                                  const Actions& actions, const PpoRow<T>& row,
                                  HeadGradient& head_gradient, LogStdGradient& log_std_gradient) {
  PT_UNROLL
  for (int i = 0; i < layout.continuous; ++i) {
    const float precision = fast_exp(-float(log_std[i]));
    const T deviations = (actions[layout.heads + i] - head[layout.logits + i]) * precision;
    head_gradient[layout.logits + i] = row.logprob_gradient * deviations * precision;
    log_std_gradient[i] +=
        row.logprob_gradient * (deviations * deviations - 1.0f) + row.entropy_gradient;
  }
}

// Overwrites `head_gradient`, which may be `head` itself, and adds to `log_std_gradient` (of T).
// A row that does not count must hold finite numbers.
template <class T, class Layout, class Head, class Legal, class LogStd, class Actions,
          class HeadGradient, class LogStdGradient>
PT_INLINE PpoRow<T> ppo_row(const Layout& layout, const Head& head, T value, const Legal& legal,
                            const LogStd& log_std, const Actions& actions,
                            const PpoTargets<T>& targets, const LossCoefficients& coefficients,
                            HeadGradient&& head_gradient, LogStdGradient&& log_std_gradient) {
  const auto logits_from = [&](int first) PT_LAMBDA {
    return [&, first](int i) PT_LAMBDA { return masked<T>(head[first + i], legal[first + i]); };
  };
  T logprob{}, entropy{};
  Softmax<T> last{};
  layout.for_each_head([&](int number, int first, auto size) PT_LAMBDA {
    const auto logit = logits_from(first);
    const T action = actions[number];
    T chosen = splat<T>(not_a_number());  // an action out of range makes the loss NaN
    PT_UNROLL
    for (int i = 0; i < size; ++i) chosen = action == float(i) ? logit(i) : chosen;
    last = softmax<T>(size, logit);
    logprob += last.logprob(chosen);
    entropy += last.entropy;
  });
  gaussians_forward(layout, head, log_std, actions, logprob, entropy);

  const PpoRow<T> row = ppo_terms(logprob, entropy, value, targets, coefficients);

  layout.for_each_head([&](int number, int first, auto size) PT_LAMBDA {
    const auto logit = logits_from(first);
    const T action = actions[number];
    const Softmax<T> distribution = number == layout.heads - 1 ? last : softmax<T>(size, logit);
    PT_UNROLL
    for (int i = 0; i < size; ++i) {
      head_gradient[first + i] = logit_gradient(distribution, logit(i), action == float(i),
                                                row.logprob_gradient, row.entropy_gradient);
    }
  });
  gaussians_backward(layout, head, log_std, actions, row, head_gradient, log_std_gradient);
  return row;
}

}  // namespace pt
