// A game whose mistake shows only at one step of an episode, well after the first observation.
#include <cstdio>

#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  enum Mistake { kLong, kEarly, kShort, kLongMask, kDeep, kSpec, kReset, kStep, kObserve, kMask };
  struct Parameters {
    PUFFER_PARAMETER(int, mistake, -1, -1, kMask, "from kSpec on, that function never returns");
    PUFFER_PARAMETER(int, at, 5, 0, 1000000, "");
    PUFFER_PARAMETER(int, time_limit, 8, 0, 100, "");
  };

  int steps;

  static puffer::Spec spec(const Parameters& p) {
    spin_if(p.mistake == kSpec);
    puffer::Spec spec;
    spec.features = 3;
    spec.add_head(2);
    spec.time_limit = p.time_limit;
    return spec;
  }

  void reset(const Parameters& p, puffer::Random&) { spin_if(p.mistake == kReset); }

  void step(const Parameters& p, puffer::Step& step) {
    ++steps;
    spin_if(due(p, kStep));
    step.reward(due(p, kDeep) ? descend(steps) : step.choice());
  }

  void observe(const Parameters& p, int, float* out) const {
    spin_if(due(p, kObserve));
    for (int i = -due(p, kEarly); i < 3 + 2 * due(p, kLong) - due(p, kShort); ++i) out[i] = steps;
  }

  void mask(const Parameters& p, int, bool* legal) const {
    spin_if(due(p, kMask));
    legal[1 + due(p, kLongMask)] = true;
  }

  bool due(const Parameters& p, Mistake mistake) const {
    return p.mistake == mistake && steps == p.at;
  }

  static void spin_if(volatile bool hangs) {
    if (!hangs) return;
    std::puts("spinning");
    std::fflush(stdout);
    for (volatile unsigned turns = 0; hangs;) turns = turns + 1;  // the endless loop
  }

  static int descend(int depth) {
    volatile int frame[64] = {depth};
    return depth > 0 ? descend(depth + 1) + frame[0] : 0;
  }
};
