// The `Actor` of a policy that the layered kernels train, with their sums in their order. Its
// weights stream from the L2 cache at every step, the team's warps take their rows of tiles in
// turn, and the hidden state stays in shared memory.
#pragma once

#include "cuda/delta_head.h"
#include "cuda/fused/network.h"

namespace pt {

constexpr int kChannelTiles = kHidden / kSide;
constexpr int kInnerTiles = kDeltaHeads * kHeadWidth / kSide;
constexpr int kProjected = kDeltaHeads * (3 * kHeadWidth + 2),
              kProjectedTiles = tiles_for(kProjected);
// Of each gate of a layer's first matrix, and all the tiles of a layer.
constexpr int kLayerRows = PT_DELTA ? kProjectedTiles : kChannelTiles;
constexpr int kLayerTiles = (kGates * kLayerRows + kInnerTiles) * kChannelTiles;

// kRows rows of tiles, kRowStep apart, of which the next few columns are always on their way.
template <int kRows, int kDepth, int kRowStep = 0>
class StreamedStrip {
 public:
  PT_INLINE void start(const StoredTile* matrix, int row) {
    first_ = matrix + row * kDepth;
    PT_UNROLL
    for (int k = 0; k < kAhead; ++k) fetch(k);
  }

  template <int kTiles>
  PT_INLINE void multiply(const SharedMatrix<kDepth, kTiles>& x, Sums (&sums)[kRows][kTiles]) {
    PT_UNROLL
    for (int k = 0; k < kDepth; ++k) {
      PT_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const Tile tokens = x.columns().right(tile, k);
        PT_UNROLL
        for (int i = 0; i < kRows; ++i) multiply_add(sums[i][tile], ahead_[k % kAhead][i], tokens);
      }
      if (k + kAhead < kDepth) fetch(k + kAhead);
    }
  }

 private:
  static constexpr int kMost = kRows > 1 ? 5 : 8, kAhead = kDepth < kMost ? kDepth : kMost;

  PT_INLINE void fetch(int k) {
    PT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      ahead_[k % kAhead][i] = load_past_l1(first_[i * kRowStep * kDepth + k].lanes + lane());
    }
  }

  const StoredTile* first_;
  Tile ahead_[kAhead][kRows];
};

// Each cell's own part of the shared memory.
template <int kTiles, int kAgents>
struct CellShared {
#if PT_DELTA
  DeltaState::Held states[kLayers][kAgents][kDeltaHeads];
  alignas(16) bf16 projected[kTiles * kSide][kProjectedTiles * kSide + 8];
  SharedMatrix<kInnerTiles, kTiles> outs;
#elif PT_MINGRU
  float states[kLayers][kChannelTiles][kTiles][kOwn][kWarp];
#endif
};

template <int kTiles, int kAgents>
class StreamingActor {
 public:
  using Channels = SharedMatrix<kChannelTiles, kTiles>;

  struct Shared {
    InputMatrix<kTiles> inputs;
    Channels x[2];  // layers alternate
    float squares[2][kChannelTiles][kWarp];
    CellShared<kTiles, kAgents> cell;
  };

  PT_INLINE StreamingActor(const PolicyView& policy, Shared& shared)
      : policy_(&policy), scaling_(policy), shared_(shared) {}

  PT_INLINE void take(const PolicyView& policy) {
    policy_ = &policy, scaling_ = InputScaling(policy);
  }

  template <class Visit>
  PT_INLINE void for_each_state([[maybe_unused]] const Visit& visit) {
#if PT_DELTA
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int pair = warp(); pair < kAgents * kDeltaHeads; pair += kWarps) {
        const int agent = pair / kDeltaHeads, head = pair % kDeltaHeads;
        auto& rows = shared_.cell.states[layer][agent][head].rows;
        const int first = (layer * kDeltaHeads + head) * kHeadState;
        PT_UNROLL
        for (int i = 0; i < 32; ++i) {
          visit(agent, first + DeltaState::own_offset(i / 4) + i % 4, rows[i / 4][lane()][i % 4]);
        }
      }
    }
#elif PT_MINGRU
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int row = warp(); row < kChannelTiles; row += kWarps) {
        PT_UNROLL
        for (int i = 0; i < kTiles * kOwn; ++i) {
          const int tile = i / kOwn, e = i % kOwn;
          visit(tile * kSide + column_of(e), layer * kHidden + row * kSide + row_of(e),
                shared_.cell.states[layer][row][tile][e][lane()]);
        }
      }
    }
#endif
  }

  // As `Actor::forward`.
  template <class Features, class Who>
  PT_INLINE void forward(const Features& features, u32 resets, Who advance, HeadBoard& board) {
    StreamedStrip<1, kInputTiles> encoder;
    encoder.start(policy_->weights, warp() % kChannelTiles);
    PT_UNROLL
    for (int i = 0; i < kTiles * kInputShares; ++i) {
      const int tile = i / kInputShares, share = i % kInputShares;
      if (!has_input(share)) continue;
      const auto row = [&](int e) { return features(tile * kSide + column_of(e)); };
      const Tile input = scaling_.scaled(share, InputScaling::read(share, row));
      shared_.inputs.store(input_tile(share), tile, input);
    }
    sync();
#pragma unroll 1
    for (int row = warp(); row < kChannelTiles; row += kWarps) {
      Sums x[1][kTiles];
      encoder.multiply(shared_.inputs, x);
      if (row + kWarps < kChannelTiles) encoder.start(policy_->weights, row + kWarps);
      publish(0, row, x[0]);
    }

    StreamedStrip<kGates, kChannelTiles, kLayerRows> strip;
    strip.start(layer_weights(0), warp() % kLayerRows);
#pragma unroll 1
    for (int layer = 0; layer < kLayers; ++layer) {
      sync();
      const float inverse = own_inverse_rms(layer);
#pragma unroll 1
      for (int row = warp(); row < kLayerRows; row += kWarps) {
        Sums products[kGates][kTiles];
        strip.multiply(shared_.x[layer % 2], products);
        const bool last = row + kWarps >= kLayerRows;
        if (layer + last < kLayers)
          strip.start(layer_weights(layer + last), last ? warp() : row + kWarps);
        finish_row(layer, row, products, inverse, resets, advance);
      }
#if PT_DELTA
      finish_delta_layer(layer, inverse, resets, advance);
#endif
    }

    if (warp() >= kHeadTiles) {
      sync();
    } else {
      StreamedStrip<1, kChannelTiles> decoder;
      decoder.start(layer_weights(kLayers), warp());
      sync();
      Sums heads[1][kTiles];
      decoder.multiply(shared_.x[kLayers % 2], heads);
      PT_UNROLL
      for (int i = 0; i < kTiles * kOwn; ++i) {
        board.at(warp(), i / kOwn, i % kOwn) = heads[0][i / kOwn][i % kOwn];
      }
    }
    sync();
  }

 private:
  PT_INLINE static void sync() { sync_some(1, kTeam); }

  PT_INLINE const StoredTile* layer_weights(int layer) const {
    return policy_->weights + kChannelTiles * kInputTiles + layer * kLayerTiles;
  }

  // A row of tiles of a layer's input.
  PT_INLINE void publish(int layer, int row, const Sums (&x)[kTiles]) {
    float squares[8] = {};
    PT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const Tile stored = rounded(x[tile]);
      shared_.x[layer % 2].store(row, tile, stored);
      PT_UNROLL
      for (int slot = 0; slot < 4; ++slot) squares[4 * tile + slot] = column_squares(stored)[slot];
    }
    shared_.squares[layer % 2][row][token_of_quad_sum()] = sum_over_quads(squares);
  }

  // Of the token that has the lane's number.
  PT_INLINE float own_inverse_rms(int layer) const {
    const auto row = [&](int i) {
      return i < kChannelTiles ? shared_.squares[layer % 2][i][lane()] : 0.0f;
    };
    PendingSum<(kChannelTiles + 3) / 4> squares;
    squares.start(
        [&](int i) { return (row(4 * i) + row(4 * i + 1)) + (row(4 * i + 2) + row(4 * i + 3)); });
    return inverse_rms(squares.total(), 1.0f / kHidden);
  }

#if PT_DELTA
  template <class Who>
  PT_INLINE void finish_row(int, int row, const Sums (&products)[1][kTiles], float, u32, Who) {
    PT_UNROLL
    for (int i = 0; i < kTiles * kOwn; ++i) {
      const int tile = i / kOwn, e = i % kOwn;
      bf16* const own = shared_.cell.projected[tile * kSide + column_of(e)];
      store_one(own + row * kSide + row_of(e), products[0][tile][e]);
    }
  }

  template <class Who>
  PT_INLINE void finish_delta_layer(int layer, float inverse, u32 resets, Who advance) {
    constexpr int kMatrices = (kProjected + kInnerTiles * kSide) * kHidden;
    const float* const a_log = policy_->parameters + kHidden * (kFeatures + 1) + kMatrices +
                               layer * (kMatrices + 2 * kDeltaHeads);
    const StoredTile* const weights = layer_weights(layer) + kLayerRows * kChannelTiles;
    StreamedStrip<1, kInnerTiles> strip;
    strip.start(weights, warp() % kChannelTiles);
    sync();
#pragma unroll 2
    for (int pair = warp(); pair < kAgents * kDeltaHeads; pair += kWarps) {
      const int agent = pair / kDeltaHeads, head = pair % kDeltaHeads;
      const DeltaProjection projection(
          kDeltaHeads, head, [&](int column) { return shared_.cell.projected[agent] + column; });
      DeltaState state;
      state.load(shared_.cell.states[layer][agent][head]);
      const Values out =
          state.step({projection, __shfl_sync(kWholeWarp, inverse, agent), a_log[head],
                      a_log[kDeltaHeads + head], bool(resets >> agent & 1)});
      if (advances(advance, agent)) state.store(shared_.cell.states[layer][agent][head]);
      const int own = lane() % 4;
      const float value = own == 0 ? out[0] : own == 1 ? out[1] : own == 2 ? out[2] : out[3];
      store_one(shared_.cell.outs.element(head * kHeadWidth + lane(), agent), value);
    }
    sync();
#pragma unroll 1
    for (int row = warp(); row < kChannelTiles; row += kWarps) {
      Sums y[1][kTiles];
      strip.multiply(shared_.cell.outs, y);
      if (row + kWarps < kChannelTiles) strip.start(weights, row + kWarps);
      PT_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const Sums x = widened(shared_.x[layer % 2].load(row, tile));
        PT_UNROLL
        for (int e = 0; e < kOwn; ++e) y[0][tile][e] += x[e];
      }
      publish(layer + 1, row, y[0]);
    }
  }
#else
  template <class Who>
  PT_INLINE void finish_row(int layer, int row, const Sums (&products)[kGates][kTiles],
                            float inverse, [[maybe_unused]] u32 resets,
                            [[maybe_unused]] Who advance) {
    Sums y[kTiles];
    PT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      y[tile] = widened(shared_.x[layer % 2].load(row, tile));
      PT_UNROLL
      for (int slot = 0; slot < 4; ++slot) {
        const int token = tile * kSide + column_of(element_at(0, slot));
        const float own = __shfl_sync(kWholeWarp, inverse, token);
        PT_UNROLL
        for (int upper = 0; upper < 2; ++upper) {
          const int e = element_at(upper, slot);
#if PT_MINGRU
          const auto half = [&](int gate) { return products[gate][tile][e] * (0.5f * own); };
          float& held = shared_.cell.states[layer][row][tile][e][lane()];
          float state = resets >> token & 1 ? 0.0f : held;
          y[tile][e] += mingru_forward(rough_mingru_gates(half(0), half(1), half(2)), state);
          if (advances(advance, token)) held = state;
#else
          y[tile][e] += maximum(products[0][tile][e] * own, 0.0f);
#endif
        }
      }
    }
    publish(layer + 1, row, y);
  }
#endif

  const PolicyView* policy_;
  InputScaling scaling_;
  Shared& shared_;
};

}  // namespace pt
