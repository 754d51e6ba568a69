// The sampler: small heads with a row in each lane, wide ones with the lanes along a row.
#include "cpu/kernels/ops/action_lanes.h"
#include "ops/wide_heads.h"

namespace pt::PT_ISA {
namespace {

// Each lane's RowUniforms.
class LaneUniforms {
 public:
  LaneUniforms(const SampleArguments& a, i64 row, u64 step) : a_(a), row_(row), step_(step) {}

  PT_INLINE Vec next() {
    for (int lane = 0; lane < kLanes && drawn_ % 4 == 0; ++lane) {
      const RandomBits bits = a_.uniforms(row_ + lane, step_).block(drawn_ / 4);
      for (int i = 0; i < 4; ++i) numbers_[i][lane] = unit_float(bits.word[i]);
    }
    return numbers_[drawn_++ % 4];
  }

 private:
  const SampleArguments& a_;
  i64 row_;
  u64 step_;
  u32 drawn_ = 0;
  Vec numbers_[4] = {};
};

void sample_narrow(const SampleArguments* arguments) {
  const SampleArguments& a = *arguments;
  const RuntimeActions layout = a.counts.layout();
  const u64 step = (*a.offset.as<u64>(0))++;
  parallel_ranges(a.rows, 512, [&](i64 begin, i64 end) {
    ActionLanes lanes(layout);
    for (i64 row = begin; row < end; row += kLanes) {
      const Strip strip{1, 0, {row, 0}, smaller(kLanes, end - row)};
      lanes.read(strip, a.head, a.masks);
      const Vec logprobs = sample_row<Vec>(layout, lanes.head, lanes.legal, a.spreads(),
                                           LaneUniforms(a, row, step), a.greedy, lanes.actions);
      for (u64 i = 0; i < lanes.actions.size(); ++i) strip.set(a.actions, lanes.actions[i], i);
      strip.set(a.value_out, strip.get(a.value));
      strip.set(a.logprobs, logprobs);
    }
  });
}

void sample_wide(const SampleArguments* arguments) {
  const SampleArguments& a = *arguments;
  const u64 step = (*a.offset.as<u64>(0))++;
  parallel_ranges(a.rows, rows_per_tile(a.counts.logits), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) sample_wide_row<Lanes>(a, a.counts.layout(), row, step);
  });
}

}  // namespace

PT_KERNEL("sample_narrow", sample_narrow);
PT_KERNEL("sample_wide", sample_wide);

}  // namespace pt::PT_ISA
