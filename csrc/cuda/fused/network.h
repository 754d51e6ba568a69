// The policy's layers on tiles. Acting and training both go through these functions, so they round
// alike, and a replayed step gets the very log-probability that it was played with.
#pragma once

#include "cuda/fused/shape.h"
#include "mingru.h"
#include "scaling.h"

namespace pt {

constexpr float kNormEps = 1e-5f;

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

  PT_INLINE void prefetch() const {
    for (int i = lane() / 4; i < kRows * kColumns; i += kWarp / 4) {
      prefetch_to_l1(first_[i / kColumns * kRowStep * kColumns + i % kColumns].lanes +
                     lane() % 4 * 8);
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
      if ((share + 1) * kHidden <= kFeatures || index < kFeatures) raw[e] = row(e)[index];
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

template <int kTiles, class Weights>
PT_INLINE void encode(const Weights& weights, const SharedTile (&inputs)[kTiles][kInputTiles],
                      Tile (&x)[kTiles]) {
  Sums sums[kTiles];
  PT_UNROLL
  for (int k = 0; k < kInputTiles; ++k) {
    const Tile weight = weights(0, k);
    PT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      multiply_add(sums[tile], weight, inputs[tile][k].load_transposed());
    }
  }
  PT_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) x[tile] = rounded(sums[tile]);
}

// W rmsnorm(x), as (W x) / rms(x): the warps then need not agree on the norm before they multiply.
struct Projection {
  Sums products[kGates];
  float inverse_rms[4];  // by column slot

  PT_INLINE float at(int gate, int element) const {
    return products[gate][element] * inverse_rms[column_slot(element)];
  }

  PT_INLINE MinGruGates<float> gates(int element) const {
    return mingru_gates<true>(at(0, element), at(1 % kGates, element), at(2 % kGates, element));
  }
};

template <int kTiles, class Weights>
PT_INLINE void project(const Weights& weights, const SharedTile (&x)[kTiles][kWarps],
                       Projection (&out)[kTiles]) {
  Sums squares[kTiles];
  PT_UNROLL
  for (int k = 0; k < kWarps; ++k) {
    Tile tokens[kTiles];
    PT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      tokens[tile] = x[tile][k].load_transposed();
      add_row_sums(squares[tile], squared(tokens[tile]));
    }
    PT_UNROLL
    for (int gate = 0; gate < kGates; ++gate) {
      const Tile weight = weights(gate, k);
      PT_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_add(out[tile].products[gate], weight, tokens[tile]);
      }
    }
  }
  PT_UNROLL
  for (int i = 0; i < 4 * kTiles; ++i) {
    const float total = squares[i / 4][element_at(0, i % 4)];
    out[i / 4].inverse_rms[i % 4] = fast_rsqrt(total * (1.0f / kHidden) + kNormEps);
  }
}

// One element of a layer's output, with the residual. It advances `state`.
PT_INLINE float layer_output(const Projection& projection, int element, float x, bool reset,
                             float& state) {
  if (!kMinGru) return x + maximum(projection.at(0, element), 0.0f);
  state = reset ? 0.0f : state;
  return x + mingru_forward(projection.gates(element), state);
}

// The heads and values of up to 32 tokens, where a thread can take one token's.
struct HeadBoard {
  float rows[kHeadTiles * kSide][kWarp + 8];  // the padding spreads a tile over the banks

  // `tokens(k)` gives the transposed tile of channels k.
  template <class Weights, class Tokens>
  PT_INLINE void decode(const Weights& weights, int tile, const Tokens& tokens) {
    Sums sums[kHeadTiles];
    PT_UNROLL
    for (int k = 0; k < kWarps; ++k) {
      const Tile x = tokens(k);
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
