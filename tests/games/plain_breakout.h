// Breakout at its default sizes with no short cuts: every face is tested in every frame.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  struct Parameters {
    PUFFER_PARAMETER(int, frameskip, 4, 1, 64, "");
    PUFFER_PARAMETER(float, max_ball_speed, 448, 256, 4096, "");
  };

  float paddle = 257, width = 62, ball[2] = {272, 135}, velocity[2], speed = 256;
  int served, hits, score, spares = 5;
  bool gone[108];

  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 118;
    spec.add_head(3);
    return spec;
  }

  void reset(const Parameters&, puffer::Random&) {}

  void step(const Parameters& p, puffer::Step& step) {
    const int before = score;
    for (int i = 0; i < p.frameskip && step.alive(); ++i) {
      frame(p, step.choice(), step.random);
      if (spares < 0 || score == 864) step.end();
    }
    step.reward(score - before);
  }

  void observe(const Parameters&, int, float* out) const {
    const float first[] = {paddle / 576,      312.f / 330,       ball[0] / 576, ball[1] / 330,
                           velocity[0] / 512, velocity[1] / 512, served * 0.2f, score / 864.f,
                           spares / 5.f,      width / 62};
    for (int i = 0; i < 118; ++i) out[i] = i < 10 ? first[i] : gone[i - 10];
  }

  enum { kWall = 108, kCeiling, kPaddle };
  struct Hit {
    int what = -1, axis = 0;
    float time = 2, overlap = 0, stop = 0;
  };

  // A face at `at` across `axis`, which a ball moving in direction `way` can meet.
  void test(Hit& best, int what, int axis, int way, float at, float from, float length) const {
    if (velocity[axis] * way <= 0) return;
    const float lead = way > 0 ? 32 : 0, time = (at - (ball[axis] + lead)) / velocity[axis];
    const float start = ball[1 - axis] + velocity[1 - axis] * time;
    const float overlap = puffer::min(start + 32, from + length) - puffer::max(start, from);
    if (time <= 0 || time > 1 || overlap <= 0) return;
    if (time < best.time || (time == best.time && overlap > best.overlap)) {
      best = {what, axis, time, overlap, at - lead};
    }
  }

  void frame(const Parameters& p, int action, puffer::Random& random) {
    const float nudge = 1.1f * p.max_ball_speed / 60.f;
    if (served) {
      paddle =
          puffer::clamp(paddle + ((action == 2) - (action == 1)) * 620 / 60.f, 0.f, 576 - width);
    } else {
      velocity[0] = (random.bits() & 1 ? 1 : -1) * float(__builtin_sin(kPi / 3.25)) * speed / 60.f;
      velocity[1] = float(__builtin_cos(kPi / 3.25)) * speed / 60.f;
      served = 1;
    }
    if (ball[0] < 0) ball[0] += nudge;
    if (ball[0] > 576) ball[0] -= nudge;
    if (ball[1] < 0) ball[1] += nudge;

    Hit hit;
    for (int brick = 0; brick < 108; ++brick) {
      if (gone[brick]) continue;
      const float x = brick % 18 * 32, y = 50 + brick / 18 * 12;
      test(hit, brick, 0, 1, x, y, 12);
      test(hit, brick, 0, -1, x + 32, y, 12);
      test(hit, brick, 1, 1, y, x, 32);
      test(hit, brick, 1, -1, y + 12, x, 32);
    }
    test(hit, kWall, 0, -1, 0, 0, 330);
    test(hit, kWall, 0, 1, 576, 0, 330);
    test(hit, kCeiling, 1, -1, 0, 0, 576);
    test(hit, kPaddle, 1, 1, 312, paddle, width);

    if (hit.what < 0) {
      ball[0] += velocity[0];
      ball[1] += velocity[1];
    } else if (hit.what == kPaddle) {
      const auto aim = puffer::sincos(((ball[0] + 16 - paddle) / width - 0.5f) * (puffer::pi / 2));
      velocity[0] = aim.sin * speed / 60.f;
      velocity[1] = -aim.cos * speed / 60.f;
      if (++hits % 4 == 0) speed = puffer::min(speed + 64, p.max_ball_speed);
      for (bool& brick : gone) brick &= score != 432;
    } else {
      ball[1 - hit.axis] += velocity[1 - hit.axis] * hit.time;
      ball[hit.axis] = hit.stop;
      velocity[hit.axis] *= -1;
      if (hit.what == kCeiling) width = 31;
      if (hit.what < 108) {
        gone[hit.what] = true;
        score += 7 - 3 * (hit.what / 36);
        if (hit.what < 54) speed = p.max_ball_speed;
      }
    }
    if (ball[1] >= 320) {
      --spares;
      paddle = 257, width = 62, ball[0] = 272, ball[1] = 135, speed = 256;
      velocity[0] = velocity[1] = served = hits = 0;
    }
  }

  static constexpr double kPi = 3.141592653589793;
};
