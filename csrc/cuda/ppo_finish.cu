// One block adds the PPO loss's partial statistics in a fixed order: four warps for each of them.
//
// Example constants:
#include "cuda/operators.h"
#include "ops/action_rows.h"

using namespace pt;

// As FINISH_THREADS in ppo.py.
constexpr int kThreads = 128 * kStatistics;

extern "C" __global__ void __launch_bounds__(kThreads) ppo_finish(PpoArguments a) {
  const LossCoefficients coefficients = a.coefficients();
  const int statistic = threadIdx.x / 128;
  const float own =
      sum_column<8>(a.partials.as<float>(statistic), kStatistics, threadIdx.x % 128, 128, a.parts);
  const float of_warp = Team<32>::sum(own);
  __shared__ float warps[kStatistics][4];
  if (threadIdx.x % 32 == 0) warps[statistic][threadIdx.x / 32 % 4] = of_warp;
  __syncthreads();
  if (threadIdx.x != 0) return;
  float sums[kStatistics];
  PT_UNROLL
  for (int i = 0; i < kStatistics; ++i) {
    sums[i] = (warps[i][0] + warps[i][1]) + (warps[i][2] + warps[i][3]);
  }
  a.finish(sums, coefficients);
}
