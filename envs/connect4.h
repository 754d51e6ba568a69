// Connect Four against an opponent that searches, from a random opening.
//
// A win pays 1 and a loss -1. A full column is masked, and loses the game if it is played anyway.
// The opponent knows only wins and losses: it takes the soonest win and the latest loss within its
// depth, and picks at random among moves that are as good.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int kColumns = 7, kRows = 6, kMaxDepth = 6;
  using u64 = puffer::u64;

  struct Parameters {
    PUFFER_PARAMETER(int, depth, 2, 0, kMaxDepth, "moves that the opponent looks ahead, by either");
    PUFFER_PARAMETER(int, opening_moves, 4, 0, 5,
                     "random moves, and one more in the half of games that the opponent starts");
  };

  // A cell is bit 7 * column + row, from the bottom. The spare bit keeps the columns apart.
  u64 mine, theirs;
  puffer::i64 outcome;  // 1 won, -1 lost

  // The player's discs, column by column from the bottom; then the opponent's.
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 2 * kColumns * kRows;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(kColumns);
    spec.steps_per_second = 2;
    return spec;
  }

  // At most six moves, so that nobody has won yet. The last is the opponent's.
  void reset(const Parameters& p, puffer::Random& random) {
    for (int left = p.opening_moves + random.below(2); left; --left) {
      const u64 disc = u64(1) << random.one_of(playable(mine | theirs));
      mine |= left % 2 ? 0 : disc;
      theirs |= left % 2 ? disc : 0;
    }
  }

  void step(const Parameters& p, puffer::Step& step) {
    const u64 move = playable(mine | theirs) & column_cells(step.choice());
    if (!move) return finish(step, -1);
    const bool wins = move & completing(mine);
    mine |= move;
    if (wins || full()) return finish(step, wins);

    const u64 reply = u64(1) << step.random.one_of(best_replies(p.depth));
    const bool loses = reply & completing(theirs);
    theirs |= reply;
    if (loses || full()) finish(step, -loses);
  }

  void observe(const Parameters&, int, float* out) const {
    PUFFER_UNROLL
    for (int cell = 0; cell < kColumns * kRows; ++cell) {
      const u64 bit = u64(1) << (cell + cell / kRows);
      out[cell] = mine & bit ? 1.f : 0.f;
      out[kColumns * kRows + cell] = theirs & bit ? 1.f : 0.f;
    }
  }

  void mask(const Parameters&, int, bool* legal) const {
    for (int column = 0; column < kColumns; ++column) {
      legal[column] = playable(mine | theirs) & column_cells(column);
    }
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("won", outcome > 0);
    report.add("lost", outcome < 0);
  }

  void draw(const Parameters&, puffer::Canvas& canvas) const {
    canvas.background(352, 304, 0x1c3f6e);
    for (int column = 0; column < kColumns; ++column) {
      for (int row = 0; row < kRows; ++row) {
        const u64 bit = u64(1) << (7 * column + row);
        const puffer::u32 color = mine & bit ? 0xffca45 : theirs & bit ? 0xef5350 : 0x101820;
        canvas.circle(float(32 + 48 * column), float(272 - 48 * row), 20, color);
      }
    }
  }

 private:
  static constexpr u64 kBottom = 0x40810204081ull, kBoard = kBottom * 63;

  static u64 column_cells(int column) { return u64(63) << 7 * column; }
  static u64 playable(u64 taken) { return (taken + kBottom) & kBoard; }
  bool full() const { return (mine | theirs) == kBoard; }

  // The cells, free or not, that would make four in a line with these discs.
  static u64 completing(u64 discs) {
    u64 cells = discs << 1 & discs << 2 & discs << 3;
    PUFFER_UNROLL
    for (int way = 6; way <= 8; ++way) {
      const u64 two_before = discs << way & discs << 2 * way;
      const u64 two_after = discs >> way & discs >> 2 * way;
      cells |= two_before & (discs << 3 * way | discs >> way);
      cells |= two_after & (discs >> 3 * way | discs << way);
    }
    return cells;
  }

  // To the side that moves: above 0 for a forced win, the higher the sooner. kRoom bounds `depth`,
  // which spares a GPU real recursion.
  template <int kRoom>
  static int value(u64 mover, u64 other, int depth) {
    u64 moves = playable(mover | other);
    if (depth <= 0 || !moves) return 0;
    if (moves & completing(mover)) return depth;
    if constexpr (kRoom > 1) {
      if (depth > 1) {
        int best = -kMaxDepth;
        for (; moves; moves &= moves - 1) {
          best = puffer::max(best, -value<kRoom - 1>(other, mover | (moves & -moves), depth - 1));
        }
        return best;
      }
    }
    return 0;
  }

  u64 best_replies(int depth) const {
    u64 moves = playable(mine | theirs), chosen = 0;
    if (depth == 0) return moves;
    if (const u64 winning = moves & completing(theirs)) return winning;
    for (int best = -kMaxDepth; moves; moves &= moves - 1) {
      const u64 move = moves & -moves;
      const int worth = -value<kMaxDepth - 1>(mine, theirs | move, depth - 1);
      chosen = worth > best ? move : worth == best ? chosen | move : chosen;
      best = puffer::max(best, worth);
    }
    return chosen;
  }

  void finish(puffer::Step& step, int result) {
    outcome = result;
    step.reward(float(result));
    step.end();
  }
};
