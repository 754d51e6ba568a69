// For the host alone. Two agents take turns to repeat a bit. A C library beside it counts worlds.
#include <string>

#include "game/contract.h"

extern "C" int count_worlds(int change);
PUFFER_LINK("libcount.a");

struct Game {
  static constexpr int version = 2, max_agents = 2;
  static constexpr bool host_only = true;
  struct Parameters {
    PUFFER_SIZE(turns, 0, 0, 1, "1 lets them take turns");
  };

  std::string history;
  int* episodes;
  int mover, bit;

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 2, spec.agents = 2, spec.turns = p.turns, spec.time_limit = 6;
    spec.add_head(2);
    return spec;
  }

  void init(const Parameters&, puffer::Random&) { episodes = new int(0), count_worlds(1); }
  void close() { delete episodes, count_worlds(-1); }
  void reset(const Parameters&, puffer::Random&) { ++*episodes, history.resize(100, '.'); }

  void step(const Parameters& p, puffer::Step& step) {
    for (int agent = 0; agent < 2; ++agent) {
      if (!p.turns || agent == mover) step.reward(step.choice(0, agent) == bit, agent);
    }
    history += char(bit = step.random.below(2)), mover ^= 1;
  }

  void observe(const Parameters&, int, float* out) const { out[0] = bit, out[1] = *episodes % 2; }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("worlds", count_worlds(0));
    report.add("begun", *episodes);
  }
};
