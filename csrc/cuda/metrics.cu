// One iteration's row of the metrics ring (ring.py). Block (share, column) sums its share of one
// column, and the host adds the shares up, so that no block waits for another.
//
// Example constants: PT_THREADS=256
#include "cuda/device.h"
#include "cuda/kernel.h"

using namespace pt;

namespace {

template <class Read>
PT_INLINE double sum_of_share(i64 count, Read read) {
  __shared__ double of_warp[PT_THREADS / kWarp];
  double sum = 0.0;
  constexpr int kLoads = 8;  // in flight together
  const i64 stride = gridDim.x * PT_THREADS;
  for (i64 first = blockIdx.x * PT_THREADS + threadIdx.x; first < count; first += kLoads * stride) {
    decltype(read(0)) loaded[kLoads] = {};
    PT_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * stride < count) loaded[i] = read(first + i * stride);
    }
    PT_UNROLL
    for (const auto x : loaded) sum += x;
  }
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = 0.0;
  for (const double part : of_warp) sum += part;
  return sum;
}

}  // namespace

// The columns are rewards, values, valid rows, then those of `totals`, which is left zero.
PT_RUN_KERNEL(record_metrics, double* ring, i64 ring_size, const i64* iteration,
              const float* statistics, i64 statistics_count, const float* rate,
              const float* reward_scale, const float* value_offset, const float* rewards,
              const float* values, const bool* valid, i64 rows, double* totals, i64 agents) {
  const i64 column = blockIdx.y, columns = gridDim.y, copied = statistics_count + 3;
  double* row = ring + *iteration % ring_size * (copied + gridDim.x * columns);
  double sum;
  if (column < 2) {
    const float* numbers = column == 0 ? rewards : values;
    sum = sum_of_share(rows, [&](i64 i) { return numbers[i]; });
  } else if (column == 2) {
    sum = sum_of_share(rows, [&](i64 i) { return u32(reinterpret_cast<const u8*>(valid)[i]); });
  } else {
    sum = sum_of_share(agents, [&](i64 agent) {
      double& total = totals[agent * (columns - 3) + column - 3];
      const double taken = total;
      total = 0.0;
      return taken;
    });
  }
  if (threadIdx.x == 0) row[copied + blockIdx.x * columns + column] = sum;
  if (blockIdx.x == 0 && column == columns - 1) {
    for (i64 i = threadIdx.x; i < statistics_count; i += PT_THREADS) row[i] = statistics[i];
    if (threadIdx.x == 0)
      row[copied - 3] = *rate, row[copied - 2] = *reward_scale, row[copied - 1] = *value_offset;
  }
}
