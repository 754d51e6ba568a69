// The policy's layers on tiles. Acting and training add the same products in the same order and go
// through these functions, so they round alike, and a replayed step gets the very log-probability
// that it was played with.
#pragma once

#include "cuda/fused/shape.h"
#include "cuda/layered/norm.h"
#include "mingru.h"
#include "scaling.h"

namespace pt {

// The kRows by kColumns tiles of a matrix that one warp multiplies by: every kRowStep'th row of
// tiles from `first_row`. They are held in registers, or else read each time.
template <int kRows, int kColumns, bool kHeld, int kRowStep = kWarps>
class Strip {
 public:
  PT_INLINE void load(const StoredTile* matrix, int first_row) {
    first_ = matrix + first_row * kColumns;
    if constexpr (kHeld) {
      PT_UNROLL
      for (int i = 0; i < kRows * kColumns; ++i) held_[i] = read(i / kColumns, i % kColumns);
    }
  }

  // The same tiles. If they are few, they are read now, so that a barrier hides the wait.
  PT_INLINE auto ahead() const {
    if constexpr (kHeld || kRows * kColumns > 12) {
      return *this;
    } else {
      Strip<kRows, kColumns, true, kRowStep> held;
      held.load(first_, 0);
      return held;
    }
  }

  PT_INLINE Tile operator()(int row, int column) const {
    return kHeld ? held_[kHeld ? row * kColumns + column : 0] : read(row, column);
  }

 private:
  PT_INLINE Tile read(int row, int column) const {
    return first_[row * kRowStep * kColumns + column].load_often();
  }

  const StoredTile* first_;
  Tile held_[kHeld ? kRows * kColumns : 1];
};

template <bool kHeld>
using EncoderStrip = Strip<1, kInputTiles, kHeld>;
template <bool kHeld>
using LayerStrip = Strip<kGates, kWarps, kHeld>;
template <bool kHeld>
using DecoderStrip = Strip<kHeadTiles, kWarps, kHeld, 1>;

// The input tiles are dealt out to the warps.
constexpr int kInputShares = (kInputTiles + kWarps - 1) / kWarps;

PT_INLINE int input_tile(int share) { return share * kWarps + warp(); }
PT_INLINE bool has_input(int share) {
  return (share + 1) * kWarps <= kInputTiles || input_tile(share) < kInputTiles;
}

// Turns raw features into the lane's elements of the input tiles.
class InputScaling {
 public:
  PT_INLINE explicit InputScaling(const PolicyView& policy) {
    PT_UNROLL
    for (int i = 0; i < 2 * kInputShares; ++i) {
      const int index = feature(i / 2, element_at(i % 2, 0));
      const bool real = index < kFeatures;
      // Past the features a raw 0 is given, which these turn into the bias's 1 and then zeros.
      center_[i] = real ? policy.center[index] : index == kFeatures ? -1.0f : 0.0f;
      scale_[i] = real ? policy.scale[index] : 1.0f;
      limit_[i] = real ? policy.limit[index] : 1.0f;
    }
  }

  // `row(element)` points to the features of that element's token.
  template <class Row>
  PT_INLINE static Sums read(int share, const Row& row) {
    Sums raw;
    PT_UNROLL
    for (int e = 0; e < kOwn; ++e) {
      const int index = feature(share, e);
      if ((share + 1) * kWarps * kSide <= kFeatures || index < kFeatures) raw[e] = row(e)[index];
    }
    return raw;
  }

  PT_INLINE Tile scaled(int share, Sums raw) const {
    PT_UNROLL
    for (int e = 0; e < kOwn; ++e) {
      const int i = 2 * share + row_slot(e);
      raw[e] = scaled_feature(raw[e], center_[i], scale_[i], limit_[i]);
    }
    return rounded(raw);
  }

 private:
  PT_INLINE static int feature(int share, int element) {
    return input_tile(share) * kSide + row_of(element);
  }

  float center_[2 * kInputShares], scale_[2 * kInputShares], limit_[2 * kInputShares];
};

template <int kTiles>
using InputMatrix = SharedMatrix<kInputTiles, kTiles>;
template <int kTiles>
using ChannelMatrix = SharedMatrix<kWarps, kTiles>;

template <int kTiles, class Weights>
PT_INLINE void encode(const Weights& weights, const InputMatrix<kTiles>& inputs,
                      Tile (&x)[kTiles]) {
  Sums sums[kTiles];
  PT_UNROLL
  for (int k = 0; k < kInputTiles; ++k) {
    const Tile weight = weights(0, k);
    PT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      multiply_add(sums[tile], weight, inputs.columns().right(tile, k));
    }
  }
  PT_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) x[tile] = rounded(sums[tile]);
}

// W rmsnorm(x), as (W x) / rms(x): the warps then need not agree on the norm before they multiply.
template <int kTiles>
struct Projection {
  TeamProduct<kGates, kTiles> products;
  float inverse_rms[kTiles][4];  // by column slot

  // Finds `inverse_rms`, and lends each tile of tokens to visit(tile, k, the tile).
  template <class Visit>
  PT_INLINE void measure(const ChannelMatrix<kTiles>& x, const Visit& visit) {
    Sums squares[kTiles];
    PT_UNROLL
    for (int i = 0; i < kWarps * kTiles; ++i) {
      const Tile tokens = x.columns().right(i % kTiles, i / kTiles);
      add_row_sums(squares[i % kTiles], squared(tokens));
      visit(i % kTiles, i / kTiles, tokens);
    }
    PT_UNROLL
    for (int i = 0; i < 4 * kTiles; ++i) {
      const float total = squares[i / 4][element_at(0, i % 4)];
      inverse_rms[i / 4][i % 4] = pt::inverse_rms(total, 1.0f / kHidden);
    }
  }

  PT_INLINE float at(int gate, int tile, int element, float times = 1.0f) const {
    return products.at[gate][tile][element] * (times * inverse_rms[tile][column_slot(element)]);
  }

  PT_INLINE MinGruGates<float> gates(int tile, int element) const {
    const auto half = [&](int gate) { return at(gate % kGates, tile, element, 0.5f); };
    return rough_mingru_gates(half(0), half(1), half(2));
  }

  // One element of the layer's output, with the residual. It advances `state`.
  PT_INLINE float output(int tile, int element, float x, bool reset, float& state) const {
    if (!kMinGru) return x + maximum(at(0, tile, element), 0.0f);
    state = reset ? 0.0f : state;
    return x + mingru_forward(gates(tile, element), state);
  }
};

// Whose hidden state moves on at a step: everybody's or nobody's, or by a bit for each agent.
PT_INLINE bool advances(bool all, int) { return all; }
PT_INLINE bool advances(u32 bits, int agent) { return bits >> agent & 1; }

// The heads and values of up to 32 tokens, where a thread can take one token's.
struct HeadBoard {
  float rows[kHeadTiles * kSide][kWarp + 8];  // the padding spreads a tile over the banks

  template <class Weights, int kTiles>
  PT_INLINE void decode(const Weights& weights, int tile, const ChannelMatrix<kTiles>& tokens) {
    Sums sums[kHeadTiles];
    PT_UNROLL
    for (int k = 0; k < kWarps; ++k) {
      const Tile x = tokens.columns().right(tile, k);
      PT_UNROLL
      for (int part = 0; part < kHeadTiles; ++part) multiply_add(sums[part], weights(part, k), x);
    }
    PT_UNROLL
    for (int i = 0; i < kHeadTiles * kOwn; ++i)
      at(i / kOwn, tile, i % kOwn) = sums[i / kOwn][i % kOwn];
  }

  PT_INLINE float& at(int part, int tile, int element) {
    return rows[part * kSide + row_of(element)][tile * kSide + column_of(element)];
  }

  PT_INLINE float value(int token) const { return rows[kHeadSize][token]; }

  PT_INLINE void read(int token, float (&head)[kHeadSize]) const {
    PT_UNROLL
    for (int i = 0; i < kHeadSize; ++i) head[i] = rows[i][token];
  }
};

}  // namespace pt
