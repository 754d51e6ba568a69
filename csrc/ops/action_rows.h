// The arguments of the sampler and the PPO loss, and the rows that both devices read from them.
#pragma once

#include "ops/array.h"
#include "ppo_loss.h"
#include "sampling.h"

namespace pt {

// Kernels for a GPU are compiled for the layout, and do not read this.
struct ActionCounts {
  const int* sizes;
  i64 heads, logits, continuous;

  PT_INLINE RuntimeActions layout() const {
    return {sizes, int(heads), int(logits), int(continuous)};
  }
};

// Elements of an array at even distances, to be indexed as the functions of a row expect.
struct Slice {
  const Array& array;
  i64 start, step;

  struct Element {
    const Array& array;
    i64 offset;
    PT_INLINE operator float() const { return array.get(offset); }
    PT_INLINE void operator=(float x) const { array.set(offset, x); }
    PT_INLINE void operator+=(float x) const { array.set(offset, array.get(offset) + x); }
  };

  PT_INLINE i64 at(i64 i) const { return start + i * step; }
  PT_INLINE Element operator[](i64 i) const { return {array, at(i)}; }
  PT_INLINE bool allows(i64 i) const { return !array || array.flag(at(i)); }
};

struct SampleArguments {
  Array head, value, log_std, masks, actions, logprobs, value_out, offset;
  ActionCounts counts;
  i64 rows, seed, first_row, greedy;
  i64 ticket;  // on a GPU, which counter tells the last block that it is the last

  PT_INLINE Slice slice(const Array& array, i64 row) const {
    return {array, array.at(row), array.stride[1]};
  }
  PT_INLINE Slice spreads() const { return {log_std, 0, log_std.stride[0]}; }
  PT_INLINE RowUniforms uniforms(i64 row, u64 step) const {
    return {u64(seed), u64(first_row + row), step};
  }
  PT_INLINE void finish(i64 row, float logprob, float row_value) const {
    logprobs.set(logprobs.at(row), logprob);
    value_out.set(value_out.at(row), row_value);
  }
};

// The backward pass recomputes the rows, so that a gradient is scaled before it is rounded.
struct PpoArguments {
  Array head, newvalue, actions, old_logprobs, advantages, prio, values, returns;
  Array mean, deviation, coefficient_tensor, log_std, masks, valid, valid_count;
  Array softmaxes;  // wide heads: (rows, heads, 4), each a Softmax<float> that backward reads
  Array partials;   // (parts, kStatistics); backward: (parts, continuous), of log_std's gradient
  Array ratios, loss, statistics;  // backward: `loss` is its gradient
  Array head_gradient, value_gradient;
  ActionCounts counts;
  i64 rows, steps, parts;
  Real numbers[4];  // the coefficients, where there is no tensor of them

  PT_INLINE float coefficient(int i) const {
    return coefficient_tensor ? *coefficient_tensor.as<float>(coefficient_tensor.at(i))
                              : numbers[i].value;
  }
  PT_INLINE LossCoefficients coefficients() const {
    return {coefficient(0), coefficient(1), coefficient(2), coefficient(3)};
  }
  PT_INLINE Slice spreads() const { return {log_std, 0, log_std.stride[0]}; }
  PT_INLINE float share() const { return 1.0f / (valid_count ? valid_count.get(0) : float(rows)); }

  PT_INLINE void finish(const float* sums, const LossCoefficients& weights) const {
    PT_UNROLL
    for (int i = 0; i < kStatistics; ++i) *statistics.as<float>(i) = sums[i];
    *loss.as<float>(0) = total_loss(sums, weights);
  }
};

// One of the B * T rows.
struct PpoPlace {
  const PpoArguments& a;
  i64 sequence, step;

  PT_INLINE float get(const Array& array) const { return array.get(array.at(sequence, step)); }
  PT_INLINE void set(const Array& array, float x) const { array.set(array.at(sequence, step), x); }
  PT_INLINE Slice slice(const Array& array) const {
    return {array, array.at(sequence, step), array.stride[2]};
  }

  PT_INLINE PpoTargets<float> targets(float share) const {
    const float advantage = weighted_advantage(get(a.advantages), a.prio.get(a.prio.at(sequence)),
                                               a.mean.get(0), a.deviation.get(0));
    const bool counts = !a.valid || a.valid.flag(a.valid.at(sequence, step));
    return {get(a.old_logprobs), advantage, get(a.values), get(a.returns), counts ? share : 0.0f};
  }
};

}  // namespace pt
