// A MinGRU layer on a team's tiles, once its product is known. A tile is 16 channels, and for each
// lane four tokens.
//   PT_WIDTH   its channels
#pragma once

#include "cuda/layered/norm.h"
#include "cuda/layered/team.h"
#include "cuda/layered/tokens.h"
#include "game/contract.h"
#include "mingru.h"

namespace pt {

constexpr int kGates = 3, kLayerWidth = PT_WIDTH, kPanels = (kLayerWidth + kPanel - 1) / kPanel;

// Packed in puffer_train/engines/layered/cells.py. Each gate's weights fill whole panels.
struct MinGruLayer {
  Panels weights, x;
  Panels out;       // backward: the gradient of the product
  Panels gradient;  // of the layer's output
  const float* squares;
  float* sums;  // the squares of `out`; backward: the pulls
  const bool* resets;
  Rows<float> state;   // the layer's part, by agent
  StoredTile* states;  // for each band of `x`: the state before each of its tiles
  StoredTile* kept;    // for each tile of `x`: its `Halves`, unless they are found again
  Tokens tokens;
  i64 columns, advances, backwards;

  PT_INLINE static i64 band(int panel, int column) {
    return (column * kPanels + panel) * kTeamWarps + warp() % kTeamWarps;
  }
};

// Half of each gate's input.
struct Halves {
  Sums of[kGates];

  PT_INLINE static Halves of_rounded(const Tile* tiles) {
    return {{widened(tiles[0]), widened(tiles[1]), widened(tiles[2])}};
  }

  PT_INLINE void round_to(Tile* tiles) const {
    PT_UNROLL
    for (int gate = 0; gate < kGates; ++gate) tiles[gate] = rounded(of[gate]);
  }

  PT_INLINE MinGruGates<float> gates(int e) const {
    return rough_mingru_gates(of[0][e], of[1][e], of[2][e]);
  }
};

// A token's note is half its inverse rms, and negative at a reset.
PT_INLINE bool is_reset(float note) { return note < 0.0f; }

class PendingNote {
 public:
  PT_INLINE PendingNote(const MinGruLayer& layer, u32 token) : reset_(layer.resets[token]) {
    squares_.start(layer.squares, token);
  }

  PT_INLINE float share(const MinGruLayer& layer, const ProductTeam& team) const {
    const float inverse = inverse_rms(squares_.total(), 1.0f / kLayerWidth);
    team.sync();
    team.note(team.thread(), (reset_ ? -0.5f : 0.5f) * inverse);
    team.sync();
    return inverse;
  }

 private:
  PendingSum<kPanels> squares_;
  bool reset_;
};

// Takes one panel of columns backward, from the last tile to the first. The first desk holds the
// gradient of the output, `states` is the band's, and `carry` the gradient of the state.
template <int kCount, class HalvesOf>
PT_INLINE void mingru_band_backward(const MinGruLayer& layer, const ProductTeam& team, int panel,
                                    int column, int own_panel, Tile states, float (&carry)[2],
                                    ColumnAdder<kCount>& adder, const HalvesOf& halves_of) {
  const u32 before[] = {states.x, states.y, states.z, states.w};
  Tile third[kPanelTiles];
  PT_UNROLL
  for (int tile = kPanelTiles - 1; tile >= 0; --tile) {
    const Slots notes = team.notes(own_panel * kPanelTiles + tile);
    const Halves halves = halves_of(tile, notes);
    const Sums out_gradient = widened(team.desk(0).get(tile));
    Sums found[kGates];
    Slots dots{};
    PT_UNROLL
    for (int row = 0; row < 2; ++row) {
      MinGruGates<float> gates[4];
      float previous[4], state = row ? high_bf16(before[tile]) : low_bf16(before[tile]);
      PT_UNROLL
      for (int slot = 0; slot < 4; ++slot) {
        gates[slot] = halves.gates(element_at(row, slot));
        previous[slot] = is_reset(notes[slot]) ? 0.0f : state;
        state = mingru_next_state(gates[slot], previous[slot]);
      }
      PT_UNROLL
      for (int slot = 3; slot >= 0; --slot) {
        const int e = element_at(row, slot);
        const auto d = mingru_backward(gates[slot], previous[slot], out_gradient[e], carry[row]);
        carry[row] = is_reset(notes[slot]) ? 0.0f : carry[row];
        const float parts[] = {d.hidden, d.gate, d.proj};
        PT_UNROLL
        for (int gate = 0; gate < kGates; ++gate) {
          dots.at[slot] += parts[gate] * halves.of[gate][e];
          found[gate][e] = parts[gate] * (2.0f * fabsf(notes[slot]));
        }
      }
    }
    team.desk(0).set(tile, rounded(found[0]));
    team.desk(1).set(tile, rounded(found[1]));
    third[tile] = rounded(found[2]);
    adder.add(own_panel * kPanelTiles + tile, dots, tile % 2 == 0);
  }
  team.desk(0).send(layer.out.panel(panel, column));
  team.desk(1).send(layer.out.panel(kPanels + panel, column));
  PT_UNROLL
  for (int tile = 0; tile < kPanelTiles; ++tile) team.desk(1).set(tile, third[tile]);
  team.desk(1).send(layer.out.panel(2 * kPanels + panel, column));
}

template <int kCount>
PT_INLINE void write_pulls(const MinGruLayer& layer, const ProductTeam& team, int panel, u32 token,
                           float inverse, const ColumnAdder<kCount>& half_dots) {
  team.finish(half_dots, [&](int, float sum) {
    part_of(layer.sums, kPanels, token, panel) = norm_pull(2.0f * sum, inverse, 1.0f / kLayerWidth);
  });
}

}  // namespace pt
