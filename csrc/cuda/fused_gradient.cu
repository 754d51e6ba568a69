// The PPO loss's gradient. A block takes whole sequences forward, through the loss and back, and
// leaves its share; a second kernel sums the shares.
//   PT_HORIZON   the steps of a sequence
//   PT_STAGES    how many chunks' features fit in shared memory: 2 or more
// Example constants: PT_HIDDEN=64 PT_LAYERS=2 PT_FEATURES=118 PT_MINGRU=1
//   PT_ACTIONS=0,3 PT_MASKED=0 PT_HORIZON=64 PT_CHUNK_BYTES=25472 PT_SHARE_BYTES=67712
//   PT_SHARED_BYTES=65536 PT_STAGES=3
// Example constants: PT_HIDDEN=32 PT_LAYERS=1 PT_FEATURES=5 PT_MINGRU=0
//   PT_ACTIONS=2,3,17 PT_MASKED=1 PT_HORIZON=5 PT_CHUNK_BYTES=6912 PT_SHARE_BYTES=5248
//   PT_SHARED_BYTES=32768 PT_STAGES=2
#include "cuda/fused/backward.h"
#include "cuda/fused/forward.h"
#include "cuda/fused/loss.h"
#include "cuda/kernel.h"

using namespace pt;

union Shared {
  EncoderShared encoder;
  LayerShared layer;
  LossShared loss;
  BackwardShared backward;
  LayerWeightShared layer_weights;
  WeightShared<1, kInputTiles> encoder_weights;
};
static_assert(sizeof(Shared) <= PT_SHARED_BYTES);

// No more blocks than bundles.
PT_RUN_KERNEL_WITH(__launch_bounds__(kTeam, 1), fused_gradient, PolicyView policy,
                   RolloutView rollout, Minibatch batch) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const i64 bundles = (batch.sequences + kBundle - 1) / kBundle;
  const auto boundary = [&](i64 block) { return int(block * bundles / gridDim.x) * kBundleChunks; };
  const Work work{policy, rollout, batch, boundary(blockIdx.x), boundary(blockIdx.x + 1)};

  encoder_forward(work, shared.encoder);
#pragma unroll 1
  for (int layer = 0; layer < kLayers; ++layer) layer_forward(work, layer, shared.layer);
  loss_and_decoder(work, shared.loss);
#pragma unroll 1
  for (int layer = kLayers - 1; layer >= 0; --layer) {
    layer_backward(work, layer, shared.backward);
    layer_weight_pass(work, layer, shared.layer_weights);
  }
  encoder_backward(work, shared.encoder_weights);
}

constexpr int kSummers = 16;  // warps

// A block for each tile of the weights, and one more for the other numbers.
PT_RUN_KERNEL_WITH(__launch_bounds__(kSummers* kWarp), sum_shares, const Share* shares, i64 count,
                   float* gradient, float* statistics) {
  const int tile = blockIdx.x;
  if (tile == kWeightTiles) {
    for (int i = warp(); i < kNumbers; i += kSummers) {
      float total = 0;
#pragma unroll 4
      for (int share = lane(); share < count; share += kWarp) total += shares[share].numbers[i];
      total = warp_sum(total);
      if (lane() == 0)
        *(i < kStatistics ? statistics + i : gradient + kLogStdOffset + i - kStatistics) = total;
    }
    return;
  }

  __shared__ float totals[kSummers][kOwn][kWarp];
  constexpr int kInFlight = 8;
  Sums sums;
  for (int first = warp(); first < count; first += kInFlight * kSummers) {
    Tile loaded[kInFlight] = {};
    PT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kSummers < count)
        loaded[i] = shares[first + i * kSummers].weights[tile].load();
    }
    PT_UNROLL
    for (int i = 0; i < kInFlight * kOwn; ++i)
      sums[i % kOwn] += widened(loaded[i / kOwn])[i % kOwn];
  }
  PT_UNROLL
  for (int e = 0; e < kOwn; ++e) totals[warp()][e][lane()] = sums[e];
  __syncthreads();
  if (warp() >= kOwn) return;

  float total = 0;
  PT_UNROLL
  for (int from = 0; from < kSummers; ++from) total += totals[from][warp()][lane()];
  const int layer = (tile - layer_matrix(0).first_tile) / layer_matrix(0).tiles();
  const Matrix matrix = tile < layer_matrix(0).first_tile    ? encoder_matrix()
                        : tile < decoder_matrix().first_tile ? layer_matrix(layer)
                                                             : decoder_matrix();
  const int own = tile - matrix.first_tile;
  if (matrix.holds(own, warp())) gradient[matrix.place(own, warp())] = total;
}
