// How a minibatch is cut up for the gradient, and what is kept between its passes.
//
// A tile's 16 columns are four steps of four sequences, dealt so that a lane has all four steps of
// one sequence: the scan over time then needs no other lane. A chunk is two tiles, and a bundle is
// the chunks of four whole sequences. Steps past the horizon and sequences past the minibatch
// repeat the last real one, and count for nothing in the loss.
#pragma once

#include "cuda/fused/network.h"
#include "ppo_loss.h"

namespace pt {

constexpr int kHorizon = PT_HORIZON, kBundle = 4, kTiles = 2, kChunkSteps = 4 * kTiles;
constexpr int kBundleChunks = (kHorizon + kChunkSteps - 1) / kChunkSteps;
constexpr int kStages = PT_STAGES;  // of the pipelines whose stages are large
// Beyond this width a layer's weight gradient fills the registers, and gets a pass of its own.
constexpr bool kSeparateWeightPass = kGates * kHidden > 192;

using Inputs = InputMatrix<kTiles>;
using Activations = ChannelMatrix<kTiles>;
using LayerWeights = SharedMatrix<kGates * kWarps, kWarps>;
using ProductGradients = SharedMatrix<kGates * kWarps, kTiles>;  // of W x

struct alignas(16) Resets {
  u32 members[kBundle];  // a bit for each step
  PT_INLINE u32 own() const { return members[lane() % kBundle]; }
};

// What a layer's backward pass needs of its forward pass.
struct LayerRecord {
  Activations x;
  float4 states[kTeam];  // before each tile, for each lane's two channels
  float4 inverse_rms[kTiles][kBundle];
};

// A chunk's scratch memory. The padding keeps every tile within whole cache lines.
struct Chunk {
  Inputs inputs;
  LayerRecord layers[kLayers];
  Activations out;  // of the last layer. On the way back, the gradient of each layer's in turn
  Resets resets;
  u8 padding[128 - sizeof(Resets)];
  SharedMatrix<kSeparateWeightPass ? kGates * kWarps : 1, kSeparateWeightPass ? kTiles : 1>
      product_gradients;
};
static_assert(sizeof(Chunk) == PT_CHUNK_BYTES);

// A block's share of the gradient. Shares are summed in block order, not by atomics, so that a seed
// gives the same bits on every run.
constexpr int kNumbers = kStatistics + kContinuous;  // the statistics, then log_std's gradient
struct Share {
  StoredTile weights[kWeightTiles];
  float numbers[(kNumbers + 31) / 32 * 32];
};
static_assert(sizeof(Share) == PT_SHARE_BYTES);

struct Minibatch : MinibatchView {
  i64 sequences;
  const Settings* settings;
  Chunk* chunks;
  Share* shares;
};

// A block's part of the minibatch: the chunks from `begin` to `end` - 1, in whole bundles.
struct Work {
  const PolicyView& policy;
  const RolloutView& rollout;
  const Minibatch& batch;
  int begin, end;

  PT_INLINE static int first_step(u32 chunk) { return chunk % kBundleChunks * kChunkSteps; }
  PT_INLINE static bool ends_bundle(u32 chunk) {
    return chunk % kBundleChunks == kBundleChunks - 1;
  }
  PT_INLINE static int sequence(u32 chunk, int member) {
    return chunk / kBundleChunks * kBundle + member;
  }
  PT_INLINE static int real_step(int step) {
    return kHorizon % kChunkSteps == 0 ? step : min(step, kHorizon - 1);
  }
  PT_INLINE i64 agent(int chunk, int member) const {
    return __ldg(batch.rows + min(i64(sequence(chunk, member)), batch.sequences - 1));
  }
  PT_INLINE StoredTile* share_of(const Matrix& matrix) const {
    return batch.shares[blockIdx.x].weights + matrix.first_tile;
  }
  PT_INLINE const StoredTile* weights_of(const Matrix& matrix) const {
    return policy.weights + matrix.first_tile;
  }
};

// The team, or one warp, starts to copy `from` into shared memory.
template <int kThreads = kTeam, class Data>
PT_INLINE void fetch(Data& to, const Data& from) {
  constexpr int kPieces = sizeof(Data) / 16;
  PT_UNROLL
  for (int first = 0; first < kPieces; first += kThreads) {
    const int i = first + threadIdx.x % kThreads;
    if (first + kThreads <= kPieces || i < kPieces) {
      start_copy<16>(reinterpret_cast<uint4*>(&to) + i, reinterpret_cast<const uint4*>(&from) + i);
    }
  }
}

PT_INLINE void load_layer(const Work& work, int layer, LayerWeights& to) {
  LayerStrip<true> weights;
  weights.load(work.weights_of(layer_matrix(layer)), warp());
  PT_UNROLL
  for (int i = 0; i < kGates * kWarps; ++i) {
    to.store(i / kWarps * kWarps + warp(), i % kWarps, weights(i / kWarps, i % kWarps));
  }
}

// Calls visit(chunk, stage) for each chunk, once the copies that start(chunk, stage) began have
// arrived. The other stages are filled meanwhile: main memory is several chunks' work away.
// `prepare()` runs while the first are on their way.
template <bool kBackward, class Stage, int kStages, class Start, class Prepare, class Visit>
PT_INLINE void for_each_chunk(const Work& work, Stage (&stages)[kStages], const Start& start,
                              const Prepare& prepare, const Visit& visit) {
  const int count = work.end - work.begin;
  const auto chunk = [&](int turn) { return kBackward ? work.end - 1 - turn : work.begin + turn; };
  const auto start_turn = [&](u32 turn) {
    if (int(turn) < count) start(chunk(turn), stages[turn % kStages]);
    close_copy_group();
  };
#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; ++turn) start_turn(turn);
  prepare();
#pragma unroll 1
  for (int turn = 0; turn < count; ++turn) {
    await_copy_groups<kStages - 2>();
    sync_for_products();
    start_turn(turn + kStages - 1);
    visit(chunk(turn), stages[u32(turn) % kStages]);
  }
  __syncthreads();  // the next pass reuses the shared memory, and reads other warps' tiles
}

}  // namespace pt
