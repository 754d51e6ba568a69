// Snake: eat to grow, on a board that gets ever more crowded by the snake itself.
//
// Food pays 1. Running into a wall or the body, or going too long without food, costs 1 and ends
// the game. The snake steers and sees relative to its heading.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int kMaxSize = 16, kFirstLength = 3;

  struct Parameters {
    PUFFER_SIZE(size, 10, 5, kMaxSize, "cells along a side");
    PUFFER_SIZE(window, 9, 3, 31, "cells along a side of the view around the head; odd");
    PUFFER_PARAMETER(int, patience, 200, 1, 60000, "steps that the snake lasts without food");
    PUFFER_PARAMETER(int, max_steps, 10000, 1, 60000, "the time limit");
  };

  // The `clock` at which the head last entered each cell. The latest `length` are the snake.
  puffer::u16 entered[kMaxSize * kMaxSize];
  int clock, length, hunger;
  int x, y, dx, dy;  // the head and its heading
  int food_x, food_y;

  // The window, from the row farthest ahead and from the left: 0 free, 1 wall, and for the body
  // more than 1/2, the more the longer it will stay. Then what `observe` lists.
  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = p.window * p.window + 12;
    spec.low = -1;
    spec.high = 1;
    spec.add_head(3);  // straight on, left, right
    spec.time_limit = p.max_steps;
    spec.steps_per_second = 15;
    spec.require(p.window % 2, "window must be odd");
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    x = y = p.size / 2;
    dx = 1;
    for (int turns = random.below(4); turns; --turns) turn(1);
    clock = length = kFirstLength;
    for (int i = 0; i < length; ++i) entered[cell(x - i * dx, y - i * dy)] = puffer::u16(clock - i);
    place_food(p, random);
  }

  void step(const Parameters& p, puffer::Step& step) {
    if (step.choice()) turn(step.choice() == 1 ? -1 : 1);
    // The tail leaves its cell as the head arrives.
    if (!inside(p, x + dx, y + dy) || stay(x + dx, y + dy) > 1) return die(step);
    x += dx;
    y += dy;
    entered[cell(x, y)] = puffer::u16(++clock);
    if (x != food_x || y != food_y) {
      if (++hunger >= p.patience) die(step);
      return;
    }
    ++length;
    hunger = 0;
    step.reward(1);
    if (length == p.size * p.size) return step.end();
    place_food(p, step.random);
  }

  void observe(const Parameters& p, int, float* out) const {
    const int reach = p.window / 2;
    const float per_stay = 0.5f / float(length + 1), per_side = 1 / float(p.size);
    for (int ahead = reach; ahead >= -reach; --ahead) {
      PUFFER_UNROLL
      for (int right = -reach; right <= reach; ++right) {
        const int column = x + ahead * dx - right * dy, row = y + ahead * dy + right * dx;
        const int steps = stay(column & (kMaxSize - 1), row & (kMaxSize - 1));
        *out++ = !inside(p, column, row) ? 1 : steps > 0 ? 0.5f + float(steps) * per_stay : 0;
      }
    }
    const int ahead = (food_x - x) * dx + (food_y - y) * dy;
    const int right = (food_y - y) * dx - (food_x - x) * dy;
    out[0] = float(ahead) * per_side;  // the food
    out[1] = float(right) * per_side;
    out[2] = ahead > 0;
    out[3] = ahead < 0;
    out[4] = right > 0;
    out[5] = right < 0;
    const int from_x = 2 * x + 1 - p.size, from_y = 2 * y + 1 - p.size;
    out[6] = float(from_x * dx + from_y * dy) * per_side;  // the head, from the board's centre
    out[7] = float(from_y * dx - from_x * dy) * per_side;
    out[8] = float(length) / float(p.size * p.size);
    out[9] = puffer::min(float(hunger) / float(p.patience), 1.f);
    out[10] = float(dx);
    out[11] = float(dy);
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("length", float(length));
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const float side = float(360 / p.size), half = side / 2;
    canvas.background(side * float(p.size), side * float(p.size), 0x101820);
    canvas.circle(float(food_x) * side + half, float(food_y) * side + half, 0.3f * side, 0xef5350);
    for (int row = 0; row < p.size; ++row) {
      for (int column = 0; column < p.size; ++column) {
        const int steps = stay(column, row);
        if (steps <= 0) continue;
        const auto follows = [&](int other_column, int other_row) {
          if (!inside(p, other_column, other_row)) return false;
          const int its_steps = stay(other_column, other_row);
          return its_steps > 0 && puffer::abs(its_steps - steps) == 1;
        };
        const float left = float(column) * side + 4, top = float(row) * side + 4, body = side - 8;
        if (follows(column + 1, row)) canvas.rectangle(left, top, side, body, 0x66bb6a);
        if (follows(column, row + 1)) canvas.rectangle(left, top, body, side, 0x66bb6a);
        canvas.rectangle(left, top, body, body, steps == length ? 0xffca45 : 0x66bb6a);
      }
    }
  }

 private:
  static int cell(int column, int row) { return row * kMaxSize + column; }
  static bool inside(const Parameters& p, int column, int row) {
    return (unsigned(column) < unsigned(p.size)) & (unsigned(row) < unsigned(p.size));
  }

  // Steps until the body leaves a cell, unless it grows: 1 at the tail, and 0 or less if free.
  int stay(int column, int row) const { return entered[cell(column, row)] + length - clock; }

  // 1 is to the right.
  void turn(int way) {
    const int old_dx = dx;
    dx = -way * dy;
    dy = way * old_dx;
  }

  static void die(puffer::Step& step) {
    step.reward(-1);
    step.end();
  }

  void place_food(const Parameters& p, puffer::Random& random) {
    do {
      food_x = random.below(p.size);
      food_y = random.below(p.size);
    } while (stay(food_x, food_y) > 0);
  }
};
