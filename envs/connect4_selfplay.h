// Connect Four for two agents, who move in turn.
//
// It has the spaces of connect4.h, so an agent that is trained here can be scored there. A win pays
// 1 and a loss -1. A full column is masked, and loses the game if it is played anyway.
#include "game/contract.h"

struct Game {
  static constexpr int version = 2, max_agents = 2;
  static constexpr int kColumns = 7, kRows = 6;
  using u64 = puffer::u64;

  struct Parameters {
    PUFFER_PARAMETER(int, opening_moves, 6, 0, 6, "a game begins with up to so many random moves");
  };

  u64 discs[2];  // a cell is bit 7 * column + row, from the bottom
  int mover, winner = -1, moves;

  // The agent's own discs, column by column from the bottom; then the other's.
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 2 * kColumns * kRows;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(kColumns);
    spec.add_team(1);
    spec.add_team(1);
    spec.turns = true;
    spec.steps_per_second = 2;
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    for (int left = random.below(p.opening_moves + 1); left; --left) {
      discs[mover] |= u64(1) << random.one_of(playable());
      mover ^= 1;
    }
  }

  void step(const Parameters&, puffer::Step& step) {
    const u64 move = playable() & column_cells(step.choice());
    discs[mover] |= move;
    ++moves;
    if (!move || has_four(discs[mover])) {
      winner = move ? mover : 1 - mover;
      step.reward_team(1, winner);
      step.reward_team(-1, 1 - winner);
    }
    if (winner >= 0 || !playable()) step.end();
    mover ^= 1;
  }

  void observe(const Parameters&, int agent, float* out) const {
    const u64 mine = discs[agent], theirs = discs[1 - agent];
    PUFFER_UNROLL
    for (int cell = 0; cell < kColumns * kRows; ++cell) {
      const u64 bit = u64(1) << (cell + cell / kRows);
      out[cell] = mine & bit ? 1.f : 0.f;
      out[kColumns * kRows + cell] = theirs & bit ? 1.f : 0.f;
    }
  }

  void mask(const Parameters&, int, bool* legal) const {
    for (int column = 0; column < kColumns; ++column)
      legal[column] = playable() & column_cells(column);
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("moves", float(moves));
    report.add("drawn", winner < 0);
  }

  void draw(const Parameters&, puffer::Canvas& canvas) const {
    canvas.background(352, 304, 0x1c3f6e);
    for (int cell = 0; cell < 7 * kColumns; ++cell) {
      const puffer::u32 color = discs[0] >> cell & 1   ? 0xffca45
                                : discs[1] >> cell & 1 ? 0xef5350
                                                       : 0x101820;
      if (cell % 7 < kRows)
        canvas.circle(float(32 + 48 * (cell / 7)), float(272 - 48 * (cell % 7)), 20, color);
    }
  }

 private:
  static constexpr u64 kBottom = 0x40810204081ull;

  static u64 column_cells(int column) { return u64(63) << 7 * column; }
  u64 playable() const { return ((discs[0] | discs[1]) + kBottom) & kBottom * 63; }

  static bool has_four(u64 own) {
    const auto along = [&](int way) { return own & own >> way & own >> 2 * way & own >> 3 * way; };
    return along(1) | along(6) | along(7) | along(8);
  }
};
