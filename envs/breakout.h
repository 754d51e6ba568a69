// Breakout: clear two walls of bricks with six balls. The rules are those of PufferLib's Ocean.
//
// Lengths are pixels, y grows downward, a position is a top left corner, and a frame is 1/60 s.
// A GPU steps 32 worlds in lockstep, so every test of a collision hides behind a cheap one, and
// `standing` is indexed only in unrolled loops, which keeps it in registers. Every serve is one of
// two, so a good player's games repeat, and a last bit of rounding can move their mean length by
// 6%: hence the divisions by 60, and `product`.
#include "game/contract.h"

// A table in place of a shift lets any CPU vectorise `observe`.
struct ColumnBits {
  puffer::u32 bit[32] = {};
  constexpr ColumnBits() {
    for (int column = 0; column < 32; ++column) bit[column] = 1u << column;
  }
};
constexpr ColumnBits kColumns;

struct Game {
  static constexpr int version = 1;
  static constexpr int kMaxRows = 8, kMaxColumns = 32, kSpares = 5;
  static constexpr float kFramesPerSecond = 60, kBricksTop = 50;

  struct Parameters {
    PUFFER_PARAMETER(int, frameskip, 4, 1, 64, "frames that an action lasts");
    PUFFER_PARAMETER(float, width, 576, 64, 4096, "of the field, in pixels");
    PUFFER_PARAMETER(float, height, 330, 64, 4096, "of the field");
    PUFFER_PARAMETER(float, paddle_width, 62, 2, 4096, "halved once a ball hits the ceiling");
    PUFFER_PARAMETER(float, initial_paddle_width, 0, 0, 4096, "replaces paddle_width unless 0");
    PUFFER_PARAMETER(float, paddle_height, 8, 1, 256, "in pixels");
    PUFFER_PARAMETER(float, ball_width, 32, 1, 256, "in pixels");
    PUFFER_PARAMETER(float, ball_height, 32, 1, 256, "in pixels");
    PUFFER_PARAMETER(float, brick_width, 32, 1, 4096, "in pixels");
    PUFFER_PARAMETER(float, brick_height, 12, 1, 256, "in pixels");
    PUFFER_SIZE(brick_rows, 6, 1, kMaxRows, "rows in a wall");
    PUFFER_SIZE(brick_cols, 18, 1, kMaxColumns, "bricks in a row");
    PUFFER_PARAMETER(float, initial_ball_speed, 256, 1, 4096, "pixels a second");
    PUFFER_PARAMETER(float, max_ball_speed, 448, 1, 4096, "pixels a second");
    PUFFER_PARAMETER(float, paddle_speed, 620, 1, 8192, "pixels a second");
    PUFFER_SIZE(continuous, 0, 0, 1, "1 steers by a number from -1 (left) to 1");
    PUFFER_SIZE(num_agents, 1, 1, 1, "players in a game");
  };

  float paddle_x, paddle_width;
  float x, y, vx, vy;  // of the ball; velocities in pixels a frame
  float speed;         // pixels a second: reaches the ball at a serve or a paddle hit
  int in_play, hits, score, spares = kSpares, frames;
  puffer::u32 standing[kMaxRows];  // a bit for each column

  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 10 + p.brick_rows * p.brick_cols;
    spec.continuous = p.continuous;
    if (!p.continuous) spec.add_head(3);  // stay, left, right
    spec.steps_per_second = kFramesPerSecond / float(p.frameskip);
    spec.require(float(p.brick_cols) * p.brick_width <= p.width,
                 "brick_cols * brick_width must be at most width");
    spec.require(kBricksTop + float(p.brick_rows) * p.brick_height <= serve_y(p),
                 "the bricks reach down to the served ball: raise height, or lower brick_rows");
    spec.require(serve_y(p) + p.ball_height < paddle_y(p),
                 "the served ball reaches down to the paddle: raise height, or lower ball_height");
    spec.require(full_paddle(p) <= p.width && p.ball_width < p.width,
                 "paddle_width and ball_width must fit in width");
    spec.require(p.initial_ball_speed <= p.max_ball_speed,
                 "initial_ball_speed must be at most max_ball_speed");
    return spec;
  }

  PUFFER_INLINE void reset(const Parameters& p, puffer::Random&) {
    build_wall(p);
    await_serve(p);
  }

  PUFFER_INLINE void step(const Parameters& p, puffer::Step& step) {
    const int choice = p.continuous ? 0 : step.choice();
    const float push = p.continuous ? step.value() : float((choice == 2) - (choice == 1));
    const float slide = puffer::product(push, p.paddle_speed / kFramesPerSecond);
    const int before = score;
    for (int frame = 0; frame < p.frameskip && !over(p); ++frame) {
      play_frame(p, slide, step.random);
    }
    step.reward(float(score - before));
    if (over(p)) step.end();
  }

  PUFFER_INLINE void observe(const Parameters& p, int, float* out) const {
    const float per_width = 1 / p.width, per_height = 1 / p.height;
    out[0] = paddle_x * per_width;
    out[1] = paddle_y(p) * per_height;
    out[2] = x * per_width;
    out[3] = y * per_height;
    out[4] = vx * (1 / 512.f);
    out[5] = vy * (1 / 512.f);
    out[6] = in_play ? 0.2f : 0.f;
    out[7] = float(score) * (0.5f / float(wall_points(p)));
    out[8] = float(spares) * (1.f / kSpares);
    out[9] = paddle_width < full_paddle(p) ? 0.5f : 1.f;
    PUFFER_UNROLL
    for (int row = 0; row < p.brick_rows; ++row) {
      float* bricks = out + 10 + row * p.brick_cols;
      const puffer::u32 bits = standing[row];
      PUFFER_UNROLL
      for (int column = 0; column < p.brick_cols; ++column) {
        bricks[column] = bits & kColumns.bit[column] ? 0.f : 1.f;
      }
    }
  }

  PUFFER_INLINE void report(const Parameters&, int, puffer::Report& report) const {
    report.add("score", float(score));
    report.add("frames", float(frames));
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const puffer::u32 colors[] = {0xef5350, 0xff8a50, 0xffca45, 0x66bb6a, 0x29b6f6, 0x9575cd};
    canvas.background(p.width, p.height, 0x101820);
    for (int row = 0; row < p.brick_rows; ++row) {
      for (int column = 0; column < p.brick_cols; ++column) {
        if (!(standing[row] >> column & 1)) continue;
        canvas.rectangle(float(column) * p.brick_width + 1, row_top(p, row) + 1, p.brick_width - 2,
                         p.brick_height - 2, colors[row % 6]);
      }
    }
    canvas.rectangle(paddle_x, paddle_y(p), paddle_width, p.paddle_height, 0x4dd0e1);
    canvas.circle(x + p.ball_width / 2, y + p.ball_height / 2,
                  puffer::min(p.ball_width, p.ball_height) / 2, 0xf5f5f5);
    canvas.text(10, 12, 20, 0xf5f5f5, "Score ", score);
    canvas.text(p.width - 96, 12, 20, 0xf5f5f5, "Spares ", puffer::max(spares, 0));
  }

 private:
  // Faces in the order that breaks ties: a brick's side, then its top or bottom, brick by brick.
  // Even faces are upright.
  enum Face { kWall = 2 * kMaxRows * kMaxColumns, kCeiling, kPaddle = kCeiling + 2, kNone };

  struct Collision {
    int face = kNone;
    float time = 2, overlap = 0;
    float stop = 0;  // the ball's coordinate across the face, on contact

    PUFFER_INLINE void consider(int other, float its_time, float its_overlap, float its_stop) {
      const bool wins = its_time != time         ? its_time < time
                        : its_overlap != overlap ? its_overlap > overlap
                                                 : other < face;
      if (its_overlap > 0 && wins) *this = {other, its_time, its_overlap, its_stop};
    }
  };

  PUFFER_INLINE static float full_paddle(const Parameters& p) {
    return p.initial_paddle_width > 0 ? p.initial_paddle_width : p.paddle_width;
  }
  PUFFER_INLINE static float paddle_y(const Parameters& p) {
    return p.height - p.paddle_height - 10;
  }
  PUFFER_INLINE static float serve_y(const Parameters& p) { return p.height / 2 - 30; }
  PUFFER_INLINE static float row_top(const Parameters& p, int row) {
    return kBricksTop + float(row) * p.brick_height;
  }
  PUFFER_INLINE static int row_points(int row) { return row < 2 ? 7 : row < 4 ? 4 : 1; }
  PUFFER_INLINE static int wall_points(const Parameters& p) {
    const int rows = p.brick_rows;
    return p.brick_cols * (rows + 3 * puffer::min(rows, 4) + 3 * puffer::min(rows, 2));
  }
  PUFFER_INLINE static float overlap(float start, float length, float other, float its_length) {
    return puffer::min(start + length, other + its_length) - puffer::max(start, other);
  }

  PUFFER_INLINE bool over(const Parameters& p) const {
    return spares < 0 || score == 2 * wall_points(p);
  }

  PUFFER_INLINE void build_wall(const Parameters& p) {
    PUFFER_UNROLL
    for (int row = 0; row < p.brick_rows; ++row) standing[row] = ~0u >> (32 - p.brick_cols);
  }

  PUFFER_INLINE void await_serve(const Parameters& p) {
    paddle_width = full_paddle(p);
    paddle_x = (p.width - paddle_width) / 2;
    x = (p.width - p.ball_width) / 2;
    y = serve_y(p);
    vx = vy = 0;
    speed = p.initial_ball_speed;
    in_play = hits = 0;
  }

  PUFFER_INLINE void play_frame(const Parameters& p, float slide, puffer::Random& random) {
    ++frames;
    if (in_play) {
      paddle_x = puffer::clamp(paddle_x + slide, 0.f, p.width - paddle_width);
    } else {
      constexpr float kSine = 0.82298387f, kCosine = 0.56806475f;  // of π / 3.25
      vx = (random.bits() & 1 ? kSine : -kSine) * speed / kFramesPerSecond;
      vy = kCosine * speed / kFramesPerSecond;
      in_play = 1;
    }

    // A ball that starts a frame exactly on a wall slips through it, and this brings it back.
    const float nudge = 1.1f * p.max_ball_speed / kFramesPerSecond;
    x += x < 0 ? nudge : x > p.width ? -nudge : 0.f;
    y += y < 0 ? nudge : 0.f;

    Collision first;
    if (near_bricks(p)) {
      sweep_brick_sides(p, first);
      sweep_brick_ends(p, first);
    }
    sweep_frame_and_paddle(p, first);
    if (first.face == kNone) {
      x += vx;
      y += vy;
    } else if (first.face == kPaddle) {
      return_ball(p);
    } else {
      bounce(p, first);
    }

    if (y >= paddle_y(p) + p.paddle_height) {
      --spares;
      await_serve(p);
    }
  }

  // The columns that the span from `left` to `right` touches, or all but touches.
  PUFFER_INLINE static puffer::u32 columns_near(const Parameters& p, float left, float right) {
    constexpr float kSlack = 1e-3f, kLast = kMaxColumns - 1;
    const float per_brick = 1 / p.brick_width;
    const int from = int(puffer::clamp(left * per_brick - kSlack, 0.f, kLast));
    const int to = int(puffer::clamp(right * per_brick + kSlack, 0.f, kLast));
    return ~0u << from & ~0u >> (31 - to);
  }

  // Whether a brick stands in the box that the ball sweeps in this frame.
  PUFFER_INLINE bool near_bricks(const Parameters& p) const {
    constexpr float kSlack = 1e-2f;
    const float top = y + puffer::min(vy, 0.f) - kSlack;
    const float bottom = y + p.ball_height + puffer::max(vy, 0.f) + kSlack;
    if (top > row_top(p, p.brick_rows)) return false;
    puffer::u32 columns = 0;
    PUFFER_UNROLL
    for (int row = 0; row < p.brick_rows; ++row) {
      columns |= (row_top(p, row) <= bottom) & (row_top(p, row + 1) >= top) ? standing[row] : 0;
    }
    return columns &
           columns_near(p, x + puffer::min(vx, 0.f), x + p.ball_width + puffer::max(vx, 0.f));
  }

  // The first of the lines at origin + k * spacing that lies ahead of `edge`.
  PUFFER_INLINE static int next_line(float edge, int way, float origin, float spacing) {
    const int line = puffer::nearest((edge - origin) * (1 / spacing));
    return (origin + float(line) * spacing - edge) * float(way) > 0 ? line : line + way;
  }

  PUFFER_INLINE void sweep_brick_sides(const Parameters& p, Collision& first) const {
    const int way = vx > 0 ? 1 : -1;
    const float lead = vx > 0 ? p.ball_width : 0, edge = x + lead;
    for (int line = next_line(edge, way, 0, p.brick_width);; line += way) {
      const float at = float(line) * p.brick_width;
      if (puffer::abs(at - edge) > puffer::abs(vx)) return;
      const int column = vx > 0 ? line : line - 1;
      if (column < 0 || column >= p.brick_cols) continue;
      const float time = (at - edge) / vx, top = y + puffer::product(vy, time);
      int best = 0;
      float most = 0;
      PUFFER_UNROLL
      for (int row = 0; row < p.brick_rows; ++row) {
        const float shared = overlap(top, p.ball_height, row_top(p, row), p.brick_height);
        if ((standing[row] >> column & 1) & (shared > most)) best = row, most = shared;
      }
      first.consider(2 * (best * kMaxColumns + column), time, most, at - lead);
    }
  }

  PUFFER_INLINE void sweep_brick_ends(const Parameters& p, Collision& first) const {
    const int way = vy > 0 ? 1 : -1;
    const float lead = vy > 0 ? p.ball_height : 0, edge = y + lead;
    for (int line = next_line(edge, way, kBricksTop, p.brick_height);; line += way) {
      const float at = row_top(p, line);
      if (puffer::abs(at - edge) > puffer::abs(vy)) return;
      const int row = vy > 0 ? line : line - 1;
      puffer::u32 columns = 0;
      PUFFER_UNROLL
      for (int each = 0; each < p.brick_rows; ++each) columns |= each == row ? standing[each] : 0;
      const float time = (at - edge) / vy, left = x + puffer::product(vx, time);
      for (columns &= columns_near(p, left, left + p.ball_width); columns; columns &= columns - 1) {
        const int column = puffer::lowest_bit(columns);
        first.consider(2 * (row * kMaxColumns + column) + 1, time,
                       overlap(left, p.ball_width, float(column) * p.brick_width, p.brick_width),
                       at - lead);
      }
    }
  }

  // The one side wall that the ball flies toward, then the ceiling or the paddle.
  PUFFER_INLINE void sweep_frame_and_paddle(const Parameters& p, Collision& first) const {
    const float to_wall = vx > 0 ? p.width - (x + p.ball_width) : x;
    if ((to_wall > 0) & (to_wall <= puffer::abs(vx))) {
      const float time = to_wall / puffer::abs(vx);
      first.consider(kWall, time,
                     overlap(y + puffer::product(vy, time), p.ball_height, 0, p.height),
                     vx > 0 ? p.width - p.ball_width : 0);
    }
    const bool falls = vy > 0;
    const float to_face = falls ? paddle_y(p) - (y + p.ball_height) : y;
    if ((to_face > 0) & (to_face <= puffer::abs(vy))) {
      const float time = to_face / puffer::abs(vy);
      const float shared = overlap(x + puffer::product(vx, time), p.ball_width,
                                   falls ? paddle_x : 0, falls ? paddle_width : p.width);
      first.consider(falls ? kPaddle : kCeiling, time, shared, 0);
    }
  }

  PUFFER_INLINE void bounce(const Parameters& p, const Collision& hit) {
    const bool upright = hit.face % 2 == 0;
    x = upright ? hit.stop : x + puffer::product(vx, hit.time);
    y = upright ? y + puffer::product(vy, hit.time) : hit.stop;
    vx = upright ? -vx : vx;
    vy = upright ? vy : -vy;
    if (hit.face == kCeiling) paddle_width = full_paddle(p) / 2;
    if (hit.face >= kWall) return;

    const int row = hit.face / (2 * kMaxColumns);
    const puffer::u32 brick = 1u << (hit.face / 2 % kMaxColumns);
    PUFFER_UNROLL
    for (int each = 0; each < p.brick_rows; ++each) standing[each] &= each == row ? ~brick : ~0u;
    score += row_points(row);
    if (row < 3) speed = p.max_ball_speed;
  }

  PUFFER_INLINE void return_ball(const Parameters& p) {
    const float along = (x + p.ball_width / 2 - paddle_x) / paddle_width;
    const puffer::SinCos aim = puffer::sincos(puffer::product(along - 0.5f, puffer::pi / 2));
    vx = aim.sin * speed / kFramesPerSecond;
    vy = -aim.cos * speed / kFramesPerSecond;
    if (++hits % 4 == 0) speed = puffer::min(speed + 64, p.max_ball_speed);
    if (score == wall_points(p)) build_wall(p);
  }
};
