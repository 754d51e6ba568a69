// Catch the falling ball with the paddle. Change the rules into your own.
//
// This one file runs on the CPU and on the GPU, so it uses no system headers and no heap: the
// maths and the random numbers are in namespace `puffer`. The whole contract is described in
// puffer-train's docs/game-contract.md.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;  // of the contract

  // The [env] keys: type, name, default, lowest, highest, meaning.
  struct Parameters {
    PUFFER_PARAMETER(int, width, 9, 2, 32, "columns");
    PUFFER_PARAMETER(int, height, 10, 2, 32, "rows");
  };

  // One world's state: plain data, which is zero again at the start of every episode.
  int ball_x, ball_y, paddle_x;

  // What an agent sees and does.
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 3;
    spec.low = -1;
    spec.high = 1;
    spec.add_head(3);  // left, stay, right
    spec.steps_per_second = 10;
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    ball_x = random.below(p.width);
    paddle_x = p.width / 2;
  }

  void step(const Parameters& p, puffer::Step& step) {
    paddle_x = puffer::clamp(paddle_x + step.choice() - 1, 0, p.width - 1);
    ball_y += 1;
    if (ball_y >= p.height - 1) {
      step.reward(ball_x == paddle_x ? 1 : -1);
      step.end();
    }
  }

  // Write every feature, every time.
  void observe(const Parameters& p, int /*agent*/, float* out) const {
    out[0] = float(ball_x - paddle_x) / p.width;
    out[1] = float(ball_y) / p.height;
    out[2] = float(paddle_x) / p.width;
  }

  // Optional: metrics of a finished episode, which the dashboard and `puffer eval` average.
  void report(const Parameters&, int /*agent*/, puffer::Report& report) const {
    report.add("caught", ball_x == paddle_x);
  }

  // Optional: for --video and --render.
  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const float cell = 32;
    canvas.background(p.width * cell, p.height * cell, 0x101820);
    canvas.rectangle(paddle_x * cell, (p.height - 0.25f) * cell, cell, cell / 4, 0x4dd0e1);
    canvas.circle((ball_x + 0.5f) * cell, (ball_y + 0.4f) * cell, cell / 3, 0xffca45);
  }
};
