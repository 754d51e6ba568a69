// CartPole: push a cart left or right to keep a pole up. It is Gymnasium's CartPole-v1.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr float kTrackEnd = 2.4f, kFallen = 12 * puffer::pi / 180;

  struct Parameters {
    PUFFER_PARAMETER(float, cart_mass, 1, 0.01, 100, "kg");
    PUFFER_PARAMETER(float, pole_mass, 0.1f, 0.001, 100, "kg");
    PUFFER_PARAMETER(float, pole_length, 0.5f, 0.01, 10, "metres from the hinge to its middle");
    PUFFER_PARAMETER(float, gravity, 9.8f, 0, 100, "m/s²");
    PUFFER_PARAMETER(float, force_mag, 10, 0, 1000, "newtons of a push");
    PUFFER_PARAMETER(float, dt, 0.02f, 0.001, 0.2, "seconds a step");
    PUFFER_PARAMETER(int, max_steps, 500, 1, 1000000, "the time limit");
    PUFFER_SIZE(continuous, 0, 0, 1, "1 pushes by a number from -1 (left) to 1");
  };

  float x, speed, angle, spin;
  int steps;

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 4;
    spec.continuous = p.continuous;
    if (!p.continuous) spec.add_head(2);  // left, right
    spec.time_limit = p.max_steps;
    spec.steps_per_second = 1 / p.dt;
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) {
    x = random.uniform(-0.05f, 0.05f);
    speed = random.uniform(-0.05f, 0.05f);
    angle = random.uniform(-0.05f, 0.05f);
    spin = random.uniform(-0.05f, 0.05f);
  }

  void step(const Parameters& p, puffer::Step& step) {
    const float force = p.force_mag * (p.continuous ? step.value() : float(2 * step.choice() - 1));
    const auto [sin, cos] = puffer::sincos(angle);
    const float per_mass = 1 / (p.cart_mass + p.pole_mass), moment = p.pole_mass * p.pole_length;
    const float push = (force + moment * spin * spin * sin) * per_mass;
    const float spin_rate = (p.gravity * sin - cos * push) /
                            (p.pole_length * (4 / 3.f - p.pole_mass * cos * cos * per_mass));
    x += p.dt * speed;
    speed += p.dt * (push - moment * spin_rate * cos * per_mass);
    angle += p.dt * spin;
    spin += p.dt * spin_rate;
    ++steps;
    step.reward(1);
    if (puffer::abs(x) > kTrackEnd || puffer::abs(angle) > kFallen) step.end();
  }

  void observe(const Parameters&, int, float* out) const {
    out[0] = x;
    out[1] = speed;
    out[2] = angle;
    out[3] = spin;
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("score", float(steps));
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    constexpr float kPixelsPerMetre = 100, kRail = 210;
    const float cart = 256 + x * kPixelsPerMetre, pole = 2 * p.pole_length * kPixelsPerMetre;
    const auto [sin, cos] = puffer::sincos(angle);
    canvas.background(512, 288, 0x101820);
    canvas.line(16, kRail + 16, 496, kRail + 16, 3, 0x546e7a);
    canvas.rectangle(cart - 28, kRail - 14, 56, 28, 0x4dd0e1);
    canvas.line(cart, kRail - 8, cart + pole * sin, kRail - 8 - pole * cos, 9, 0xffca45);
    canvas.circle(cart, kRail - 8, 6, 0xf5f5f5);
    canvas.text(10, 10, 20, 0xf5f5f5, "Step ", steps);
  }
};
