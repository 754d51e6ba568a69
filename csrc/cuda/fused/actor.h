// A team of warps that takes kTiles x 16 agents through the network, a step at a time. A tile's
// columns are agents, and their hidden state stays in registers.
#pragma once

#include "cuda/fused/network.h"

namespace pt {

template <int kTiles>
struct ActorShared {
  InputMatrix<kTiles> inputs;
  ChannelMatrix<kTiles> x[2];  // layers alternate, which saves a barrier each
};

// kHeld keeps the weights in registers.
template <int kTiles, bool kHeld>
class Actor {
 public:
  using Shared = ActorShared<kTiles>;

  PT_INLINE Actor(const PolicyView& policy, ActorShared<kTiles>& shared)
      : scaling_(policy), shared_(shared) {
    take(policy);
  }

  // Go on with another policy, and the same hidden state.
  PT_INLINE void take(const PolicyView& policy) {
    scaling_ = InputScaling(policy);
    encoder_.load(policy.weights, warp());
    decoder_.load(policy.weights + decoder_matrix().first_tile, 0);
    PT_UNROLL
    for (int layer = 0; layer < kLayers; ++layer) {
      layers_[layer].load(policy.weights + layer_matrix(layer).first_tile, warp());
    }
  }

  // Calls visit(agent, index in the agent's state, the number) for all that the lane holds.
  template <class Visit>
  PT_INLINE void for_each_state(const Visit& visit) {
    PT_UNROLL
    for (int i = 0; i < (kMinGru ? kLayers * kTiles * kOwn : 0); ++i) {
      const int layer = i / kOwn / kTiles, tile = i / kOwn % kTiles, e = i % kOwn;
      visit(tile * kSide + column_of(e), layer * kHidden + warp() * kSide + row_of(e),
            state_[layer][tile][e]);
    }
  }

  // `features(agent)` points to an agent's raw features, and `resets` has a bit for each agent.
  // A warp outside the team synchronises with it before it reads `board`.
  template <class Features, class Who>
  PT_INLINE void forward(const Features& features, u32 resets, Who advance, HeadBoard& board) {
    PT_UNROLL
    for (int i = 0; i < kTiles * kInputShares; ++i) {
      const int tile = i / kInputShares, share = i % kInputShares;
      if (!has_input(share)) continue;
      const auto row = [&](int e) { return features(tile * kSide + column_of(e)); };
      const Tile input = scaling_.scaled(share, InputScaling::read(share, row));
      shared_.inputs.store(input_tile(share), tile, input);
    }
    const auto encoder = encoder_.ahead();
    sync();
    Tile x[kTiles];
    encode(encoder, shared_.inputs, x);
    PT_UNROLL
    for (int layer = 0; layer < kLayers; ++layer) {
      Projection<kTiles> projection;
      const auto weights = layers_[layer].ahead();
      projection.measure(publish(x, layer), [&](int tile, int k, Tile tokens) {
        PT_UNROLL
        for (int gate = 0; gate < kGates; ++gate) {
          multiply_add(projection.products.at[gate][tile], weights(gate, k), tokens);
        }
      });
      PT_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        Sums sums = widened(x[tile]);
        PT_UNROLL
        for (int e = 0; e < kOwn; ++e) {
          float state = state_[layer][tile][e];
          const int agent = tile * kSide + column_of(e);
          sums[e] = projection.output(tile, e, sums[e], resets >> agent & 1, state);
          if (advances(advance, agent)) state_[layer][tile][e] = state;
        }
        x[tile] = rounded(sums);
      }
    }
    const auto decoder = decoder_.ahead();
    const auto& last = publish(x, kLayers);
    if (warp() < kTiles) {
      board.decode(decoder, warp(), last);
    }
    sync();  // without it, racecheck reports a hazard on `board` despite the caller's barrier
  }

 private:
  PT_INLINE static void sync() { sync_some(1, kTeam); }

  PT_INLINE const auto& publish(const Tile (&x)[kTiles], int layer) {
    PT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) shared_.x[layer % 2].store(warp(), tile, x[tile]);
    sync();
    return shared_.x[layer % 2];
  }

  InputScaling scaling_;
  ActorShared<kTiles>& shared_;
  EncoderStrip<kHeld> encoder_;
  LayerStrip<kHeld> layers_[kLayers];
  DecoderStrip<false> decoder_;
  Sums state_[kLayers][kTiles];
};

}  // namespace pt
