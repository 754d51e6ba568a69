// Observes the contract's maths at a random point, and its random numbers.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  struct Parameters {};
  float draws[5];

  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 14;
    spec.add_head(1);
    return spec;
  }

  void reset(const Parameters&, puffer::Random& random) {
    draws[0] = random.uniform(-1, 1);
    draws[1] = random.normal();
    draws[2] = random.below(5);
    draws[3] = random.one_of(0x8000000100000002ull);
    draws[4] = random.chance(0.3f);
  }

  void step(const Parameters&, puffer::Step&) {}

  void observe(const Parameters&, int, float* out) const {
    const float x = draws[0], wide = 10000 * x;
    const float results[] = {wide,
                             puffer::sin(wide),
                             puffer::cos(wide),
                             puffer::exp(x),
                             puffer::log(2 + x),
                             puffer::tanh(x),
                             puffer::atan2(x, -0.5f),
                             puffer::pow(2 + x, 1.5f),
                             puffer::floor(wide)};
    for (int i = 0; i < 14; ++i) out[i] = i < 5 ? draws[i] : results[i - 5];
  }
};
