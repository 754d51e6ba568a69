// Sampling and the PPO loss for heads of many actions: a team spreads over one row's logits.
//
// A `Team` is the lanes of a CPU vector or a warp. It has T, kWidth (its lanes), kBatch, `sum` and
// `max` over the lanes, `lane()`, `leads()`, and `load`, `allowed` and `store`, which act on up to
// kWidth contiguous elements. All its threads take the same branches here.
#pragma once

#include "ops/action_rows.h"
#include "ops/running_softmax.h"

namespace pt {

template <class Team, bool kSampling>
struct WideHead {
  using T = typename Team::T;
  static constexpr int kSpan = Team::kWidth * Team::kBatch;

  Slice head, masks;
  int first, size;

  template <class Value>
  static PT_INLINE Value cleaned(Value logit) {
    return kSampling ? nan_to_num(logit) : logit;
  }

  PT_INLINE float one(int i) const {
    return masked(cleaned<float>(head[first + i]), masks.allows(first + i));
  }

  // The logits from i on, and -inf beyond the head's end.
  PT_INLINE T strip(int i) const {
    const T logits = cleaned(Team::load(head.array, head.start + first + i, size - i));
    return masked(logits, Team::allowed(masks.array, masks.start + first + i, size - i));
  }

  PT_INLINE Softmax<float> summary() const {
    RunningSoftmax<T> running;
    for (int i = 0; i < size; i += kSpan) {
      T logits[Team::kBatch];
      PT_UNROLL
      for (int j = 0; j < Team::kBatch; ++j) logits[j] = strip(i + j * Team::kWidth);
      running.add(logits);
    }
    return running.template finish<Team>();
  }

  // Of the runs of kLength actions in [begin, end), keeps the one that holds the point, by the
  // rule of `sample_categorical`, and measures the point from its start.
  template <int kLength>
  PT_INLINE void narrow(float top, int& begin, int& end, float& point) const {
    float start = 0.0f, chosen_start = 0.0f;
    for (int i = begin; i < end && start <= point; i += kLength) {
      float weight;
      if constexpr (kLength == 1) {
        weight = fast_exp(one(i) - top);
      } else {
        T weights{};
        PT_UNROLL
        for (int j = 0; j < kLength; j += Team::kWidth) weights += fast_exp(strip(i + j) - top);
        weight = Team::sum(weights);
      }
      if (weight > 0.0f) begin = i, chosen_start = start;
      start += weight;
    }
    point -= chosen_start;
    end = int(smaller(end, begin + kLength));
  }

  PT_INLINE int draw(const Softmax<float>& softmax, float uniform) const {
    int begin = 0, end = size;
    float point = uniform * softmax.total;
    narrow<kSpan>(softmax.top, begin, end, point);
    narrow<Team::kWidth>(softmax.top, begin, end, point);
    narrow<1>(softmax.top, begin, end, point);
    return begin;
  }

  PT_INLINE int first_largest(float top) const {
    T earliest = splat<T>(float(size));
    for (int i = 0; i < size; i += Team::kWidth) {
      earliest = strip(i) == top ? minimum(earliest, Team::lane() + float(i)) : earliest;
    }
    return int(-Team::max(-earliest)) % size;
  }
};

template <class Team>
PT_INLINE void sample_wide_row(const SampleArguments& a, const RuntimeActions& layout, i64 row,
                               u64 step) {
  const Slice head = a.slice(a.head, row), actions = a.slice(a.actions, row);
  RowUniforms uniforms = a.uniforms(row, step);
  float logprob = 0.0f;
  layout.for_each_head([&](int number, int first, int size) PT_LAMBDA {
    const WideHead<Team, true> wide{head, a.slice(a.masks, row), first, size};
    const Softmax<float> softmax = wide.summary();
    const int index =
        a.greedy ? wide.first_largest(softmax.top) : wide.draw(softmax, uniforms.next());
    logprob += softmax.logprob(wide.one(index));
    if (Team::leads()) actions[number] = float(index);
  });
  if (!Team::leads()) return;
  logprob += sample_gaussians<float>(layout.continuous, head, layout.logits, a.spreads(), uniforms,
                                     a.greedy, actions, layout.heads);
  a.finish(row, logprob, a.value.get(a.value.at(row)));
}

// Writes all that belongs to the row, which is also one part of `partials`.
template <class Team, bool kBackward>
PT_INLINE void ppo_wide_row(const PpoArguments& a, const RuntimeActions& layout, i64 index) {
  using T = typename Team::T;
  const PpoPlace place{a, index / a.steps, index % a.steps};
  const Slice head = place.slice(a.head), masks = place.slice(a.masks);
  const Slice actions = place.slice(a.actions);
  Softmax<float>* saved = a.softmaxes.as<Softmax<float>>(index * layout.heads);

  float logprob = 0.0f, entropy = 0.0f;
  layout.for_each_head([&](int number, int first, int size) PT_LAMBDA {
    const WideHead<Team, false> wide{head, masks, first, size};
    const Softmax<float> softmax = kBackward ? saved[number] : wide.summary();
    if (!kBackward && Team::leads()) saved[number] = softmax;
    const float action = actions[number];
    const bool exists = action >= 0.0f && action < float(size);
    logprob += softmax.logprob(exists ? wide.one(int(action)) : not_a_number());
    entropy += softmax.entropy;
  });
  gaussians_forward(layout, head, a.spreads(), actions, logprob, entropy);
  PpoRow<float> row = ppo_terms(logprob, entropy, place.get(a.newvalue), place.targets(a.share()),
                                a.coefficients());
  const Slice partials{a.partials, a.partials.at(index), 1};

  if constexpr (!kBackward) {
    if (!Team::leads()) return;
    place.set(a.ratios, row.ratio);
    PT_UNROLL
    for (int i = 0; i < kStatistics; ++i) partials[i] = row.statistics[i];
  } else {
    const float upstream = a.loss.get(0);
    row.logprob_gradient *= upstream;
    row.entropy_gradient *= upstream;
    const Slice gradient = place.slice(a.head_gradient);
    layout.for_each_head([&](int number, int first, int size) PT_LAMBDA {
      const WideHead<Team, false> wide{head, masks, first, size};
      const Softmax<float> one = saved[number];
      const Softmax<T> softmax{splat<T>(one.top), splat<T>(one.total), splat<T>(one.log_total),
                               splat<T>(one.entropy)};
      const float action = actions[number];
      for (int begin = 0; begin < size; begin += wide.kSpan) {
        T logits[Team::kBatch];
        PT_UNROLL
        for (int j = 0; j < Team::kBatch; ++j) logits[j] = wide.strip(begin + j * Team::kWidth);
        PT_UNROLL
        for (int j = 0; j < Team::kBatch; ++j) {
          const int i = begin + j * Team::kWidth;
          const T result =
              logit_gradient(softmax, logits[j], Team::lane() == action - float(i),
                             splat<T>(row.logprob_gradient), splat<T>(row.entropy_gradient));
          Team::store(a.head_gradient, gradient.start + first + i, result, size - i);
        }
      }
    });
    if (!Team::leads()) return;
    place.set(a.value_gradient, upstream * row.value_gradient);
    for (int i = 0; i < layout.continuous; ++i) partials[i] = 0.0f;
    gaussians_backward(layout, head, a.spreads(), actions, row, gradient, partials);
  }
}

}  // namespace pt
