// Tic-tac-toe for two agents. The one whose turn it is not is ignored, or with `together` marks a
// cell too. With one agent, the other side plays at random.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int max_agents = 2;
  struct Parameters {
    PUFFER_SIZE(agents, 2, 1, 2, "");
    PUFFER_PARAMETER(bool, together, false, 0, 1, "");
  };

  int marks[2], turn;  // a bit for each cell

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 19;
    spec.agents = p.agents;
    spec.add_head(9);
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    turn = random.below(2);
    if (p.agents == 1 && turn) mark(random.one_of(empty()));
  }

  void step(const Parameters& p, puffer::Step& step) {
    mark(step.choice(0, turn));
    if (p.together && !over()) mark(step.choice(0, turn));
    if (p.agents == 1 && !over()) mark(step.random.one_of(empty()));
    if (!over()) return;
    for (int agent = 0; agent < p.agents; ++agent) step.reward(won(agent) - won(1 - agent), agent);
    step.end();
  }

  void observe(const Parameters&, int agent, float* out) const {
    for (int i = 0; i < 18; ++i) out[i] = marks[agent ^ (i / 9)] >> i % 9 & 1;
    out[18] = agent == turn;
  }

  void mask(const Parameters&, int, bool* legal) const {
    for (int cell = 0; cell < 9; ++cell) legal[cell] = empty() >> cell & 1;
  }

  void report(const Parameters&, int agent, puffer::Report& report) const {
    report.add("lost", won(1 - agent));
  }

  int empty() const { return 0777 & ~marks[0] & ~marks[1]; }
  bool over() const { return won(0) || won(1) || !empty(); }

  void mark(int cell) {
    marks[turn] |= 1 << cell & empty();
    turn = 1 - turn;
  }

  bool won(int agent) const {
    const int lines[] = {07, 070, 0700, 0111, 0222, 0444, 0421, 0124};
    bool any = false;
    for (const int line : lines) any |= (marks[agent] & line) == line;
    return any;
  }
};
