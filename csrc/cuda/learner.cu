// An iteration's settings, targets and minibatches. puffer_train/learn/ defines each, in
// schedule.py, targets.py and minibatches.py.
#include "cuda/advantage_scan.h"
#include "cuda/kernel.h"
#include "schema.h"

using namespace pt;

namespace {

constexpr int kBlock = 1024;  // of the kernels that are one block

// Every thread of the block gets the result.
template <class T, class Combine>
PT_INLINE T over_block(T x, Combine combine) {
  __shared__ T of_warp[kBlock / kWarp];
  const auto over_warp = [&] {
    for (int apart = kWarp / 2; apart > 0; apart /= 2) {
      x = combine(x, __shfl_xor_sync(kWholeWarp, x, apart));
    }
  };
  over_warp();
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = of_warp[threadIdx.x % kWarp];
  over_warp();
  return x;
}

PT_INLINE i64 block_sum(i64 x) {
  return over_block(x, [](i64 a, i64 b) { return a + b; });
}

PT_INLINE float clipped(float reward, const Settings& settings) {
  return clamped(reward, -settings.reward_clip, settings.reward_clip);
}

// Orders floats as unsigned integers.
PT_INLINE u32 rank_of(float x) { return float_bits(x) ^ (float_bits(x) >> 31 ? ~0u : 1u << 31); }
PT_INLINE float with_rank(u32 rank) { return bits_float(rank ^ (rank >> 31 ? 1u << 31 : ~0u)); }

}  // namespace

// `terms` is (3, count), and then the share of the run that an iteration is.
PT_RUN_KERNEL(apply_schedule, const float* terms, i64 count, const i64* iteration,
              float* settings) {
  const i64 i = thread_in_grid();
  if (i >= count) return;
  const float progress = float(*iteration) * terms[3 * count];
  settings[i] = terms[i] + terms[count + i] * cospif(progress) + terms[2 * count + i] * progress;
}

PT_RUN_KERNEL(scale_rates, Settings* settings, const float* factor) {
  settings->learning_rate *= *factor, settings->vector_learning_rate *= *factor;
}

struct HeldKl {
  const float* statistics;
  i64 updates;
  const float* terms;  // the target, and the first rate
  const Settings* settings;
  float* factor;
};

PT_RUN_KERNEL(hold_kl, HeldKl a, float power, float largest_change, float lowest, float highest) {
  float total = 0;
  for (i64 i = 0; i < a.updates; ++i) total += a.statistics[i * kStatistics + kApproxKl];
  const float annealed = a.settings->learning_rate / (*a.factor * a.terms[1]);
  const float change = powf(a.terms[0] * annealed * annealed / fmaxf(total / a.updates, 0), power);
  if (change != change) return;
  const float moved = *a.factor * fminf(fmaxf(change, 1 / largest_change), largest_change);
  *a.factor = fminf(fmaxf(moved, lowest), highest);
}

// A warp takes an agent.
PT_RUN_KERNEL(mean_rewards, RolloutView rollout, i64 agents, i64 steps, const Settings* settings,
              float* means) {
  const i64 agent = thread_in_grid() / kWarp;
  if (agent >= agents) return;
  float sum = 0.0f, count = 0.0f;
  for (i64 i = agent * steps + threadIdx.x % kWarp; i < (agent + 1) * steps; i += kWarp) {
    sum += clipped(rollout.rewards[i], *settings), count += rollout.valid[i];
  }
  const float mean = warp_sum(sum) / fmaxf(warp_sum(count), 1.0f);
  if (threadIdx.x % kWarp == 0) means[agent] = mean;
}

// Found a bit at a time: the largest number with at most half of them below it.
PT_RUN_KERNEL_WITH(__launch_bounds__(kBlock), median, const float* x, i64 count, float* out) {
  u32 found = 0;
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    i64 below = 0;
    for (i64 i = threadIdx.x; i < count; i += kBlock) below += rank_of(x[i]) < (found | bit);
    if (block_sum(below) <= count / 2) found |= bit;
  }
  if (threadIdx.x == 0) *out = with_rank(found);
}

struct TargetArguments {
  i64 agents, steps;
  const Settings* settings;
  const float *reward_scale, *center;  // no centre without centring
  float *rewards, *value_offset;
};

// A warp takes an agent.
PT_RUN_KERNEL(find_targets, RolloutView rollout, MinibatchView batch, TargetArguments a,
              float final_value_weight) {
  const i64 agent = thread_in_grid() / kWarp, first = agent * a.steps;
  if (agent >= a.agents) return;
  const Settings s = *a.settings;
  const AdvantageSettings settings{s.gamma, s.gae_lambda, batch.ratios ? s.vtrace_rho_clip : 1.0f,
                                   batch.ratios ? s.vtrace_c_clip : 1.0f};
  const float scale = *a.reward_scale, center = a.center ? *a.center : 0.0f;
  const float offset = a.center ? center / (1.0f - s.gamma) : 0.0f;
  if (thread_in_grid() == 0) *a.value_offset = offset;
  const auto terms_at = [&](i64 step) {
    const i64 i = first + step;
    const bool ended = rollout.ended[i];
    float reward = clipped(rollout.rewards[i], s), next_value = rollout.next_values[i];
    if (a.center && rollout.valid[i]) reward -= ended && next_value == 0.0f ? offset : center;
    if (a.center && ended) next_value *= final_value_weight;
    a.rewards[i] = reward;
    return advantage_terms(__fmul_rn(reward, scale), rollout.values[i], next_value, ended,
                           batch.ratios ? batch.ratios[i] : 1.0f, settings);
  };
  scan_advantages(a.steps, terms_at, [&](i64 step, float advantage) {
    batch.advantages[first + step] = advantage;
    batch.returns[first + step] = advantage + rollout.values[first + step];
  });
}

PT_RUN_KERNEL(rows_in_turn, const i64* iteration, i64 count, i64 agents, i64* rows) {
  const i64 i = thread_in_grid();
  if (i < count) rows[i] = (*iteration * count + i) % agents;
}

// A warp takes an agent.
PT_RUN_KERNEL(sum_magnitudes, const float* x, i64 agents, i64 steps, float* sums) {
  const i64 agent = thread_in_grid() / kWarp;
  if (agent >= agents) return;
  float sum = 0.0f;
  for (i64 step = threadIdx.x % kWarp; step < steps; step += kWarp) {
    sum += fabsf(x[agent * steps + step]);
  }
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) sums[agent] = sum;
}

struct PriorityArguments {
  const float* sizes;
  i64* ends;  // scratch, one for each agent
  const i64* iteration;
  const Settings* settings;
  i64 agents, sequences, updates, update, most_tickets, golden;
};

PT_RUN_KERNEL_WITH(__launch_bounds__(kBlock), draw_by_priority, PriorityArguments a,
                   MinibatchView batch) {
  const i64 share = parts_of(a.agents, kBlock), first = threadIdx.x * share;
  const i64 last = smaller(first + share, a.agents);
  float largest = 0.0f;
  for (i64 i = first; i < last; ++i) largest = fmaxf(largest, a.sizes[i]);
  largest = over_block(largest, [](float x, float y) { return fmaxf(x, y); });

  __shared__ i64 sums[kBlock];
  i64 sum = 0;
  for (i64 i = first; i < last; ++i) {
    const float ratio = a.sizes[i] / largest;
    sum += i64(powf(ratio == ratio ? ratio : 1.0f, a.settings->prio_alpha) * float(a.most_tickets));
    a.ends[i] = sum;
  }
  sums[threadIdx.x] = sum;
  for (int apart = 1; apart < kBlock; apart *= 2) {
    __syncthreads();
    const i64 earlier = int(threadIdx.x) >= apart ? sums[threadIdx.x - apart] : 0;
    __syncthreads();
    sums[threadIdx.x] += earlier;
  }
  for (i64 i = first; i < last; ++i) a.ends[i] += sums[threadIdx.x] - sum;
  __syncthreads();

  const double total = double(sums[kBlock - 1]);
  const double start = u32((*a.iteration * a.updates + a.update + 1) * a.golden) / 4294967296.0;
  for (i64 draw = threadIdx.x; draw < a.sequences; draw += kBlock) {
    const i64 point = i64((double(draw) + start) / double(a.sequences) * total);
    i64 low = 0, high = a.agents - 1;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (a.ends[middle] > point) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    const i64 tickets = a.ends[low] - (low ? a.ends[low - 1] : 0);
    batch.rows[draw] = low;
    batch.weights[draw] =
        powf(float(double(tickets) * double(a.agents) / total), -a.settings->prio_beta);
  }
}

// A warp takes a sequence at a time.
// A block has a minibatch.
PT_RUN_KERNEL_WITH(__launch_bounds__(kBlock), count_valid, const bool* valid, i64 steps,
                   const i64* rows, float* counts, i64 sequences, i64 least) {
  rows += blockIdx.x * sequences;
  i64 count = 0;
#pragma unroll 8
  for (i64 i = threadIdx.x / kWarp; i < sequences; i += kBlock / kWarp) {
    const u8* row = reinterpret_cast<const u8*>(valid) + rows[i] * steps;
    for (i64 step = threadIdx.x % kWarp; step < steps; step += kWarp) count += row[step];
  }
  count = block_sum(count);
  if (threadIdx.x == 0) counts[blockIdx.x] = float(count < least ? least : count);
}
