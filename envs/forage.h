// Forage: eight agents gather food on a board whose edges wrap round, or starve.
//
// Each step an agent picks a direction and a pace. Standing or walking a cell costs 1 energy, and
// running two cells costs 3. Food in a cell that it enters pays 1, gives energy, and grows again
// somewhere else. An agent with no energy left is out of the game. Agents may share a cell, and
// take turns to move first.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int max_agents = 16;
  static constexpr int kMaxSize = 32, kRunningCost = 3;
  using u32 = puffer::u32;

  struct Parameters {
    PUFFER_SIZE(agents, 8, 1, max_agents, "in a world");
    PUFFER_SIZE(size, 24, 8, kMaxSize, "cells along a side");
    PUFFER_SIZE(window, 7, 3, 15, "cells along a side of an agent's view; odd");
    PUFFER_PARAMETER(int, food, 24, 1, 512, "pieces on the board");
    PUFFER_PARAMETER(int, food_energy, 8, 0, 1000, "energy in a piece");
    PUFFER_PARAMETER(int, max_energy, 40, 1, 1000, "what an agent starts with, and can hold");
    PUFFER_PARAMETER(int, max_steps, 200, 1, 1000000, "the time limit");
  };

  struct Forager {
    puffer::u8 x, y;
    puffer::u16 direction;  // its last choice
    int energy, eaten;
  };

  u32 food[kMaxSize];  // by row: a bit for each cell
  Forager foragers[max_agents];
  int first_mover;

  // The window's food, row by row; then its other agents; the last direction, one-hot; the energy.
  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.agents = p.agents;
    spec.features = 2 * p.window * p.window + 6;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(5);  // stand, up, right, down, left
    spec.add_head(2);  // walk, run
    spec.time_limit = p.max_steps;
    spec.steps_per_second = 10;
    spec.require(p.window % 2 && p.window <= p.size, "window must be odd, and at most size");
    spec.require(2 * p.food <= p.size * p.size, "food must be at most half of size * size");
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    for (int piece = 0; piece < p.food; ++piece) grow_food(p, random);
    for (int agent = 0; agent < p.agents; ++agent) {
      foragers[agent].x = puffer::u8(random.below(p.size));
      foragers[agent].y = puffer::u8(random.below(p.size));
      foragers[agent].energy = p.max_energy;
    }
  }

  void step(const Parameters& p, puffer::Step& step) {
    int eaten = 0;
    for (int turn = 0; turn < p.agents; ++turn) {
      const int agent = wrapped(first_mover + turn, p.agents);
      if (step.alive(agent)) eaten += move(p, step, agent);
    }
    for (; eaten; --eaten) grow_food(p, step.random);
    first_mover = wrapped(first_mover + 1, p.agents);
  }

  void observe(const Parameters& p, int agent, float* out) const {
    const Forager me = foragers[agent];
    const int cells = p.window * p.window;
    const int left = wrapped(me.x - p.window / 2, p.size),
              top = wrapped(me.y - p.window / 2, p.size);
    for (int row = 0; row < p.window; ++row) {
      const puffer::u64 whole_row = food[wrapped(top + row, p.size)];
      const u32 seen = u32((whole_row | whole_row << p.size) >> left);
      PUFFER_UNROLL
      for (int column = 0; column < p.window; ++column) {
        out[row * p.window + column] = seen >> column & 1 ? 1.f : 0.f;
        out[cells + row * p.window + column] = 0;
      }
    }
    PUFFER_UNROLL
    for (int other = 0; other < p.agents; ++other) {
      const int column = wrapped(foragers[other].x - left, p.size);
      const int row = wrapped(foragers[other].y - top, p.size);
      if (other != agent && foragers[other].energy > 0 && column < p.window && row < p.window) {
        out[cells + row * p.window + column] = 1;
      }
    }
    for (int i = 0; i < 5; ++i) out[2 * cells + i] = i == me.direction;
    out[2 * cells + 5] = puffer::clamp(float(me.energy) / float(p.max_energy), 0.f, 1.f);
  }

  void report(const Parameters&, int agent, puffer::Report& report) const {
    report.add("food", float(foragers[agent].eaten));
    report.add("survived", foragers[agent].energy > 0);
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const u32 colors[] = {0xef5350, 0xff8a50, 0xffca45, 0x4dd0e1,
                          0x29b6f6, 0x9575cd, 0xf48fb1, 0xf5f5f5};
    const float side = float(384 / p.size);
    canvas.background(side * float(p.size), side * float(p.size), 0x101820);
    for (int row = 0; row < p.size; ++row) {
      for (int column = 0; column < p.size; ++column) {
        if (!(food[row] >> column & 1)) continue;
        canvas.circle((float(column) + 0.5f) * side, (float(row) + 0.5f) * side, side / 4,
                      0x66bb6a);
      }
    }
    for (int agent = 0; agent < p.agents; ++agent) {
      const Forager& it = foragers[agent];
      const float left = it.x * side, top = it.y * side;
      canvas.rectangle(left + 1, top + 1, side - 2, side - 2,
                       it.energy > 0 ? colors[agent % 8] : 0x37474f);
      if (it.energy <= 0) continue;
      canvas.rectangle(left, top - 4, side * float(it.energy) / float(p.max_energy), 3, 0xa5d6a7);
    }
  }

 private:
  // For an index that is less than one lap out of range.
  static int wrapped(int index, int count) {
    return index < 0 ? index + count : index >= count ? index - count : index;
  }

  void grow_food(const Parameters& p, puffer::Random& random) {
    while (true) {
      const int row = random.below(p.size);
      const u32 cell = 1u << random.below(p.size);
      if (food[row] & cell) continue;
      food[row] |= cell;
      return;
    }
  }

  // Returns the pieces eaten.
  int move(const Parameters& p, puffer::Step& step, int agent) {
    Forager me = foragers[agent];
    const int direction = step.choice(0, agent);
    const bool runs = direction && step.choice(1, agent);
    int eaten = 0;
    for (int cell = 0; cell <= int(runs); ++cell) {
      me.x = puffer::u8(wrapped(me.x + (direction == 2) - (direction == 4), p.size));
      me.y = puffer::u8(wrapped(me.y + (direction == 3) - (direction == 1), p.size));
      eaten += food[me.y] >> me.x & 1;
      food[me.y] &= ~(1u << me.x);
    }
    me.direction = puffer::u16(direction);
    me.eaten += eaten;
    me.energy += eaten * p.food_energy - (runs ? kRunningCost : 1);
    me.energy = puffer::min(me.energy, p.max_energy);
    foragers[agent] = me;
    step.reward(float(eaten), agent);
    if (me.energy <= 0) step.remove(agent);
    return eaten;
  }
};
