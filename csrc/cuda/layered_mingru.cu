// A MinGRU layer: the norm, the product, the gates, the scan and the residual. A team takes 64
// channels of all three gates, for a bundle's steps in order or, in acting, for as many agents.
//   PT_PASS    kAct, kForward, or kBackward, which multiplies again instead of reading the gates
//   PT_KEEPS   whether kForward keeps the gates for layered_mingru_kept.cu
// Example constants: PT_PASS=kAct PT_KEEPS=0 PT_WIDTH=96 PT_HOPPER=0 PT_ROWS=3 PT_COLUMNS=1
//   PT_TURNS=1 PT_PAIRED=0 PT_STAGES=2 PT_SHARED_BYTES=101376
// Example constants: PT_PASS=kBackward PT_KEEPS=0 PT_WIDTH=96 PT_HOPPER=0 PT_ROWS=3 PT_COLUMNS=1
//   PT_TURNS=1 PT_PAIRED=0 PT_STAGES=2 PT_SHARED_BYTES=101376
#include "cuda/layered/mingru_layer.h"
#include "cuda/layered/pipeline.h"

namespace pt {

enum Pass { kAct, kForward, kBackward };
constexpr Pass kPass = PT_PASS;
static_assert(kRows == kGates && kTurns && kColumns <= 2);

PT_INLINE Halves halves_of(const Accumulators& sums, int tile, const Slots& notes) {
  Halves halves;
  PT_UNROLL
  for (int i = 0; i < kGates * kOwn; ++i) {
    const int gate = i / kOwn, e = i % kOwn;
    halves.of[gate][e] = sums.at[gate][tile][e] * fabsf(notes[column_slot(e)]);
  }
  return halves;
}

// In acting, where each token has a state of its own. It is read a few tiles ahead.
class AgentStates {
 public:
  PT_INLINE AgentStates(const MinGruLayer& layer, const ProductTeam& team, int channel)
      : layer_(layer), team_(team), first_(layer.state.data + channel) {}

  // Beside the tokens' notes, before those are shared. The complement marks padding.
  PT_INLINE static int agent_note(const Tokens& tokens, int token) {
    const int agent = int(tokens.agent_of(token));
    return token < tokens.count() ? agent : ~agent;
  }

  PT_INLINE void fetch(int tile) {
    const Slots agents = team_.notes(kNoteTiles + tile);
    PT_UNROLL
    for (int e = 0; e < kOwn; ++e) {
      const int agent = float_bits(agents[column_slot(e)]);
      ahead_[tile % kAhead][e] = __ldcg(at(agent < 0 ? ~agent : agent, e));
    }
  }

  PT_INLINE Sums take(int tile) const { return ahead_[tile % kAhead]; }

  PT_INLINE void store(int tile, const Sums& states) const {
    const Slots agents = team_.notes(kNoteTiles + tile);
    PT_UNROLL
    for (int e = 0; e < kOwn; ++e) {
      const int agent = float_bits(agents[column_slot(e)]);
      if (agent >= 0 && layer_.advances) *at(agent, e) = states[e];
    }
  }

  static constexpr int kAhead = 4, kNoteTiles = kTeamThreads / kSide;

 private:
  PT_INLINE float* at(int agent, int e) const {
    return first_ + i64(agent) * int(layer_.state.stride) + 8 * row_slot(e);
  }

  const MinGruLayer& layer_;
  const ProductTeam& team_;
  float* first_;
  Sums ahead_[kAhead];
};

struct Job {
  static constexpr int kLoaderRegisters = 24;
  const MinGruLayer& layer;

  PT_INLINE static bool is_beside_last() { return false; }

  PT_INLINE int parts() const {
    return kPass == kAct ? 1 : int(layer.tokens.steps) / (kColumns * kPanelSteps);
  }

  PT_INLINE int items() const {
    const int columns =
        layer.tokens.needed ? (layer.tokens.count() + kPanel - 1) / kPanel : int(layer.columns);
    return (columns + kColumns - 1) / kColumns / parts() * kPanels;
  }

  PT_INLINE Place place_of(int item) const {
    return {u32(layer.backwards ? items() - 1 - item : item), kPanels};
  }

  PT_INLINE int column_at(const Place& place, int part) const {
    return (place.column * parts() + (kPass == kBackward ? parts() - 1 - part : part)) * kColumns;
  }

  PT_INLINE Factors factors(int item, int part) const {
    const Place place = place_of(item);
    Lines gates = Lines::of<false>(layer.weights, place.row, kGates);
    gates.line_step *= kPanels;
    return {gates, Lines::of<true>(layer.x, column_at(place, part), kColumns), kPanels};
  }

  PT_INLINE void work(int item, Multiplier& team) const {
    const Place place = place_of(item);
    const int channel = place.row * kPanel + team.first_row() + lane() / 4;
    const bool real =
        kLayerWidth % kPanel == 0 || channel < kLayerWidth;  // the same throughout a warp
    float carry[2] = {};
    if (kPass == kForward && real) {
      const float* own = layer.state[layer.tokens.agent_of(place.column * kBundle + lane() % 4)];
      carry[0] = own[channel], carry[1] = own[channel + 8];
    }
#pragma unroll 1
    for (int part = 0; part < parts(); ++part) {
      const int column = column_at(place, part);
      if constexpr (kPass == kBackward) {
        backward(team, place.row, column, real, carry);
      } else {
        forward(team, place.row, column, channel, real, carry);
      }
    }
  }

  PT_INLINE static int token_of(int column) {
    return column * kPanel + ProductTeam::thread() % (kColumns * kPanel);
  }

  PT_INLINE void forward(Multiplier& team, int panel, int column, int channel, bool real,
                         float (&carry)[2]) const {
    const PendingNote note(layer, token_of(column));
    const int agent = kPass == kAct ? AgentStates::agent_note(layer.tokens, token_of(column)) : 0;
    Band x = Band::load(layer.x.panel(panel, column));
    PT_UNROLL
    for (int i = 0; kPass == kAct && i < kPanel; i += 32) {
      const int own = panel * kPanel + i;
      if (agent >= 0 && own < kLayerWidth) prefetch_to_l2(layer.state[agent] + own);
    }
    Accumulators sums;
    team.multiply<false, true>(sums, kPanels);
    if (kPass == kAct) team.note(kTeamThreads + team.thread(), bits_float(agent));
    note.share(layer, team);

    ColumnAdder<kColumns> adder;
    AgentStates states(layer, team, channel);
    PT_UNROLL
    for (int own = 0; real && own < kColumns; ++own) {
      team.desk().put(x);
      u32 before[kPanelTiles];
      // No load from the desk may pass a store to it, so the stores come last.
      Tile tiles[kPanelTiles];
      PT_UNROLL
      for (int i = 0; i < kPanelTiles; ++i) tiles[i] = team.desk().get(i);
      PT_UNROLL
      for (int i = 0; i < kPanelTiles; ++i) {
        const int tile = own * kPanelTiles + i;
        // Each tile that is done frees registers, for what later ones need.
        PT_UNROLL
        for (int next = 0; kPass == kAct && next < kColumnTiles; ++next) {
          if (tile == (next < 2 ? 0 : next < AgentStates::kAhead ? 1 : next - 3))
            states.fetch(next);
        }
        if (own + 1 < kColumns && i == 1) x = Band::load(layer.x.panel(panel, column + own + 1));
        const Slots notes = team.notes(tile);
        const Halves halves = halves_of(sums, tile, notes);
        Sums y = widened(tiles[i]), own_states = states.take(tile);
        before[i] = pack_bf16(carry[0], carry[1]);
        PT_UNROLL
        for (int n = 0; n < kOwn; ++n) {
          const int slot = n / 2, e = element_at(n % 2, slot);
          float& state = kPass == kAct ? own_states[e] : carry[n % 2];
          state = is_reset(notes[slot]) ? 0.0f : state;
          y[e] += mingru_forward(halves.gates(e), state);
        }
        if (kPass == kAct) states.store(tile, own_states);
        PT_UNROLL
        for (int gate = 0; PT_KEEPS && gate < kGates; ++gate) {
          const i64 first = layer.band(panel, column + own) * kPanelTiles * kGates;
          layer.kept[first + i * kGates + gate].store(rounded(halves.of[gate]));
        }
        tiles[i] = rounded(y);
      }
      PT_UNROLL
      for (int i = 0; i < kPanelTiles; ++i) {
        team.desk().set(i, tiles[i]);
        adder.add(own * kPanelTiles + i, column_squares(tiles[i]), i % 2);
      }
      team.desk().send(layer.out.panel(panel, column + own));
      if (kPass == kForward) {
        layer.states[layer.band(panel, column + own)].store(
            {before[0], before[1], before[2], before[3]});
      }
    }
    team.finish(adder, [&](int, float sum) {
      part_of(layer.sums, kPanels, token_of(column), panel) = sum;
    });
  }

  PT_INLINE void backward(Multiplier& team, int panel, int column, bool real,
                          float (&carry)[2]) const {
    const PendingNote note(layer, token_of(column));
    const auto gradient_of = [&](int own) {
      return Band::load(layer.gradient.panel(panel, column + own));
    };
    const auto states_of = [&](int own) {
      return layer.states[layer.band(panel, column + own)].load();
    };
    Band gradient = gradient_of(kColumns - 1);
    Tile next_states = states_of(kColumns - 1);
    Accumulators sums;
    team.multiply<false, true>(sums, kPanels);
    const float inverse = note.share(layer, team);

    // The tiles that come last wait in bfloat16, or the first would have no registers to work in.
    constexpr int kParked = kColumns > 1 ? 4 : 0;
    Tile parked[kParked + 1][kGates];
    team.desk().put(gradient);
    PT_UNROLL
    for (int tile = 0; tile < kParked; ++tile) {
      halves_of(sums, tile, team.notes(tile)).round_to(parked[tile]);
      PT_UNROLL
      for (Tile& x : parked[tile]) pin_registers(x);
    }

    ColumnAdder<kColumns> adder;
    PT_UNROLL
    for (int own = kColumns - 1; real && own >= 0; --own) {
      if (own < kColumns - 1) team.desk().put(gradient);
      const auto halves = [&](int tile, const Slots& notes) {
        if (own > 0 && tile == 1) gradient = gradient_of(own - 1), next_states = states_of(own - 1);
        const int number = own * kPanelTiles + tile;
        return number < kParked ? Halves::of_rounded(parked[number])
                                : halves_of(sums, number, notes);
      };
      mingru_band_backward(layer, team, panel, column + own, own, next_states, carry, adder,
                           halves);
    }
    write_pulls(layer, team, panel, token_of(column), inverse, adder);
  }
};

}  // namespace pt

PT_PIPELINE_KERNEL(layered_mingru, pt::MinGruLayer layer) { pt::run_pipeline(pt::Job{layer}); }
