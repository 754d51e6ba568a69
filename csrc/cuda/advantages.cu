// The operator `advantages`. A warp takes a sequence.
//
// Example constants: PT_TYPES=t1117111111
#include "cuda/advantage_scan.h"
#include "ops/advantages.h"

using namespace pt;

extern "C" __global__ void advantages(AdvantageArguments a) {
  fix_types(a);
  const i64 row = thread_in_grid() / kWarp;
  if (row >= a.batch) return;
  const AdvantageSettings settings = a.settings();
  const auto terms_at = [&](i64 step) {
    const auto get = [&](const Array& array) { return array.get(array.at(row) + step); };
    return advantage_terms(get(a.rewards), get(a.values), get(a.next_values),
                           a.ended.flag(a.ended.at(row) + step), a.ratios ? get(a.ratios) : 1.0f,
                           settings);
  };
  scan_advantages(a.steps, terms_at,
                  [&](i64 step, float advantage) { a.out.set(a.out.at(row) + step, advantage); });
}
