// The rows of the PPO loss. Each warp leaves one part of the sums for ppo_finish.cu or sum_rows.cu.
//
// Example constants: PT_BACKWARD=0 PT_TYPES=t2261111111000001111100 PT_LAYOUT=0,4 PT_BATCH=0
// Example constants: PT_BACKWARD=1 PT_TYPES=t3111111111117711101031 PT_LAYOUT=2,100,3 PT_BATCH=4
#include "cuda/action_layout.h"

using namespace pt;

PT_INLINE void ppo_narrow_row(const PpoArguments& a, i64 part) {
  // A spare thread repeats the last row with a share of 0, as its warp needs it for the sums.
  const bool inside = thread_in_grid() < a.rows;
  const i64 index = inside ? thread_in_grid() : a.rows - 1, sequence = index / a.steps;
  const PpoPlace place{a, sequence, index - sequence * a.steps};
  NarrowRow loaded;
  loaded.read(place.slice(a.head), place.slice(a.masks));
  float actions[kActionSize], gradient[kHeadSize], spread_gradient[Layout::continuous + 1] = {};
  PT_UNROLL
  for (int i = 0; i < kActionSize; ++i) actions[i] = place.slice(a.actions)[i];
  const float upstream = PT_BACKWARD ? a.loss.get(0) : 0.0f, share = a.share();

  const PpoRow<float> row = ppo_row(
      narrow_layout(), loaded.head, place.get(a.newvalue), loaded.legal, a.spreads(), actions,
      place.targets(inside ? share : 0.0f), a.coefficients(), gradient, spread_gradient);

  if (inside && PT_BACKWARD) {
    PT_UNROLL
    for (int i = 0; i < kHeadSize; ++i) place.slice(a.head_gradient)[i] = upstream * gradient[i];
    place.set(a.value_gradient, upstream * row.value_gradient);
  } else if (inside) {
    place.set(a.ratios, row.ratio);
  }
  constexpr int kSums = PT_BACKWARD ? Layout::continuous : int(kStatistics);
  float sums[kSums + 1];
  PT_UNROLL
  for (int i = 0; i < kSums; ++i) {
    sums[i] = Warp::sum(PT_BACKWARD ? upstream * spread_gradient[i] : row.statistics[i]);
  }
  if (!Warp::leads()) return;
  PT_UNROLL
  for (int i = 0; i < kSums; ++i) a.partials.set(a.partials.at(part) + i, sums[i]);
}

extern "C" __global__ void ppo_loss(PpoArguments a) {
  fix_types(a);
  const i64 part = thread_in_grid() / 32;
  if (part >= a.parts) return;
#if PT_BATCH
  ppo_wide_row<Warp, PT_BACKWARD>(a, looped_layout(), part);
#else
  ppo_narrow_row(a, part);
#endif
}
