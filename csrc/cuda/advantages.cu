// GAE and V-trace: a warp takes a sequence from its end, 32 steps at a time, and composes the
// steps' maps A -> delta + carry * A by doubling.
//
// Example constants: PT_TYPES=t1117111111
#include "cuda/operators.h"
#include "ops/advantages.h"

using namespace pt;

extern "C" __global__ void advantages(AdvantageArguments a) {
  fix_types(a);
  const i64 row = thread_in_grid() / 32;
  const int lane = threadIdx.x % 32;
  if (row >= a.batch) return;
  const AdvantageSettings settings = a.settings();
  float later = 0.0f;
  for (i64 first = (parts_of(a.steps, 32) - 1) * 32; first >= 0; first -= 32) {
    const i64 step = first + lane;
    AdvantageTerms<float> terms{0.0f, 0.0f};
    if (step < a.steps) {
      const auto get = [&](const Array& array) { return array.get(array.at(row) + step); };
      terms = advantage_terms(get(a.rewards), get(a.values), get(a.next_values),
                              a.ended.flag(a.ended.at(row) + step), a.ratios ? get(a.ratios) : 1.0f,
                              settings);
    }
    PT_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const float delta = __shfl_down_sync(kWholeWarp, terms.delta, distance);
      const float carry = __shfl_down_sync(kWholeWarp, terms.carry, distance);
      if (lane + distance < 32) terms = {terms.delta + terms.carry * delta, terms.carry * carry};
    }
    const float advantage = terms.delta + terms.carry * later;
    if (step < a.steps) a.out.set(a.out.at(row) + step, advantage);
    later = __shfl_sync(kWholeWarp, advantage, 0);
  }
}
