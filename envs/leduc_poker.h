// Leduc poker: two players, and two each of jack, queen and king. Each stakes 1 and is dealt a
// card. A round of bets of 2 is followed by a card on the table and a round of bets of 4, with at
// most two raises in each. A pair with the table wins, and else the higher card.
#include "game/contract.h"

struct Game {
  static constexpr int version = 2, max_agents = 2;
  enum Move { kFold, kCall, kRaise };

  struct Parameters {};

  int cards[3];  // each player's and the table's; a rank is half of one
  int staked[2] = {1, 1};
  int moves[2], raises[2];  // in each round; bit i of `raises` is set if move i was one
  int mover, round;
  bool over, folded;

  // One-hot: the seat (2), the own card (6), the table's (6), and call or raise for each of four
  // moves in each round (16).
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 30;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(3);  // fold, check or call, raise
    spec.add_team(1);
    spec.add_team(1);
    spec.turns = true;
    spec.steps_per_second = 1;
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) {
    puffer::u64 deck = 63;
    for (int& card : cards) card = random.one_of(deck), deck ^= puffer::u64(1) << card;
  }

  // A move that the mask forbids is a call.
  void step(const Parameters&, puffer::Step& step) {
    const int move = is_legal(step.choice()) ? step.choice() : kCall, other = 1 - mover;
    if (move == kFold) {
      folded = true;
      return pay(step, other);
    }
    staked[mover] = staked[other] + (move == kRaise ? 2 + 2 * round : 0);
    raises[round] |= (move == kRaise) << moves[round]++;
    mover = other;
    if (move == kRaise || moves[round] == 1) return;
    if (round == 0) {
      round = 1, mover = 0;
    } else {
      pay(step, strength(0) == strength(1) ? -1 : strength(1) > strength(0));
    }
  }

  void observe(const Parameters&, int agent, float* out) const {
    for (int i = 0; i < 2; ++i) out[i] = i == agent;
    for (int i = 0; i < 6; ++i) out[2 + i] = i == cards[agent], out[8 + i] = round && i == cards[2];
    for (int i = 0; i < 16; ++i) {
      const int own = i / 8, move = i / 2 % 4;
      out[14 + i] = move < moves[own] && (raises[own] >> move & 1) == i % 2;
    }
  }

  void mask(const Parameters&, int, bool* legal) const {
    for (int move = 0; move < 3; ++move) legal[move] = is_legal(move);
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("folded", folded);
    report.add("pot", float(staked[0] + staked[1]));
  }

  // It shows the mover's card alone, until a showdown.
  void draw(const Parameters&, puffer::Canvas& canvas) const {
    canvas.background(360, 240, 0x14532d);
    for (int seat = 0; seat < 2; ++seat) {
      const float y = float(24 + 108 * seat);
      draw_card(canvas, 24, y, cards[seat], over ? !folded : seat == mover);
      canvas.text(104, y + 42, 20, 0xf5f5f5, "staked ", staked[seat]);
    }
    draw_card(canvas, 272, 78, cards[2], round);
  }

 private:
  bool is_legal(int move) const {
    const int raised = raises[round];
    if (move == kFold) return staked[mover] < staked[1 - mover];
    return move == kCall || !(raised & (raised - 1));
  }

  int strength(int seat) const { return cards[seat] / 2 == cards[2] / 2 ? 3 : cards[seat] / 2; }

  // There may be no winner.
  void pay(puffer::Step& step, int winner) {
    if (winner >= 0) {
      step.reward_team(float(staked[1 - winner]), winner);
      step.reward_team(float(-staked[1 - winner]), 1 - winner);
    }
    over = true;
    step.end();
  }

  static void draw_card(puffer::Canvas& canvas, float x, float y, int card, bool shown) {
    canvas.rectangle(x, y, 64, 84, shown ? 0xf5f5f5 : 0x7f1d1d);
    if (shown) canvas.text(x + 20, y + 42, 32, 0x101820, card < 2 ? "J" : card < 4 ? "Q" : "K");
  }
};
