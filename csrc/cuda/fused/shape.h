// The policy that a module is specialised to, and where its weights lie.
//   PT_HIDDEN, PT_LAYERS, PT_FEATURES   its sizes
//   PT_MINGRU                           1, or 0 for `cell = mlp`
//   PT_ACTIONS                          the number of continuous values, then each head's size
//   PT_MASKED                           whether actions have masks
//   PT_STREAMED, PT_DELTA               only for streaming_actor.h: its warps, and whether the cell
//                                       is `gated_delta`
#pragma once

#include "action_distribution.h"
#include "cuda/fused/products.h"
#include "schema.h"

#ifndef PT_STREAMED
#define PT_STREAMED 0
#define PT_DELTA 0
#endif

namespace pt {

using Actions = FixedActions<PT_ACTIONS>;

constexpr int kHidden = PT_HIDDEN, kLayers = PT_LAYERS, kFeatures = PT_FEATURES;
constexpr bool kMinGru = PT_MINGRU, kMasked = PT_MASKED;
constexpr int kGates = kMinGru ? 3 : 1, kDeltaHeads = PT_DELTA ? (kHidden + 31) / 32 : 0;
constexpr int kStateSize = kLayers * (kMinGru ? kHidden : kDeltaHeads * 32 * 32);
constexpr int kLogits = Actions::logits, kContinuous = Actions::continuous;
constexpr int kHeadSize = kLogits + kContinuous, kActionSize = Actions::heads + kContinuous;

// Activations are tiles of channels by tokens. Each warp of a team owns 16 of the channels, unless
// the weights are streamed.
constexpr int kWarps = PT_STREAMED ? PT_STREAMED : kHidden / kSide, kTeam = kWarps * kWarp;
constexpr int kInputTiles = tiles_for(kFeatures + 1), kHeadTiles = tiles_for(kHeadSize + 1);

// Of the team, with a row of tiles for each warp in every kHidden rows.
template <int kRows, int kColumns>
using TeamProduct = Product<kRows, kColumns, kWarps>;
PT_INLINE int team_row() { return kWarps <= 4 ? warp() % kWarps : uniform_warp(); }

// A weight matrix. It starts at `offset` in the flat parameters, and at `first_tile` in the packed
// ones, which are bfloat16 tiles, row by row and padded with zeros.
struct Matrix {
  int rows, columns, offset, first_tile;

  PT_INLINE constexpr int row_tiles() const { return tiles_for(rows); }
  PT_INLINE constexpr int column_tiles() const { return tiles_for(columns); }
  PT_INLINE constexpr int tiles() const { return row_tiles() * column_tiles(); }

  PT_INLINE constexpr Matrix followed_by(int next_rows, int count = 1) const {
    return {next_rows, kHidden, offset + count * rows * columns, first_tile + count * tiles()};
  }

  // Of an element of one of its tiles: whether it is no padding, and where it lies in the flat
  // parameters.
  PT_INLINE bool holds(int tile, int element) const {
    return (rows % kSide == 0 || row(tile, element) < rows) &&
           (columns % kSide == 0 || column(tile, element) < columns);
  }
  PT_INLINE int place(int tile, int element) const {
    return offset + row(tile, element) * columns + column(tile, element);
  }

  PT_INLINE int row(int tile, int element) const {
    return tile / column_tiles() * kSide + row_of(element);
  }
  PT_INLINE int column(int tile, int element) const {
    return tile % column_tiles() * kSide + column_of(element);
  }
};

PT_INLINE constexpr Matrix encoder_matrix() { return {kHidden, kFeatures + 1, 0, 0}; }
PT_INLINE constexpr Matrix layer_matrix(int layer) {
  return encoder_matrix().followed_by(kGates * kHidden).followed_by(kGates * kHidden, layer);
}
PT_INLINE constexpr Matrix decoder_matrix() {
  return layer_matrix(0).followed_by(kHeadSize + 1, kLayers);
}

constexpr int kLogStdOffset = decoder_matrix().followed_by(0).offset;
constexpr int kParameters = kLogStdOffset + kContinuous;
constexpr int kWeightTiles = decoder_matrix().followed_by(0).first_tile;

// Packed in puffer_train/engines/fused_rollout.py.
struct PolicyView {
  const StoredTile* weights;  // kWeightTiles
  const float *center, *scale, *limit, *log_std, *parameters;
};

// The mask of one of the rows that begin at `masks`.
PT_INLINE auto legal_actions([[maybe_unused]] const bool* masks, [[maybe_unused]] i64 offset) {
  if constexpr (kMasked) {
    return masks + offset;
  } else {
    return AllLegal{};
  }
}

}  // namespace pt
