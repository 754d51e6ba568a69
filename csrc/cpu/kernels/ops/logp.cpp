// `batch_invariant_logp`. One thread takes a whole row, and an element's lane follows from its
// index alone, so nothing around a row can change its bits.
#include "ops/logp.h"

#include "cpu/kernels/ops/vectors.h"

namespace pt::PT_ISA {
namespace {

template <class Body>
void for_each_row(const LogpArguments& a, const Body& body) {
  parallel_ranges(a.outer * a.inner, rows_per_tile(a.vocabulary), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) body(LogpRow(a, row));
  });
}

PT_INLINE Vec logits_at(const LogpArguments& a, i64 start, i64 column) {
  const i64 step = a.logits.stride[2], count = a.vocabulary - column;
  if (likely(step == 1)) return read(a.logits, start + column, count, -infinity());
  return gather(a.logits, start + column * step, step, count, -infinity());
}

void logp_forward(const LogpArguments* arguments) {
  const LogpArguments& a = *arguments;
  for_each_row(a, [&](const LogpRow& row) {
    if (!row.counts) return row.skip();
    constexpr int kBatch = 16;
    const i64 start = row.at(a.logits);
    RunningSoftmax<Vec> running;
    for (i64 column = 0; column < a.vocabulary; column += kBatch * kLanes) {
      Vec logits[kBatch];
      for (int i = 0; i < kBatch; ++i) logits[i] = logits_at(a, start, column + i * kLanes);
      running.add(logits);
    }
    row.finish(running.finish<Lanes>());
  });
}

void logp_backward(const LogpArguments* arguments) {
  const LogpArguments& a = *arguments;
  prefer_huge_pages(a.gradient, a.outer * a.inner * a.vocabulary);
  for_each_row(a, [&](const LogpRow& row) {
    const auto gradient = row.gradient();
    const i64 from = row.at(a.logits), to = row.at(a.gradient);
    for (i64 column = 0; column < a.vocabulary; column += kLanes) {
      const u64 ahead = u64(row.target) - u64(column);
      const i32 lane = ahead < kLanes ? i32(ahead) : kLanes;
      const Vec result =
          row.counts ? gradient(logits_at(a, from, column), lane_numbers() == lane) : Vec{};
      write(a.gradient, to + column, result, a.vocabulary - column);
    }
  });
}

}  // namespace

PT_KERNEL("logp_forward", logp_forward);
PT_KERNEL("logp_backward", logp_backward);

}  // namespace pt::PT_ISA
