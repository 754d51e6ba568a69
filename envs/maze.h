// Maze: find the one gap in the outer wall of a new maze, through a small window on it.
//
// Rooms lie at odd coordinates, and exactly one path joins any two. The start is a random room.
// Getting out pays 1.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int kMaxSize = 31;

  struct Parameters {
    PUFFER_SIZE(size, 15, 5, kMaxSize, "tiles along a side, walls included; odd");
    PUFFER_SIZE(window, 5, 3, 15, "tiles along a side of the view; odd");
    PUFFER_PARAMETER(int, max_steps, 300, 1, 1000000, "the time limit");
  };

  puffer::u32 open[kMaxSize];  // by row: a bit for each tile that is no wall
  int x, y, exit_x, exit_y;
  int last_move = -1;  // the last that no wall stopped

  // The window's walls, row by row; then its exit; then the last move, one-hot.
  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 2 * p.window * p.window + 4;
    spec.low = 0;
    spec.high = 1;
    spec.add_head(4);  // up, right, down, left
    spec.time_limit = p.max_steps;
    spec.steps_per_second = 15;
    spec.require(p.size % 2 && p.window % 2, "size and window must be odd");
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    x = random_room(p, random);
    y = random_room(p, random);
    dig(p, random, random_room(p, random));
    const int side = random.below(4), along = random_room(p, random);
    const int across = side & 2 ? p.size - 1 : 0;
    exit_x = side & 1 ? across : along;
    exit_y = side & 1 ? along : across;
    open[exit_y] |= 1u << exit_x;
  }

  void step(const Parameters&, puffer::Step& step) {
    const int move = step.choice();
    if (!is_open(x + dx(move), y + dy(move))) return;
    x += dx(move);
    y += dy(move);
    last_move = move;
    if (escaped()) {
      step.reward(1);
      step.end();
    }
  }

  // What lies outside the maze looks like wall.
  void observe(const Parameters& p, int, float* out) const {
    const int reach = p.window / 2, tiles = p.window * p.window;
    PUFFER_UNROLL
    for (int row = 0; row < p.window; ++row) {
      const int tile_y = y + row - reach;
      const puffer::u64 whole_row = tile_y >= 0 && tile_y < p.size ? open[tile_y] : 0;
      const puffer::u32 seen = puffer::u32(whole_row << reach >> x);
      PUFFER_UNROLL
      for (int column = 0; column < p.window; ++column) {
        out[row * p.window + column] = seen >> column & 1 ? 0.f : 1.f;
        out[tiles + row * p.window + column] = 0;
      }
    }
    if (puffer::abs(exit_x - x) <= reach && puffer::abs(exit_y - y) <= reach) {
      out[tiles + (exit_y - y + reach) * p.window + exit_x - x + reach] = 1;
    }
    for (int move = 0; move < 4; ++move) out[2 * tiles + move] = move == last_move;
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("escaped", escaped());
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const float tile = float(360 / p.size);
    canvas.background(tile * float(p.size), tile * float(p.size), 0x101820);
    for (int row = 0; row < p.size; ++row) {
      for (int column = 0; column < p.size; ++column) {
        const bool seen =
            puffer::max(puffer::abs(column - x), puffer::abs(row - y)) <= p.window / 2;
        const puffer::u32 floor = seen ? 0x263844 : 0x101820, wall = seen ? 0x90a4ae : 0x455a64;
        canvas.rectangle(float(column) * tile, float(row) * tile, tile, tile,
                         is_open(column, row) ? floor : wall);
      }
    }
    canvas.rectangle(float(exit_x) * tile, float(exit_y) * tile, tile, tile, 0x66bb6a);
    canvas.circle((float(x) + 0.5f) * tile, (float(y) + 0.5f) * tile, 0.38f * tile, 0xffca45);
  }

 private:
  static int dx(int move) { return (move == 1) - (move == 3); }
  static int dy(int move) { return (move == 2) - (move == 0); }
  static int random_room(const Parameters& p, puffer::Random& random) {
    return 1 + 2 * random.below(p.size / 2);
  }

  bool is_open(int column, int row) const { return open[row] >> column & 1; }
  bool escaped() const { return x == exit_x && y == exit_y; }

  // A depth-first walk from a room of the top row, which backs up when no new room is beside it.
  void dig(const Parameters& p, puffer::Random& random, int column) {
    puffer::u8 trail[(kMaxSize / 2) * (kMaxSize / 2)];  // the moves that led here
    int row = 1, depth = 0;
    open[row] = 1u << column;
    for (int unvisited = (p.size / 2) * (p.size / 2) - 1; unvisited;) {
      puffer::u32 moves = (row > 1 && !is_open(column, row - 2)) |
                          (column < p.size - 2 && !is_open(column + 2, row)) << 1 |
                          (row < p.size - 2 && !is_open(column, row + 2)) << 2 |
                          (column > 1 && !is_open(column - 2, row)) << 3;
      const int move = moves ? random.one_of(moves) : trail[--depth] ^ 2;
      if (moves) trail[depth++] = puffer::u8(move), --unvisited;
      for (int tile = 0; tile < 2; ++tile) {
        column += dx(move);
        row += dy(move);
        open[row] |= 1u << column;
      }
    }
  }
};
