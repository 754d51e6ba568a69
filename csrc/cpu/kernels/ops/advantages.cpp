// GAE and V-trace: the terms a vector at a time, then the short chain between them.
#include "ops/advantages.h"
#include "action_distribution.h"
#include "cpu/kernels/ops/vectors.h"

namespace pt::PT_ISA {
namespace {

void advantages(const AdvantageArguments* arguments) {
  const AdvantageArguments& a = *arguments;
  const AdvantageSettings settings = a.settings();
  parallel_ranges(a.batch, rows_per_tile(a.steps), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      float later = 0.0f;
      for (i64 step = (a.steps - 1) / kLanes * kLanes; step >= 0; step -= kLanes) {
        const i64 count = a.steps - step;
        const auto get = [&](const Array& array)
                             PT_LAMBDA { return read(array, array.at(row) + step, count); };
        const auto terms = advantage_terms(get(a.rewards), get(a.values), get(a.next_values),
                                           read_flags(a.ended, a.ended.at(row) + step, count),
                                           a.ratios ? get(a.ratios) : splat(1.0f), settings);
        float* out = a.out.as<float>(a.out.at(row) + step);
        for (int lane = int(smaller(count, kLanes)) - 1; lane >= 0; --lane) {
          out[lane] = later = terms.delta[lane] + terms.carry[lane] * later;
        }
      }
    }
  });
}

// The same for the learner, whose arrays are contiguous float32. `ratios` may be null.
void dense_advantages(float* rewards, float* values, float* next_values, bool* ended, float* ratios,
                      float* out, i64 batch, i64 steps, float gamma, float gae_lambda,
                      float rho_clip, float c_clip) {
  const auto floats = [=](float* x) { return Array{x, x ? Type::float32 : Type::absent, {steps}}; };
  const AdvantageArguments arguments{floats(rewards),
                                     floats(values),
                                     floats(next_values),
                                     {ended, Type::flag, {steps}},
                                     floats(ratios),
                                     floats(out),
                                     {},
                                     batch,
                                     steps,
                                     {{gamma}, {gae_lambda}, {rho_clip}, {c_clip}}};
  advantages(&arguments);
}

}  // namespace

PT_KERNEL("advantages", advantages);
PT_KERNEL("dense_advantages", dense_advantages);

}  // namespace pt::PT_ISA
