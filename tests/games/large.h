// A world of 12 MB, which is more than a thread's stack. It counts its visits to a few cells.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int kCells = 3'000'000;
  struct Parameters {};

  int lives = 3, steps, visits[kCells];

  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 2;
    spec.add_head(2);
    spec.time_limit = 5;
    return spec;
  }

  void reset(const Parameters&, puffer::Random&) {}

  void step(const Parameters&, puffer::Step& step) {
    ++visits[kCells - 1 - ++steps % 2];
    step.reward(step.choice());
  }

  void observe(const Parameters&, int, float* out) const {
    out[0] = lives;
    out[1] = visits[kCells - 1] + visits[kCells - 2];
  }
};
