// The forward passes of the gradient. Each takes all of a block's chunks through one matrix, so
// only that matrix has to be on chip.
#pragma once

#include "cuda/fused/sequences.h"

namespace pt {

struct EncoderShared {
  struct alignas(16) Stage {
    // Members lie 8 banks apart, so that a tile is read without conflicts.
    float features[kBundle][(kChunkSteps * kFeatures + 23) / 32 * 32 + 8];
  } stages[kStages];
  Inputs inputs;
};

struct LayerShared {
  LayerWeights weights;
  struct Stage {
    Activations x;
    float initial_state[kBundle][kHidden];  // for a bundle's first chunk
    Resets resets;
    u8 padding[128 - sizeof(Resets)];
  } stages[3];
};

PT_INLINE void fetch_features(const Work& work, int chunk, EncoderShared::Stage& stage) {
  constexpr int kPiece = kHorizon * kFeatures % 4 == 0 ? 4 : 1;  // floats
  constexpr int kThreads = kTeam / kBundle;                      // for each member
  const int member = threadIdx.x / kThreads, first = Work::first_step(chunk);
  const int steps = kHorizon % kChunkSteps ? min(kChunkSteps, kHorizon - first) : kChunkSteps;
  const int own = threadIdx.x % kThreads * kPiece;
  const float* from =
      work.rollout.features + (work.agent(chunk, member) * kHorizon + first) * kFeatures + own;
#pragma unroll 8
  for (int i = 0; i < kChunkSteps * kFeatures; i += kThreads * kPiece) {
    if (own + i < steps * kFeatures)
      start_copy<4 * kPiece>(stage.features[member] + own + i, from + i);
  }
}

// Also asks for what the loss will read, which has mostly left the cache.
PT_INLINE void pack_resets(const Work& work) {
  for (int i = work.begin * kBundle + threadIdx.x; i < work.end * kBundle; i += kTeam) {
    const int chunk = i / kBundle, member = i % kBundle;
    const i64 first = work.agent(chunk, member) * kHorizon, row = first + Work::first_step(chunk);
    const RolloutView& rollout = work.rollout;
    const void* const targets[] = {rollout.logprobs + row,   rollout.values + row,
                                   rollout.valid + row,      rollout.actions + row * kActionSize,
                                   work.batch.returns + row, work.batch.advantages + row};
    PT_UNROLL
    for (const void* target : targets) prefetch_to_l2(target);
    const bool* resets = rollout.resets + first;
    u32 bits = 0;
    PT_UNROLL
    for (int step = 0; step < kChunkSteps; ++step) {
      bits |= u32(resets[Work::real_step(Work::first_step(chunk) + step)]) << step;
    }
    work.batch.chunks[chunk].resets.members[member] = bits;
  }
}

PT_INLINE void encoder_forward(const Work& work, EncoderShared& shared) {
  const InputScaling scaling(work.policy);
  EncoderStrip<kInputTiles <= 16> weights;
  weights.load(work.weights_of(encoder_matrix()), warp());
  const auto start = [&](int chunk, EncoderShared::Stage& stage) {
    fetch_features(work, chunk, stage);
  };
  const auto prepare = [&] { pack_resets(work); };
  for_each_chunk<false>(
      work, shared.stages, start, prepare, [&](int chunk, const EncoderShared::Stage& stage) {
        Chunk& kept = work.batch.chunks[chunk];
        const int first = Work::first_step(chunk);
        Tile inputs[kTiles][kInputShares];
        PT_UNROLL
        for (int i = 0; i < kTiles * kInputShares; ++i) {
          const int tile = i / kInputShares, share = i % kInputShares;
          const auto row = [&](int e) {
            const int step = Work::real_step(first + 4 * tile + column_slot(e)) - first;
            return stage.features[lane() % kBundle] + step * kFeatures;
          };
          inputs[tile][share] = scaling.scaled(share, InputScaling::read(share, row));
        }
        PT_UNROLL
        for (int i = 0; i < kTiles * kInputShares; ++i) {
          const int tile = i / kInputShares, share = i % kInputShares;
          if (!has_input(share)) continue;
          shared.inputs.store(input_tile(share), tile, inputs[tile][share]);
          kept.inputs.store(input_tile(share), tile, inputs[tile][share]);
        }
        __syncthreads();
        Tile x[kTiles];
        encode(weights, shared.inputs, x);
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) kept.layers[0].x.store(warp(), tile, x[tile]);
      });
}

PT_INLINE void layer_forward(const Work& work, int layer, LayerShared& shared) {
  const auto start = [&](int chunk, LayerShared::Stage& stage) {
    fetch(stage.x, work.batch.chunks[chunk].layers[layer].x);
    if (!kMinGru) return;
    fetch(stage.resets, work.batch.chunks[chunk].resets);
    const int member = threadIdx.x / (kHidden / 4), channel = threadIdx.x % (kHidden / 4) * 4;
    if (Work::first_step(chunk) == 0 && member < kBundle) {
      const float* state = work.rollout.initial_state + work.agent(chunk, member) * kStateSize;
      start_copy<16>(stage.initial_state[member] + channel, state + layer * kHidden + channel);
    }
  };

  const auto prepare = [&] { load_layer(work, layer, shared.weights); };
  const int own_row = team_row();
  float state[2] = {};
  for_each_chunk<false>(
      work, shared.stages, start, prepare, [&](int chunk, const LayerShared::Stage& stage) {
        Projection<kTiles> projection;
        projection.measure(stage.x, [](int, int, Tile) {});
        projection.products.start(shared.weights.rows(), own_row, stage.x.columns());
        Chunk& kept = work.batch.chunks[chunk];
        if (kMinGru && Work::first_step(chunk) == 0) {
          const float* initial = stage.initial_state[lane() % kBundle] + warp() * kSide;
          PT_UNROLL
          for (int row = 0; row < 2; ++row) state[row] = initial[row_of(element_at(row, 0))];
        }
        const u32 resets = stage.resets.own();
        Sums x[kTiles];
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) x[tile] = widened(stage.x.load(warp(), tile));
        LayerRecord& record = kept.layers[layer];
        Activations& out = layer + 1 < kLayers ? kept.layers[layer + 1].x : kept.out;
        projection.products.finish();
        float before[kTiles][2];
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          before[tile][0] = state[0], before[tile][1] = state[1];
          PT_UNROLL
          for (int e = 0; e < kOwn; ++e) {
            const bool reset = resets >> (4 * tile + column_slot(e)) & 1;
            x[tile][e] = projection.output(tile, e, x[tile][e], reset, state[row_slot(e)]);
          }
          out.store(warp(), tile, rounded(x[tile]));
          const float* const inverse = projection.inverse_rms[tile];
          if (threadIdx.x < kBundle) {
            record.inverse_rms[tile][lane()] = {inverse[0], inverse[1], inverse[2], inverse[3]};
          }
        }
        if (kMinGru) {
          record.states[threadIdx.x] = {before[0][0], before[0][1], before[1][0], before[1][1]};
        }
      });
}

}  // namespace pt
