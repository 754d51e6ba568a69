// The trainer's share of a tensor simulator's step. `Simulator._take_outcome` in
// puffer_train/environments/simulator.py defines it.
#include "cuda/kernel.h"
#include "cuda/operators.h"

using namespace pt;

namespace {

template <class T>
struct Strided {
  T* data;
  i64 stride;
  PT_INLINE T* operator[](i64 agent) const { return data + agent * stride; }
};

// In the order in which one step's are reported.
enum Fault { kObservation, kReward, kFinalObservation, kFaults };

struct Outcome {
  Strided<const float> features, final_features, reward;  // the second may be null
  Strided<const bool> terminated, truncated;
  Strided<float> following, learned_reward;  // the rollout's; the first may be null
  double* totals;
  i64 totals_stride, step;
};

struct Ledger {
  i64 agents, width, limit, quota;  // the last two are 0 where there is none
  float *features, *final_features;
  bool *valid, *terminated, *truncated, *unseen, *faulty, *counted, *missed_final;
  double *returns, *lengths;
  i64 *finished, *first_fault, *streak;
  bool *went_on, *restarted, *streak_truncated;
};

PT_INLINE bool is_finite(float x) { return x - x == 0.0f; }

// All lanes call.
PT_INLINE bool is_broken(const float* row, i64 width) {
  float count = 0.0f;
  for (i64 i = threadIdx.x % 32; i < width; i += 32) count += !is_finite(row[i]);
  return Team<32>::sum(count) > 0.0f;
}

PT_INLINE void copy_unless(bool broken, float* to, const float* from, i64 width) {
  for (i64 i = threadIdx.x % 32; i < width; i += 32) to[i] = broken ? 0.0f : from[i];
}

}  // namespace

// A warp for each agent.
PT_RUN_KERNEL(take_outcome, Outcome said, Ledger ledger) {
  const i64 agent = thread_in_grid() / 32, width = ledger.width;
  if (agent >= ledger.agents) return;
  const bool acted = ledger.valid[agent];
  const bool terminated = acted && *said.terminated[agent];
  const bool truncated = acted && !terminated && *said.truncated[agent];
  const bool done = terminated || truncated;
  const double length = ledger.lengths[agent] + acted;
  const bool unfinished = ledger.limit && acted && !done && length >= ledger.limit;

  const bool has_final = said.final_features.data != nullptr;
  const float* now = said.features[agent];
  const float* last = has_final && !unfinished ? said.final_features[agent] : now;
  const bool unsound = is_broken(now, width), last_is_broken = is_broken(last, width);
  copy_unless(unsound, ledger.features + agent * width, now, width);
  if (said.following.data) copy_unless(unsound, said.following[agent], now, width);
  copy_unless(last_is_broken, ledger.final_features + agent * width, last, width);
  if (threadIdx.x % 32) return;

  const bool unseen = truncated && !has_final;
  const bool bad_reward = acted && !is_finite(*said.reward[agent]);
  const bool bad_final = last_is_broken && (truncated || unfinished) && !unseen;
  const bool faulty = (acted && unsound) || bad_reward || bad_final;
  if ((unsound || faulty) && ledger.first_fault[agent] < 0) {
    const Fault fault = unsound ? kObservation : bad_reward ? kReward : kFinalObservation;
    ledger.first_fault[agent] = said.step * kFaults + fault;
  }
  ledger.valid[agent] = !unsound;
  ledger.terminated[agent] = terminated && !faulty;
  ledger.truncated[agent] = truncated || unfinished || faulty;
  ledger.unseen[agent] = unseen || faulty;
  ledger.missed_final[agent] |= unseen;
  ledger.faulty[agent] = faulty;

  ledger.restarted[agent] |= !done && ledger.streak[agent] > 0;
  ledger.went_on[agent] |= !done;
  ledger.streak[agent] = done ? ledger.streak[agent] + 1 : 0;
  ledger.streak_truncated[agent] = truncated;

  const float reward = acted && !faulty ? *said.reward[agent] : 0.0f;
  *said.learned_reward[agent] = reward;
  const double sum = ledger.returns[agent] + reward;
  const bool ended = done || unfinished || faulty;
  ledger.finished[agent] += ended;
  const bool counted = ended && (!ledger.quota || ledger.finished[agent] <= ledger.quota);
  ledger.counted[agent] = counted;
  if (counted) {
    const double row[] = {1.0, sum, sum * sum, length, double(unfinished)};  // as schema.TOTALS
    for (int i = 0; i < 5; ++i) said.totals[agent * said.totals_stride + i] += row[i];
  }
  ledger.returns[agent] = ended ? 0.0 : sum;
  ledger.lengths[agent] = ended ? 0.0 : length;
}

constexpr int kMostMetrics = 64;

struct Metric {
  Strided<const float> values;
  i64 column;  // of its sum in the totals, which its count follows
};

struct Metrics {
  i64 count;
  Metric each[kMostMetrics];
};

PT_RUN_KERNEL(count_metrics, Metrics metrics, const bool* counted, double* totals, i64 stride,
              bool* infinite, i64 agents) {
  const i64 agent = thread_in_grid();
  if (agent >= agents || !counted[agent]) return;
  for (int i = 0; i < metrics.count; ++i) {
    const float value = *metrics.each[i].values[agent];
    double* sum = totals + agent * stride + metrics.each[i].column;
    if (is_finite(value)) {
      sum[0] += value;
      sum[1] += 1.0;
    } else {
      infinite[i] = true;
    }
  }
}
