// Kuhn's poker: each of two players stakes 1 and is dealt one of three cards. Each may bet 1 more,
// and a bet must be matched or given up to. Under best play the first player loses 1/18 a hand.
#include "game/contract.h"

struct Game {
  static constexpr int version = 2, max_agents = 2;

  struct Parameters {};

  int cards[2];
  int mover, moves, bets;  // bit i of `bets` is set if move i was a bet
  bool over, folded;

  // One-hot: the seat (2), the card (3), and pass or bet for each of three moves (6).
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 11;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(2);  // pass or fold, bet or call
    spec.add_team(1);
    spec.add_team(1);
    spec.turns = true;
    spec.steps_per_second = 1;
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) {
    cards[0] = random.below(3);
    cards[1] = (cards[0] + 1 + random.below(2)) % 3;
  }

  void step(const Parameters&, puffer::Step& step) {
    const bool faces_bet = bets, bet = step.choice();
    bets |= bet << moves++;
    folded = faces_bet && !bet;
    over = faces_bet || (moves == 2 && !bet);
    if (over) {
      const int winner = folded ? 1 - mover : cards[1] > cards[0];
      const float stake = faces_bet && bet ? 2.f : 1.f;
      step.reward_team(stake, winner);
      step.reward_team(-stake, 1 - winner);
      step.end();
    }
    mover ^= 1;
  }

  void observe(const Parameters&, int agent, float* out) const {
    for (int i = 0; i < 2; ++i) out[i] = i == agent;
    for (int i = 0; i < 3; ++i) out[2 + i] = i == cards[agent];
    for (int i = 0; i < 6; ++i) out[5 + i] = i / 2 < moves && (bets >> i / 2 & 1) == i % 2;
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("folded", folded);
  }

  // It shows the mover's card alone, until a showdown.
  void draw(const Parameters&, puffer::Canvas& canvas) const {
    canvas.background(360, 240, 0x14532d);
    for (int seat = 0; seat < 2; ++seat) {
      const bool shown = over ? !folded : seat == mover;
      const float y = float(24 + 108 * seat);
      const int card = cards[seat];
      canvas.rectangle(24, y, 64, 84, shown ? 0xf5f5f5 : 0x7f1d1d);
      if (shown) canvas.text(44, y + 42, 32, 0x101820, card == 0 ? "J" : card == 1 ? "Q" : "K");
    }
    for (int move = 0; move < moves; ++move) {
      const bool faced = bets & ((1 << move) - 1), bet = bets >> move & 1;
      const char* word = faced ? (bet ? "call" : "fold") : (bet ? "bet" : "pass");
      canvas.text(float(110 + 70 * move), float(66 + 108 * (move % 2)), 20, 0xf5f5f5, word);
    }
  }
};
