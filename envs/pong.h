// Pong: play the right paddle against one that follows the ball, to 21 points.
//
// The opponent never misses a ball that climbs no faster than a paddle moves. A paddle that moves
// as the player hits the ball adds to that climb, which is the way to win. Lengths are pixels,
// speeds are pixels a frame, y grows downward, and a position is a centre.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;

  struct Parameters {
    PUFFER_PARAMETER(float, width, 500, 64, 4096, "of the field, in pixels");
    PUFFER_PARAMETER(float, height, 640, 64, 4096, "of the field");
    PUFFER_PARAMETER(float, paddle_width, 20, 1, 256, "in pixels");
    PUFFER_PARAMETER(float, paddle_height, 70, 1, 4096, "in pixels");
    PUFFER_PARAMETER(float, ball_width, 32, 1, 256, "in pixels");
    PUFFER_PARAMETER(float, ball_height, 32, 1, 256, "in pixels");
    PUFFER_PARAMETER(float, paddle_speed, 8, 0.1, 64, "of both paddles, in pixels a frame");
    PUFFER_PARAMETER(float, ball_initial_speed_x, 10, 0.1, 64, "across the field, all game long");
    PUFFER_PARAMETER(float, ball_initial_speed_y, 1, 0, 64, "up or down, at a serve");
    PUFFER_PARAMETER(float, ball_speed_y_increment, 3, 0, 64, "what a moving paddle adds");
    PUFFER_PARAMETER(float, ball_max_speed_y, 13, 0.1, 64, "up or down");
    PUFFER_PARAMETER(int, max_score, 21, 1, 1000, "points that win a game");
    PUFFER_PARAMETER(int, frameskip, 8, 1, 64, "frames that an action lasts");
    PUFFER_PARAMETER(int, max_steps, 10000, 1, 1000000, "the time limit");
    PUFFER_SIZE(continuous, 0, 0, 1, "1 steers by a number from -1 (up) to 1");
  };

  float player, opponent;  // the paddles' y
  float x, y, vx, vy;
  int points, conceded;

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 9;
    spec.low = -1;
    spec.high = 1;
    spec.continuous = p.continuous;
    if (!p.continuous) spec.add_head(3);  // stay, up, down
    spec.time_limit = p.max_steps;
    spec.steps_per_second = 60.f / float(p.frameskip);
    spec.require(margin(p) <= p.width / 4,
                 "paddle_width + ball_width / 2 must be at most width / 4");
    spec.require(p.paddle_height <= p.height && p.ball_height <= p.height / 2,
                 "paddle_height must be at most height, and ball_height at most half of it");
    spec.require(p.ball_initial_speed_y <= p.ball_max_speed_y,
                 "ball_initial_speed_y must be at most ball_max_speed_y");
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) { serve(p, random); }

  void step(const Parameters& p, puffer::Step& step) {
    const int choice = p.continuous ? 0 : step.choice();
    const float push = p.continuous ? step.value() : float((choice == 2) - (choice == 1));
    int point = 0;
    for (int frame = 0; frame < p.frameskip && !point; ++frame) point = play_frame(p, push);
    if (!point) return;
    points += point > 0;
    conceded += point < 0;
    step.reward(float(point));
    serve(p, step.random);
    if (puffer::max(points, conceded) >= p.max_score) step.end();
  }

  void observe(const Parameters& p, int, float* out) const {
    const float per_height = 1 / p.height, per_point = 1 / float(p.max_score);
    out[0] = 2 * player * per_height - 1;
    out[1] = 2 * opponent * per_height - 1;
    out[2] = 2 * x * (1 / p.width) - 1;
    out[3] = 2 * y * per_height - 1;
    out[4] = vx > 0 ? 1.f : -1.f;
    out[5] = vy / p.ball_max_speed_y;
    out[6] = (y - player) * per_height;
    out[7] = puffer::min(float(points) * per_point, 1.f);
    out[8] = puffer::min(float(conceded) * per_point, 1.f);
  }

  void report(const Parameters& p, int, puffer::Report& report) const {
    report.add("score", float(points - conceded));
    report.add("won", points >= p.max_score);
    report.add("lost", conceded >= p.max_score);
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    canvas.background(p.width, p.height, 0x101820);
    for (float top = 8; top < p.height; top += 32) {
      canvas.rectangle(p.width / 2 - 2, top, 4, 16, 0x37474f);
    }
    canvas.number(p.width / 4, 48, 56, 0xef5350, conceded);
    canvas.number(3 * p.width / 4, 48, 56, 0x4dd0e1, points);
    canvas.rectangle(0, opponent - p.paddle_height / 2, p.paddle_width, p.paddle_height, 0xef5350);
    canvas.rectangle(p.width - p.paddle_width, player - p.paddle_height / 2, p.paddle_width,
                     p.paddle_height, 0x4dd0e1);
    canvas.circle(x, y, puffer::min(p.ball_width, p.ball_height) / 2, 0xf5f5f5);
  }

 private:
  // From a side of the field to the centre of a ball that touches the paddle there.
  static float margin(const Parameters& p) { return p.paddle_width + p.ball_width / 2; }

  void serve(const Parameters& p, puffer::Random& random) {
    player = opponent = p.height / 2;
    x = p.width / 4;
    y = p.height * random.uniform(0.25f, 0.75f);
    vx = p.ball_initial_speed_x;
    vy = random.bits() & 1 ? p.ball_initial_speed_y : -p.ball_initial_speed_y;
  }

  // Returns 1 for the player's point, -1 for the opponent's, and 0 while the rally goes on.
  int play_frame(const Parameters& p, float push) {
    const float top = p.paddle_height / 2, bottom = p.height - top;
    const float chase = puffer::clamp(y - opponent, -p.paddle_speed, p.paddle_speed);
    opponent = puffer::clamp(opponent + chase, top, bottom);
    player = puffer::clamp(player + push * p.paddle_speed, top, bottom);

    const float free_y = y + vy;
    y = puffer::clamp(free_y, p.ball_height / 2, p.height - p.ball_height / 2);
    vy = y == free_y ? vy : -vy;
    const float free_x = x + vx;
    x = puffer::clamp(free_x, margin(p), p.width - margin(p));
    if (x == free_x) return 0;

    const bool players_turn = free_x > x;
    const float gap = puffer::abs(y - (players_turn ? player : opponent));
    if (gap >= (p.paddle_height + p.ball_height) / 2) return players_turn ? -1 : 1;
    vx = -vx;
    if (players_turn) {
      const float spun = vy + push * p.ball_speed_y_increment;
      vy = puffer::clamp(spun, -p.ball_max_speed_y, p.ball_max_speed_y);
    }
    return 0;
  }
};
