// The PPO loss: small heads with a row in each lane, wide ones with the lanes along a row.
#include "cpu/kernels/ops/action_lanes.h"
#include "ops/wide_heads.h"

namespace pt::PT_ISA {
namespace {

// The lanes lie along whichever of B and T leaves fewer of them spare.
class Strips {
 public:
  Strips(i64 batch, i64 steps) : sizes_{batch, steps} {
    along_ = batch * parts_of(steps, kLanes) <= steps * parts_of(batch, kLanes);
    across_[0] = along_ ? batch : parts_of(batch, kLanes);
    across_[1] = along_ ? parts_of(steps, kLanes) : steps;
  }

  i64 count() const { return across_[0] * across_[1]; }

  PT_INLINE Strip operator[](i64 index) const {
    const i64 i = index / across_[1] * (along_ ? 1 : kLanes);
    const i64 j = index % across_[1] * (along_ ? kLanes : 1);
    return {2, along_, {i, j}, smaller(kLanes, sizes_[along_] - (along_ ? j : i))};
  }

 private:
  i64 sizes_[2], across_[2];
  int along_;
};

// A part is a fixed range of strips, so that the thread count changes no bit.
template <bool kBackward>
void ppo_narrow(const PpoArguments* arguments) {
  const PpoArguments& a = *arguments;
  const RuntimeActions layout = a.counts.layout();
  const LossCoefficients coefficients = a.coefficients();
  const float share = a.share(), upstream = kBackward ? a.loss.get(0) : 0.0f;
  const float mean = a.mean.get(0), deviation = a.deviation.get(0);
  const Strips strips(a.rows / a.steps, a.steps);
  const i64 grain = parts_of(strips.count(), a.parts);
  parallel_for(a.parts, [&](i64 part, int) {
    ActionLanes lanes(layout);
    std::vector<Vec> gradient(lanes.head.size()), spread_gradient(layout.continuous);
    Vec statistics[kStatistics] = {};
    for (i64 index = part * grain; index < smaller((part + 1) * grain, strips.count()); ++index) {
      const Strip strip = strips[index];
      lanes.read(strip, a.head, a.masks);
      for (u64 i = 0; i < lanes.actions.size(); ++i) lanes.actions[i] = strip.get(a.actions, i);
      const Mask counts = strip.flags(a.valid) & (lane_numbers() < i32(strip.count));
      const Vec priority = strip.get(a.prio);  // its stride along T is 0
      const PpoTargets<Vec> targets{
          strip.get(a.old_logprobs),
          weighted_advantage(strip.get(a.advantages), priority, mean, deviation),
          strip.get(a.values), strip.get(a.returns), counts ? splat(share) : Vec{}};
      const PpoRow<Vec> rows =
          ppo_row(layout, lanes.head, strip.get(a.newvalue), lanes.legal, a.spreads(),
                  lanes.actions, targets, coefficients, gradient, spread_gradient);
      if (kBackward) {
        for (u64 i = 0; i < gradient.size(); ++i) {
          strip.set(a.head_gradient, upstream * gradient[i], i);
        }
        strip.set(a.value_gradient, upstream * rows.value_gradient);
      } else {
        strip.set(a.ratios, rows.ratio);
        for (int i = 0; i < kStatistics; ++i) statistics[i] += rows.statistics[i];
      }
    }
    for (int i = 0; i < (kBackward ? layout.continuous : int(kStatistics)); ++i) {
      const float sum = sum_lanes(kBackward ? upstream * spread_gradient[i] : statistics[i]);
      a.partials.set(a.partials.at(part, i), sum);
    }
  });
}

template <bool kBackward>
void ppo_wide(const PpoArguments* arguments) {
  const PpoArguments& a = *arguments;
  prefer_huge_pages(a.head_gradient, a.rows * a.counts.logits);
  parallel_ranges(a.rows, rows_per_tile(a.counts.logits), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      ppo_wide_row<Lanes, kBackward>(a, a.counts.layout(), row);
    }
  });
}

void ppo_finish(const PpoArguments* a) {
  float sums[kStatistics];
  for (int i = 0; i < kStatistics; ++i) {
    double sum = 0.0;
    for (i64 part = 0; part < a->parts; ++part) sum += a->partials.get(a->partials.at(part, i));
    sums[i] = float(sum);
  }
  a->finish(sums, a->coefficients());
}

}  // namespace

PT_KERNEL("ppo_narrow_forward", ppo_narrow<false>);
PT_KERNEL("ppo_narrow_backward", ppo_narrow<true>);
PT_KERNEL("ppo_wide_forward", ppo_wide<false>);
PT_KERNEL("ppo_wide_backward", ppo_wide<true>);
PT_KERNEL("ppo_finish", ppo_finish);

}  // namespace pt::PT_ISA
