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

constexpr int kMostParts = 4;

struct Part {
  Strided<const float> values;
  i64 width;  // 0 where there is none
};

// The features, in parts that the simulator keeps wherever it likes.
struct Observation {
  Part parts[kMostParts];
};

struct Outcome {
  Observation now, last;  // the second is the final one, and may have no parts
  Strided<const float> reward;
  Strided<const bool> terminated, truncated;
  Strided<float> following, learned_reward;  // the rollout's; the first may be null
  double* totals;
  i64 totals_stride, step;
};

struct Ledger {
  i64 agents, width, limit, quota;  // the last two are 0 where there is none
  float *features, *final_features;
  bool *valid, *terminated, *truncated, *unseen, *faulty, *counted;
  double *returns, *lengths;
  i64* finished;
  i64* first_fault;  // of each agent, or -1. One more word is 0 once a final observation is missed
  i64* streak;
  bool *went_on, *restarted, *streak_truncated;
};

PT_INLINE bool is_finite(float x) { return x - x == 0.0f; }

// Each lane of the warp is given its share of the agent's features, with their columns.
template <class Visit>
PT_INLINE void for_each_feature(const Observation& seen, i64 agent, Visit visit) {
  i64 first = 0;
#pragma unroll
  for (int p = 0; p < kMostParts; ++p) {
    const Part part = seen.parts[p];
    for (i64 i = threadIdx.x % 32; i < part.width; i += 32) visit(first + i, part.values[agent][i]);
    first += part.width;
  }
}

// All lanes call. A row that is not finite is written as zeros, and gives true. `also` may be null.
PT_INLINE bool copy_unless_broken(const Observation& seen, i64 agent, float* to, float* also) {
  float count = 0.0f;
  for_each_feature(seen, agent, [&](i64, float x) { count += !is_finite(x); });
  const bool broken = Team<32>::sum(count) > 0.0f;
  for_each_feature(seen, agent, [&](i64 column, float x) {
    to[column] = broken ? 0.0f : x;
    if (also) also[column] = broken ? 0.0f : x;
  });
  return broken;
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

  const bool has_final = said.last.parts[0].width > 0;
  float* following = said.following.data ? said.following[agent] : nullptr;
  float *now = ledger.features + agent * width, *last = ledger.final_features + agent * width;
  const bool unsound = copy_unless_broken(said.now, agent, now, following);
  const bool last_is_broken = has_final && !unfinished
                                  ? copy_unless_broken(said.last, agent, last, nullptr)
                                  : copy_unless_broken(said.now, agent, last, nullptr);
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
  if (unseen) ledger.first_fault[ledger.agents] = 0;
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
