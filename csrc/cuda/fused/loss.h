// The turning point of the gradient: the decoder, the PPO loss, and the decoder's backward pass.
#pragma once

#include "cuda/fused/sequences.h"

namespace pt {

struct LossShared {
  Activations x[kWarps];  // of a chunk for each warp
  SharedMatrix<kHeadTiles, kTiles> head_gradients[kWarps];
  HeadBoard boards[kWarps];
  float numbers[kWarps][kNumbers];
};

// A warp takes a chunk and a lane one of its tokens, from the last layer's output to the gradient
// of the head and value. Adds the token's part to `numbers`.
PT_INLINE void chunk_loss(const Work& work, int chunk, LossShared& shared,
                          float (&numbers)[kNumbers]) {
  const Minibatch& batch = work.batch;
  const RolloutView& rollout = work.rollout;
  Activations& x = shared.x[warp()];
  fetch<kWarp>(x, batch.chunks[chunk].out);
  close_copy_group();
  // The inverse of `column_of`.
  const int token = lane(), member = token % 8 / 2;
  const int step = Work::first_step(chunk) + token / 8 * 2 + token % 2;
  const int sequence = Work::sequence(chunk, member);
  const bool real = step < kHorizon && sequence < batch.sequences;
  const i64 row = work.agent(chunk, member) * kHorizon + Work::real_step(step);
  const PpoTargets<float> targets{
      rollout.logprobs[row],
      weighted_advantage(batch.advantages[row], real ? batch.weights[sequence] : 0.0f,
                         batch.advantage_moments[0], batch.advantage_moments[1]),
      rollout.values[row], batch.returns[row],
      real & rollout.valid[row] ? reciprocal(*batch.valid_count) : 0.0f};
  float actions[kActionSize];
  PT_UNROLL
  for (int i = 0; i < kActionSize; ++i) actions[i] = rollout.actions[row * kActionSize + i];

  HeadBoard& board = shared.boards[warp()];
  DecoderStrip<kHeadTiles * kWarps <= 8> decoder;
  decoder.load(work.weights_of(decoder_matrix()), 0);
  await_copy_groups<0>();
  __syncwarp();
  PT_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) board.decode(decoder, tile, x);
  __syncwarp();

  float head[kHeadSize];
  board.read(token, head);
  const PpoRow<float> result = ppo_row(
      Actions{}, head, board.value(token), legal_actions(rollout.masks, row * kLogits),
      work.policy.log_std, actions, targets, batch.settings->loss, head, numbers + kStatistics);
  PT_UNROLL
  for (int i = 0; i < kStatistics; ++i) numbers[i] += result.statistics[i];
  if (batch.ratios && real) batch.ratios[row] = result.ratio;
  PT_UNROLL
  for (int i = 0; i < kHeadSize; ++i) board.rows[i][token] = head[i];
  board.rows[kHeadSize][token] = result.value_gradient;
  __syncwarp();

  PT_UNROLL
  for (int i = 0; i < kTiles * kHeadTiles; ++i) {
    const int tile = i / kHeadTiles, part = i % kHeadTiles;
    Sums gradient;
    PT_UNROLL
    for (int e = 0; e < kOwn; ++e) gradient[e] = board.at(part, tile, e);
    shared.head_gradients[warp()].store(part, tile, rounded(gradient));
  }
}

// Replaces the last layer's output with its gradient.
PT_INLINE void loss_and_decoder(const Work& work, LossShared& shared) {
  Tile backward[kHeadTiles];
  PT_UNROLL
  for (int part = 0; part < kHeadTiles; ++part) {
    backward[part] = work.weights_of(decoder_matrix())[part * kWarps + warp()].load_often();
  }
  Sums weight_gradient[kHeadTiles];
  float numbers[kNumbers] = {};
#pragma unroll 1
  for (int first = work.begin; first < work.end; first += kWarps) {
    const int count = min(kWarps, work.end - first);
    if (warp() < count) chunk_loss(work, first + warp(), shared, numbers);
    __syncthreads();
    PT_UNROLL
    for (int i = 0; i < kWarps * kTiles; ++i) {
      const int chunk = i / kTiles, tile = i % kTiles;
      if (chunk >= count) break;
      Sums x_gradient;
      PT_UNROLL
      for (int part = 0; part < kHeadTiles; ++part) {
        const auto& gradient = shared.head_gradients[chunk];
        multiply_add(x_gradient, transposed(backward[part]), gradient.columns().right(tile, part));
        multiply_add(weight_gradient[part], gradient.load(part, tile),
                     shared.x[chunk].rows().right(warp(), tile));
      }
      work.batch.chunks[first + chunk].out.store(warp(), tile, rounded(x_gradient));
    }
    __syncthreads();
  }

  PT_UNROLL
  for (int part = 0; part < kHeadTiles; ++part) {
    work.share_of(decoder_matrix())[part * kWarps + warp()].store(rounded(weight_gradient[part]));
  }
  PT_UNROLL
  for (int i = 0; i < kNumbers; ++i) {
    const float total = warp_sum(numbers[i]);
    if (lane() == 0) shared.numbers[warp()][i] = total;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kNumbers; i += kTeam) {
    float total = 0;
    for (int from = 0; from < kWarps; ++from) total += shared.numbers[from][i];
    work.batch.shares[blockIdx.x].numbers[i] = total;
  }
  __syncthreads();
}

}  // namespace pt
