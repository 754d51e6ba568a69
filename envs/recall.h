// Recall: see pairs of a key and a value, one a step, then be asked for the value of one key.
//
// No key is shown twice. A right answer pays 1, and actions while the pairs are shown do nothing.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int kMaxPairs = 32;

  struct Parameters {
    PUFFER_SIZE(keys, 32, 1, 64, "keys to draw from");
    PUFFER_SIZE(values, 32, 2, 64, "values to draw from");
    PUFFER_PARAMETER(int, pairs, 8, 1, kMaxPairs, "shown in an episode");
    PUFFER_PARAMETER(int, questions, 1, 1, 1000, "asked after them, each about any of the pairs");
  };

  puffer::u8 key[kMaxPairs], value[kMaxPairs];
  int pairs;  // of this episode, as the parameter may change
  int steps, current, right;

  // The key, one-hot; the value, one-hot, or zeros in a question; 1 in a question.
  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = p.keys + p.values + 1;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(p.values);
    spec.steps_per_second = 2;
    spec.require(p.pairs <= p.keys, "pairs must be at most keys");
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    puffer::u64 unused = ~puffer::u64(0) >> (64 - p.keys);
    pairs = p.pairs;
    for (int pair = 0; pair < pairs; ++pair) {
      key[pair] = puffer::u8(random.one_of(unused));
      value[pair] = puffer::u8(random.below(p.values));
      unused ^= puffer::u64(1) << key[pair];
    }
  }

  void step(const Parameters& p, puffer::Step& step) {
    if (asking() && step.choice() == value[current]) {
      ++right;
      step.reward(1);
    }
    ++steps;
    current = asking() ? step.random.below(pairs) : steps;
    if (steps >= pairs + p.questions) step.end();
  }

  void observe(const Parameters& p, int, float* out) const {
    for (int i = 0; i < p.keys + p.values; ++i) out[i] = 0;
    out[key[current]] = 1;
    out[p.keys + value[current]] = !asking();
    out[p.keys + p.values] = asking();
  }

  void report(const Parameters& p, int, puffer::Report& report) const {
    report.add("right", float(right) / float(p.questions));
  }

  void draw(const Parameters&, puffer::Canvas& canvas) const {
    const float width = 480 / float(puffer::max(pairs, 8));
    canvas.background(512, 160, 0x101820);
    for (int pair = 0; pair < puffer::min(steps + 1, pairs); ++pair) {
      const float left = 16 + width * float(pair), middle = left + width / 2;
      const bool shown = pair == current;
      canvas.rectangle(left + 2, 28, width - 4, 50, shown ? 0x4dd0e1 : 0x37474f);
      canvas.rectangle(left + 2, 82, width - 4, 50, shown ? 0xffca45 : 0x37474f);
      canvas.number(middle, 53, width / 2, shown ? 0x101820 : 0x90a4ae, key[pair]);
      if (shown && asking()) continue;
      canvas.number(middle, 107, width / 2, shown ? 0x101820 : 0x90a4ae, value[pair]);
    }
  }

 private:
  bool asking() const { return steps >= pairs; }
};
