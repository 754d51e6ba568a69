// The arguments of `batch_invariant_logp`, and what both devices do once a row.
#pragma once

#include "ops/array.h"
#include "ops/running_softmax.h"

namespace pt {

struct LogpArguments {
  Array logits;     // (outer, inner, V), with any strides
  Array targets;    // (outer, inner)
  Array out;        // (outer, inner) float32; backward: its gradient
  Array summaries;  // (outer, inner, 2): the log-sum-exp in two parts, largest logit and total
  Array gradient;   // (outer, inner, V), with V contiguous
  i64 outer, inner, vocabulary, ignore_index;
};

class LogpRow {
 public:
  PT_INLINE LogpRow(const LogpArguments& arguments, i64 row)
      : a_(arguments), i_(row / a_.inner), j_(row % a_.inner) {
    target = a_.targets.integer(at(a_.targets));
    counts = target != a_.ignore_index && target >= 0 && target < a_.vocabulary;
  }

  PT_INLINE i64 at(const Array& array) const { return array.at(i_, j_); }

  // For a row that does not count: it is ignored, or its target is out of range.
  PT_INLINE void skip() const {
    write(target == a_.ignore_index ? 0.0f : not_a_number(), 0.0f, 1.0f);
  }

  PT_INLINE void finish(const Softmax<float>& softmax) const {
    const float logit = a_.logits.get(a_.logits.at(i_, j_, target));
    write(logit - softmax.top - softmax.log_total, softmax.top, softmax.total);
  }

  // Gives the function from a logit, and whether it is the target's, to its gradient.
  PT_INLINE auto gradient() const {
    const float top = a_.summaries.get(at(a_.summaries)), upstream = a_.out.get(at(a_.out));
    const float scale = -upstream / a_.summaries.get(at(a_.summaries) + 1);
    return [=](auto logit, auto chosen) PT_LAMBDA {
      using T = decltype(logit);
      return fast_exp(logit - top) * scale + (chosen ? splat<T>(upstream) : T{});
    };
  }

  i64 target;
  bool counts;

 private:
  PT_INLINE void write(float logprob, float top, float total) const {
    a_.out.set(at(a_.out), logprob);
    a_.summaries.set(at(a_.summaries), top);
    a_.summaries.set(at(a_.summaries) + 1, total);
  }

  const LogpArguments& a_;
  i64 i_, j_;
};

}  // namespace pt
