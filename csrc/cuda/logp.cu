// `batch_invariant_logp`. Forward, one block takes a whole row, and an element's thread and turn
// follow from its index alone; alignment decides only how it is fetched. Backward has no sums.
//
// Example constants: PT_BACKWARD=0 PT_TYPES=t26110 PT_THREADS=512 PT_LOADS=4
// Example constants: PT_BACKWARD=1 PT_TYPES=t35113 PT_THREADS=256 PT_LOADS=4
#include "ops/logp.h"

#include "cuda/operators.h"

using namespace pt;

using Element = ElementOf<0>;
constexpr int kVector = 16 / sizeof(Element);
constexpr int kStride = PT_THREADS * kVector, kSpan = kStride * PT_LOADS;
using Stream = Pack<Element, kVector>;

PT_INLINE int misalignment(const Element* pointer) { return u64(pointer) % 16 / sizeof(Element); }

// The logits of one turn, from `column` on. Those outside the row are -inf.
PT_INLINE void fetch(const LogpArguments& a, i64 start, i64 column, Stream (&packs)[PT_LOADS]) {
  const i64 step = a.logits.stride[2];
  const Element* from = a.logits.as<Element>(start + column);
  const bool aligned = step == 1 && misalignment(from) == 0;
  PT_UNROLL
  for (int i = 0; i < PT_LOADS; ++i, column += kStride, from += kStride) {
    const bool whole = column >= 0 && column + kVector <= a.vocabulary;
    float values[kVector];
    if (whole && aligned) {
      packs[i] = Stream::load(from);
    } else if (whole && step == 1) {
      PT_UNROLL
      for (int v = 0; v < kVector; ++v) values[v] = load_one(from + v);
      packs[i] = Stream::of(values);
    } else {
      PT_UNROLL
      for (int v = 0; v < kVector; ++v) {
        const bool inside = column + v >= 0 && column + v < a.vocabulary;
        values[v] = inside ? a.logits.get(start + (column + v) * step) : -infinity();
      }
      packs[i] = Stream::of(values);
    }
  }
}

PT_INLINE void forward(const LogpArguments& a) {
  const LogpRow row(a, blockIdx.x);
  if (!row.counts) {
    if (threadIdx.x == 0) row.skip();
    return;
  }
  RunningSoftmax<float> running;
  for (i64 column = threadIdx.x * kVector; column < a.vocabulary; column += kSpan) {
    Stream packs[PT_LOADS];
    fetch(a, row.at(a.logits), column, packs);
    float logits[PT_LOADS * kVector];
    PT_UNROLL
    for (int i = 0; i < PT_LOADS * kVector; ++i) logits[i] = packs[i / kVector][i % kVector];
    running.add(logits);
  }
  running.moment = 0.0f;  // not needed, so that it is not computed
  const Softmax<float> softmax = running.finish<Team<PT_THREADS>>();
  if (threadIdx.x == 0) row.finish(softmax);
}

// A block takes one span of a row, shifted so that its stores are aligned.
PT_INLINE void backward(const LogpArguments& a) {
  const u32 spans = u32(parts_of(a.vocabulary + kVector, kSpan));
  const LogpRow row(a, blockIdx.x / spans);
  Element* to = a.gradient.as<Element>(row.at(a.gradient));
  i64 column = i64(blockIdx.x % spans) * kSpan + threadIdx.x * kVector - misalignment(to);
  const auto gradient = row.gradient();
  Stream packs[PT_LOADS] = {};
  if (row.counts) fetch(a, row.at(a.logits), column, packs);
  PT_UNROLL
  for (int i = 0; i < PT_LOADS; ++i, column += kStride) {
    const u64 ahead = u64(row.target) - u64(column);
    const int chosen = ahead < kVector ? int(ahead) : -1;
    float values[kVector];
    PT_UNROLL
    for (int v = 0; v < kVector; ++v) values[v] = gradient(packs[i][v], v == chosen);
    const Stream result = row.counts ? Stream::of(values) : Stream{};
    if (column >= 0 && column + kVector <= a.vocabulary) {
      result.store(to + column);
      continue;
    }
    PT_UNROLL
    for (int v = 0; v < kVector; ++v) {
      if (column + v >= 0 && column + v < a.vocabulary) store_one(to + column + v, result[v]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(PT_THREADS) logp(LogpArguments a) {
  fix_types(a);
  if (PT_BACKWARD) {
    backward(a);
  } else {
    forward(a);
  }
}
