// A game that breaks the contract in ways that no GPU would allow.
#include <cstdlib>

#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  enum Fault {
    kNone,
    kOwnRandom,
    kSharedState,
    kLongObservation,
    kBadIndex,
    kNullPointer,
    kLongMask
  };
  struct Parameters {
    PUFFER_PARAMETER(int, fault, kNone, 0, 6, "");
  };

  int steps, cells[4], after;

  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 2;
    spec.add_head(2);
    return spec;
  }

  void reset(const Parameters&, puffer::Random&) {}

  void step(const Parameters& p, puffer::Step&) {
    static int calls = 0;
    after = p.fault == kOwnRandom ? std::rand() : p.fault == kSharedState ? ++calls : 0;
    if (p.fault == kNullPointer) *static_cast<volatile int*>(nullptr) = 1;
    cells[++steps % (p.fault == kBadIndex ? 5 : 4)] = 1;  // the bad index
  }

  void mask(const Parameters& p, int, bool* legal) const {
    legal[1 + (p.fault == kLongMask)] = false;
  }

  void observe(const Parameters& p, int, float* out) const {
    for (int i = 0; i < 2 + (p.fault == kLongObservation); ++i) out[i] = after;  // the bad write
  }
};
