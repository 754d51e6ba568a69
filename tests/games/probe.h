// A game that does what its parameters say, to test the runner. Agent a sees and is paid
// 10 * (a + 1) + the steps so far, and leaves after `lifetime` + a steps.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int max_agents = 4;
  enum Fault { kNone, kNanFeature, kInfiniteReward, kEmptyMask, kUnwritten, kOutOfBounds };

  struct Parameters {
    PUFFER_SIZE(agents, 1, 1, 5, "");
    PUFFER_PARAMETER(int, lifetime, 3, 1, 100000, "");
    PUFFER_PARAMETER(int, time_limit, 0, 0, 100, "");
    PUFFER_PARAMETER(float, pay, 1, 0.1, 100, "");
    PUFFER_PARAMETER(bool, negated, false, 0, 1, "");
    PUFFER_PARAMETER(int, padding, 0, 0, 1000, "");
    PUFFER_PARAMETER(int, fault, kNone, 0, 5, "");
    PUFFER_PARAMETER(int, fault_step, 2, 0, 1000, "");
    PUFFER_ARRAY(int, table, "", "");
    PUFFER_ARRAY(puffer::u8, map, "", "");
  };

  int steps;
  float luck, seen[3];

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 7 + p.padding;
    spec.low = -1e6;
    spec.high = 1e6;
    spec.agents = p.agents;
    spec.add_head(2);
    spec.add_head(3);
    spec.continuous = 1;
    spec.action_low = 2;
    spec.action_high = 5;
    spec.time_limit = p.time_limit;
    spec.require(p.lifetime != 13, "13 is unlucky");
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) { luck = random.uniform(); }

  void step(const Parameters& p, puffer::Step& step) {
    ++steps;
    seen[0] = step.choice(0), seen[1] = step.choice(1), seen[2] = step.value();
    for (int agent = 0; agent < p.agents; ++agent) {
      step.reward((10 * (agent + 1) + steps) * (p.negated ? -p.pay : p.pay), agent);
      if (due(p, kInfiniteReward)) step.reward(puffer::exp(1000 * p.pay), agent);
      if (steps >= p.lifetime + agent) step.remove(agent);
    }
  }

  void observe(const Parameters& p, int agent, float* out) const {
    out[0] = 10 * (agent + 1) + steps;
    out[1] = due(p, kNanFeature) ? puffer::sqrt(-p.pay) : due(p, kOutOfBounds) ? 2e6f : luck;
    for (int i = 0; i < 3; ++i) out[2 + i] = seen[i];
    out[5] = p.table.size() ? p.table.at(p.table.rows - 1, steps % p.table.columns) : 0;
    if (!due(p, kUnwritten)) out[6] = p.map.size() ? p.map[steps % p.map.size()] : 0;
    for (int i = 0; i < p.padding; ++i) out[7 + i] = i;
  }

  void mask(const Parameters& p, int, bool* legal) const {
    legal[2 + steps % 3] = false;
    if (due(p, kEmptyMask)) legal[2] = legal[3] = legal[4] = false;
  }

  void report(const Parameters&, int agent, puffer::Report& report) const {
    report.add("agent", agent);
    report.add("luck", luck);
  }

  bool due(const Parameters& p, Fault fault) const {
    return p.fault == fault && steps == p.fault_step;
  }
};
