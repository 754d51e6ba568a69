// Pendulum: swing a rod up with a weak motor, and hold it there. It is Gymnasium's Pendulum-v1.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;

  struct Parameters {
    PUFFER_PARAMETER(float, gravity, 10, 0, 100, "m/s²");
    PUFFER_PARAMETER(float, mass, 1, 0.01, 100, "kg");
    PUFFER_PARAMETER(float, length, 1, 0.01, 10, "metres");
    PUFFER_PARAMETER(float, max_torque, 2, 0.01, 100, "the bound of the action, in N·m");
    PUFFER_PARAMETER(float, max_speed, 8, 1, 100, "radians a second");
    PUFFER_PARAMETER(float, dt, 0.05f, 0.001, 0.2, "seconds a step");
    PUFFER_PARAMETER(int, max_steps, 200, 1, 1000000, "the time limit");
  };

  float angle;  // from upright, within ±π
  float spin, torque, score;

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 3;
    spec.continuous = 1;
    spec.action_low = -p.max_torque;
    spec.action_high = p.max_torque;
    spec.time_limit = p.max_steps;
    spec.steps_per_second = 1 / p.dt;
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) {
    angle = random.uniform(-puffer::pi, puffer::pi);
    spin = random.uniform(-1, 1);
  }

  void step(const Parameters& p, puffer::Step& step) {
    torque = step.value();
    const float cost = angle * angle + 0.1f * spin * spin + 0.001f * torque * torque;
    step.reward(-cost);
    score -= cost;
    const float spin_rate = 1.5f * p.gravity / p.length * puffer::sin(angle) +
                            3 / (p.mass * p.length * p.length) * torque;
    spin = puffer::clamp(spin + spin_rate * p.dt, -p.max_speed, p.max_speed);
    angle += spin * p.dt;
    angle -= 2 * puffer::pi * float(puffer::nearest(angle * (0.5f / puffer::pi)));
  }

  void observe(const Parameters&, int, float* out) const {
    const auto [sin, cos] = puffer::sincos(angle);
    out[0] = cos;
    out[1] = sin;
    out[2] = spin;
  }

  void report(const Parameters&, int, puffer::Report& report) const { report.add("score", score); }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const auto [sin, cos] = puffer::sincos(angle);
    const float x = 160 - 110 * sin, y = 150 - 110 * cos;
    canvas.background(320, 320, 0x101820);
    canvas.line(160, 150, x, y, 16, 0xffca45);
    canvas.circle(x, y, 8, 0xffca45);
    canvas.circle(160, 150, 11, 0xf5f5f5);
    canvas.rectangle(80, 296, 160, 10, 0x263238);
    canvas.rectangle(160, 296, 80 * torque / p.max_torque, 10, 0x4dd0e1);
  }
};
