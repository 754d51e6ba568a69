// Two crowds paint a floor in their colours, and tag whoever strays onto theirs.
//
// The floor wraps round. An agent paints the cell that it steps on, and is paid 0.1 if that was not
// its team's yet. It cannot step onto another agent. If that is an opponent, and the agent stands
// on its own colour while the cell ahead lies beside more of it than of theirs, the opponent is
// tagged: that pays 1, and the opponent loses 1 and respawns. The paint stays for the next episode.
// At the end of one, each agent gets its team's share of the floor, less the other's.
#include "game/contract.h"

struct Game {
  static constexpr int version = 2, max_agents = 4096;
  static constexpr int kLargestSide = 192, kView = 9, kChannels = 3, kSteps = 128;
  using u8 = puffer::u8;
  using u16 = puffer::u16;

  struct Parameters {
    PUFFER_SIZE(team_size, 64, 1, max_agents / 2, "agents on each side");
    PUFFER_SIZE(side, 48, kView, kLargestSide, "of the floor, in cells");
    PUFFER_SIZE(grid, 0, 0, 1, "1 gives the view as a grid, for convolutions");
  };

  struct {
    u8 paint[kLargestSide * kLargestSide];  // 0, or the team plus 1
    int cells[2];                           // of each team
  } kept;
  u16 occupant[kLargestSide * kLargestSide];  // 0, or the agent plus 1
  struct {
    u16 cell;
    u8 painted, tags;  // in this life
  } agents[max_agents];
  int steps;

  // A 9 x 9 window round the agent. Each cell has: its own colour, the other's, an opponent.
  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.bytes = kView * kView * kChannels;
    if (p.grid) spec.grid(kView, kView, kChannels);
    spec.byte_high = 1;
    spec.add_head(4);
    spec.add_team(p.team_size);
    spec.add_team(p.team_size);
    spec.steps_per_second = 10;
    spec.require(8 * p.team_size <= p.side * p.side,
                 "side must give each agent four cells or more");
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    for (int agent = 0; agent < 2 * p.team_size; ++agent) on_respawn(p, agent, random);
  }

  void on_respawn(const Parameters& p, int agent, puffer::Random& random) {
    int cell;
    do {
      cell = random.below(p.side * p.side);
    } while (occupant[cell]);
    occupant[cell] = u16(agent + 1);
    agents[agent] = {u16(cell), 0, 0};
  }

  void step(const Parameters& p, puffer::Step& step) {
    const int count = 2 * p.team_size, first = step.random.below(count);
    for (int turn = 0; turn < count; ++turn) {
      const int agent = (first + turn) % count;
      if (step.alive(agent)) move(p, step, agent);
    }
    if (++steps < kSteps) return;
    const float lead = float(kept.cells[0] - kept.cells[1]) / float(p.side * p.side);
    step.reward_team(lead, 0);
    step.reward_team(-lead, 1);
    step.end();
  }

  void observe_bytes(const Parameters& p, int agent, u8* out) const {
    const int team = agent >= p.team_size, x = agents[agent].cell % p.side,
              y = agents[agent].cell / p.side;
    for (int down = -kView / 2; down <= kView / 2; ++down) {
      for (int right = -kView / 2; right <= kView / 2; ++right) {
        const int cell = wrapped(p, y + down) * p.side + wrapped(p, x + right);
        *out++ = kept.paint[cell] == 1 + team;
        *out++ = kept.paint[cell] == 2 - team;
        *out++ = occupant[cell] && (occupant[cell] > p.team_size) != team;
      }
    }
  }

  void report(const Parameters&, int agent, puffer::Report& report) const {
    report.add("painted", agents[agent].painted);
    report.add("tags", agents[agent].tags);
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const float size = float(puffer::max(4, 576 / p.side));
    canvas.background(size * p.side, size * p.side, 0x101820);
    for (int cell = 0; cell < p.side * p.side; ++cell) {
      const float x = size * (cell % p.side), y = size * (cell / p.side);
      if (const int paint = kept.paint[cell])
        canvas.rectangle(x, y, size, size, paint == 1 ? 0x1f5f6b : 0x7a3b32);
      if (occupant[cell])
        canvas.image(x, y, size, size, "turf.png", occupant[cell] > p.team_size ? 8 : 0, 0, 8, 8);
    }
  }

 private:
  static int wrapped(const Parameters& p, int place) {
    return place < 0 ? place + p.side : place >= p.side ? place - p.side : place;
  }

  // Up, down, left or right.
  static int beside(const Parameters& p, int cell, int way) {
    const int down = (way == 1) - (way == 0), right = (way == 3) - (way == 2);
    return wrapped(p, cell / p.side + down) * p.side + wrapped(p, cell % p.side + right);
  }

  void move(const Parameters& p, puffer::Step& step, int agent) {
    auto& own = agents[agent];
    const int team = step.team(agent), ahead = beside(p, own.cell, step.choice(0, agent));
    if (const int other = occupant[ahead] - 1; other >= 0) {
      int support = 0;
      for (int way = 0; way < 4; ++way) {
        const int paint = kept.paint[beside(p, ahead, way)];
        support += (paint == 1 + team) - (paint == 2 - team);
      }
      if (step.team(other) == team || kept.paint[own.cell] != 1 + team || support <= 0) return;
      occupant[ahead] = 0, ++own.tags;
      step.reward(1, agent), step.reward(-1, other);
      return step.respawn(other);
    }
    occupant[own.cell] = 0, occupant[ahead] = u16(agent + 1), own.cell = u16(ahead);
    if (kept.paint[ahead] == 1 + team) return;
    kept.cells[1 - team] -= kept.paint[ahead] != 0, ++kept.cells[team], ++own.painted;
    kept.paint[ahead] = u8(1 + team);
    step.reward(0.1f, agent);
  }
};
