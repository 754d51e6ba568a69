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

using Inputs = SharedTile[kTiles][kInputTiles];
using Activations = SharedTile[kTiles][kWarps];
using States = float4[kTeam];  // before each tile, for each lane's two channels

struct alignas(16) Resets {
  u32 members[kBundle];  // a bit for each step
  PT_INLINE u32 own() const { return members[lane() % kBundle]; }
};

// A chunk's scratch memory. The padding keeps every tile within whole cache lines.
struct Chunk {
  Inputs inputs;
  // Each layer's input, then the last one's output. On the way back the last holds the gradient.
  Activations x[kLayers + 1];
  States states[kLayers];
  Resets resets;
  u8 padding[128 - sizeof(Resets)];
  SharedTile product_gradients[kSeparateWeightPass ? kTiles * kGates * kWarps : 1];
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

  PT_INLINE static int first_step(int chunk) { return chunk % kBundleChunks * kChunkSteps; }
  PT_INLINE static bool ends_bundle(int chunk) {
    return chunk % kBundleChunks == kBundleChunks - 1;
  }
  PT_INLINE static int sequence(int chunk, int member) {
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
  PT_INLINE const StoredTile* transposed_weights_of(const Matrix& matrix) const {
    return weights_of(matrix) + kWeightTiles;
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

// Calls visit(chunk, stage) for each chunk, once the copies that start(chunk, stage) began have
// arrived. The other stages are filled meanwhile: main memory is several chunks' work away.
template <bool kBackward, class Stage, int kStages, class Start, class Visit>
PT_INLINE void for_each_chunk(const Work& work, Stage (&stages)[kStages], const Start& start,
                              const Visit& visit) {
  const int count = work.end - work.begin;
  const auto chunk = [&](int turn) { return kBackward ? work.end - 1 - turn : work.begin + turn; };
#pragma unroll 1
  for (int turn = 1 - kStages; turn < count; ++turn) {
    if (turn >= 0) {
      await_copy_groups<kStages - 2>();
      __syncthreads();
    }
    const u32 ahead = turn + kStages - 1;
    if (int(ahead) < count) start(chunk(ahead), stages[ahead % kStages]);
    close_copy_group();
    if (turn >= 0) visit(chunk(turn), stages[u32(turn) % kStages]);
  }
  __syncthreads();  // the next pass reuses the shared memory, and reads other warps' tiles
}

}  // namespace pt
