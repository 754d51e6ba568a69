// What comes before the encoder.
#include "cuda/kernel.h"
#include "cuda/layered/tokens.h"
#include "game/contract.h"
#include "scaling.h"

using namespace pt;

struct Inputs {
  Tokens tokens;
  Rows<const float> features;  // by `Tokens::row`
  Rows<const bool> resets;
  const float *center, *scale, *limit;
  i64 count;   // of features
  Panels out;  // a row for each token: the scaled features, a 1, and zeros
  bool* token_resets;
  i64* step;  // if not null, the count of policy steps, which is advanced
};

constexpr int kInputWarps = 8, kWarpTokens = kPanel / kInputWarps;

// A block fills one panel: a lane two features, for eight tokens.
PT_RUN_KERNEL_WITH(__launch_bounds__(kInputWarps* kWarp), layered_inputs, Inputs a) {
  follow_last_kernel();
  const int columns = int(a.count + kPanel) / kPanel, panel = blockIdx.x / columns;
  const int first = panel * kPanel + warp() * kWarpTokens;
  const int feature = blockIdx.x % columns * kPanel + 2 * lane();
  if (a.step && blockIdx.x == 0 && threadIdx.x == 0) ++*a.step;
  if (a.tokens.needed && panel * kPanel >= a.tokens.count()) return;

  const i64 own_row = a.tokens.row(first + lane() % kWarpTokens);
  if (feature < 2 * kWarpTokens) a.token_resets[first + lane()] = *a.resets[own_row];
  float raw[kWarpTokens][2];
  PT_UNROLL
  for (int i = 0; i < kWarpTokens; ++i) {
    const float* const row = a.features[__shfl_sync(kWholeWarp, own_row, i)];
    PT_UNROLL
    for (int j = 0; j < 2; ++j) raw[i][j] = feature + j < a.count ? row[feature + j] : 0.0f;
  }
  PT_UNROLL
  for (int j = 0; j < 2; ++j) {
    const int index = feature + j;
    const bool real = index < a.count;
    // Past the features the raw 0 is turned into the bias's 1, and then zeros.
    const float center = real ? a.center[index] : index == a.count ? -1.0f : 0.0f;
    const float scale = real ? a.scale[index] : 1.0f, limit = real ? a.limit[index] : 1.0f;
    PT_UNROLL
    for (auto& pair : raw) pair[j] = scaled_feature(pair[j], center, scale, limit);
  }
  PT_UNROLL
  for (int i = 0; i < kWarpTokens; ++i) {
    *reinterpret_cast<u32*>(a.out.element(first + i, feature)) = pack_bf16(raw[i][0], raw[i][1]);
  }
}

// One block lists the agents whose flag is set. Their order decides no result.
PT_RUN_KERNEL(list_flagged, Rows<const bool> flags, i64 agents, i64* listed, i64* count) {
  follow_last_kernel();
  __shared__ int found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
#pragma unroll 4
  for (int agent = threadIdx.x; agent < agents; agent += blockDim.x) {
    if (__ldcg(reinterpret_cast<const u8*>(flags[agent]))) listed[atomicAdd(&found, 1)] = agent;
  }
  __syncthreads();
  if (threadIdx.x == 0) *count = found;
}
