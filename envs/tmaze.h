// T-maze: a cue on the first step says which way to turn at the far end of a corridor.
//
// Every cell of the corridor looks the same and there is no way back, so without memory the best
// that a policy can do is to guess. The right turn pays 1.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  enum Action { kForward, kUp, kDown };

  struct Parameters {
    PUFFER_PARAMETER(int, length, 30, 1, 10000, "steps from the cue to the junction");
  };

  int goal;  // kUp or kDown
  int position, steps, turn;

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 3;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(3);
    spec.time_limit = 5 * p.length + 10;  // a random player needs about 3 * length
    spec.steps_per_second = 15;
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) { goal = kUp + random.below(2); }

  // A move into a wall only costs the step.
  void step(const Parameters& p, puffer::Step& step) {
    ++steps;
    if (position < p.length) {
      position += step.choice() == kForward;
    } else if (step.choice() != kForward) {
      turn = step.choice();
      step.reward(turn == goal);
      step.end();
    }
  }

  void observe(const Parameters& p, int, float* out) const {
    out[0] = steps == 0 && goal == kUp;
    out[1] = steps == 0 && goal == kDown;
    out[2] = position >= p.length;
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("right", turn == goal);
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    constexpr float kLeft = 16, kCell = 32, kTop = 64, kCorridor = 448;
    const float goal_top = goal == kUp ? kTop - kCell : kTop + kCell;
    const float turned = turn == kUp ? -kCell : turn == kDown ? kCell : 0;
    const float along = puffer::min(float(position) / float(p.length), 1.f);
    canvas.background(512, 160, 0x101820);
    canvas.rectangle(kLeft, kTop, kCorridor, kCell, 0x37474f);
    canvas.rectangle(kLeft + kCorridor, kTop - kCell, kCell, 3 * kCell, 0x37474f);
    canvas.rectangle(kLeft + kCorridor, goal_top, kCell, kCell, 0x66bb6a);
    canvas.text(kLeft, kTop - 28, 18, steps ? 0x546e7a : 0xffca45, goal == kUp ? "up" : "down");
    canvas.circle(kLeft + kCell / 2 + along * kCorridor, kTop + kCell / 2 + turned, 11, 0x4dd0e1);
  }
};
