// Pong for two agents, on the field of pong.h and with its spaces.
//
// Each sees the field as if it had the right paddle, so an agent that is trained here can be scored
// there. A paddle that moves as it hits the ball adds to the ball's climb.
#include "game/contract.h"

struct Game {
  static constexpr int version = 2, max_agents = 2;
  static constexpr float kWidth = 500, kHeight = 640, kPaddleWidth = 20, kPaddleHeight = 70;
  static constexpr float kBall = 32, kPaddleSpeed = 8, kSpeedX = 10, kSpin = 3, kMostSpeedY = 13;

  struct Parameters {
    PUFFER_PARAMETER(int, max_score, 21, 1, 1000, "points that win a game");
    PUFFER_PARAMETER(int, frameskip, 8, 1, 64, "frames that an action lasts");
    PUFFER_PARAMETER(int, max_steps, 10000, 1, 1000000, "the time limit");
  };

  float paddles[2];  // their y. Agent 0 has the right one
  float x, y, vx, vy;
  int points[2];

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 9;
    spec.low = -1;
    spec.high = 1;
    spec.add_head(3);  // stay, up, down
    spec.add_team(1);
    spec.add_team(1);
    spec.time_limit = p.max_steps;
    spec.steps_per_second = 60.f / float(p.frameskip);
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) { serve(random); }

  void step(const Parameters& p, puffer::Step& step) {
    float pushes[2];
    for (int i = 0; i < 2; ++i)
      pushes[i] = float((step.choice(0, i) == 2) - (step.choice(0, i) == 1));
    int scorer = -1;
    for (int frame = 0; frame < p.frameskip && scorer < 0; ++frame) scorer = play_frame(pushes);
    if (scorer < 0) return;
    step.reward_team(1, scorer);
    step.reward_team(-1, 1 - scorer);
    serve(step.random);
    if (++points[scorer] >= p.max_score) step.end();
  }

  void observe(const Parameters& p, int agent, float* out) const {
    const float mirror = agent ? -1.f : 1.f, per_point = 1 / float(p.max_score);
    out[0] = 2 * paddles[agent] / kHeight - 1;
    out[1] = 2 * paddles[1 - agent] / kHeight - 1;
    out[2] = mirror * (2 * x / kWidth - 1);
    out[3] = 2 * y / kHeight - 1;
    out[4] = vx > 0 ? mirror : -mirror;
    out[5] = vy / kMostSpeedY;
    out[6] = (y - paddles[agent]) / kHeight;
    out[7] = puffer::min(float(points[agent]) * per_point, 1.f);
    out[8] = puffer::min(float(points[1 - agent]) * per_point, 1.f);
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("points_played", float(points[0] + points[1]));
  }

  void draw(const Parameters&, puffer::Canvas& canvas) const {
    canvas.background(kWidth, kHeight, 0x101820);
    for (float top = 8; top < kHeight; top += 32)
      canvas.rectangle(kWidth / 2 - 2, top, 4, 16, 0x37474f);
    for (int agent = 0; agent < 2; ++agent) {
      const puffer::u32 color = agent ? 0xef5350 : 0x4dd0e1;
      canvas.number(kWidth * (agent ? 0.25f : 0.75f), 48, 56, color, points[agent]);
      canvas.rectangle(agent ? 0 : kWidth - kPaddleWidth, paddles[agent] - kPaddleHeight / 2,
                       kPaddleWidth, kPaddleHeight, color);
    }
    canvas.circle(x, y, kBall / 2, 0xf5f5f5);
  }

 private:
  void serve(puffer::Random& random) {
    const puffer::u32 coins = random.bits();
    paddles[0] = paddles[1] = kHeight / 2;
    x = kWidth * (coins & 1 ? 0.25f : 0.75f);
    y = kHeight * random.uniform(0.25f, 0.75f);
    vx = coins & 1 ? kSpeedX : -kSpeedX;
    vy = coins & 2 ? 1.f : -1.f;
  }

  // Returns who scores, or -1 while the rally goes on.
  int play_frame(const float* pushes) {
    const float top = kPaddleHeight / 2, margin = kPaddleWidth + kBall / 2;
    for (int i = 0; i < 2; ++i)
      paddles[i] = puffer::clamp(paddles[i] + pushes[i] * kPaddleSpeed, top, kHeight - top);
    const float free_x = x + vx, free_y = y + vy;
    x = puffer::clamp(free_x, margin, kWidth - margin);
    y = puffer::clamp(free_y, kBall / 2, kHeight - kBall / 2);
    if (y != free_y) vy = -vy;
    if (x == free_x) return -1;
    const int hitter = free_x < x;
    if (puffer::abs(y - paddles[hitter]) >= (kPaddleHeight + kBall) / 2) return 1 - hitter;
    vx = -vx;
    vy = puffer::clamp(vy + pushes[hitter] * kSpin, -1 * kMostSpeedY, 1 * kMostSpeedY);
    return -1;
  }
};
