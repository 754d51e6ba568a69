// The sum of a kernel's partial results, in a fixed order: a warp takes a column.
//
// Example constants:
#include "ops/sum_rows.h"

#include "cuda/operators.h"

using namespace pt;

extern "C" __global__ void sum_rows(SumArguments a) {
  constexpr int kLoads = 9;  // all at once for RMSNorm's 264 parts
  const i64 column = thread_in_grid() / 32;
  if (column >= a.width) return;
  const float sum = Team<32>::sum(
      sum_column<kLoads>(a.partials.as<float>(column), a.width, threadIdx.x % 32, 32, a.parts));
  if (threadIdx.x % 32 == 0) a.total.set(column, sum);
}
