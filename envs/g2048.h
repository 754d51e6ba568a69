// 2048: slide the tiles of a 4 × 4 board; two alike merge, and pay what they then show.
//
// A move that would change nothing is masked, and is a wasted step if it is played anyway. The game
// ends when no move is left. Tiles of 32,768 do not merge.
#include "game/contract.h"

struct Game {
  static constexpr int version = 1;
  static constexpr int kKinds = 12;  // that `observe` tells apart: empty, 2, 4, ..., 2048 or more
  using u32 = puffer::u32;
  using u64 = puffer::u64;
  enum Move { kUp, kRight, kDown, kLeft };

  struct Parameters {
    PUFFER_PARAMETER(float, four_chance, 0.1f, 0, 1, "that a new tile is a 4 and not a 2");
  };

  u64 board;  // 4 bits a cell, row by row from the lowest: 0 if empty, else log2 of the tile
  puffer::i64 score;

  // Each cell's kind, one-hot. Then, for each two cells side by side and each two above one
  // another: whether they can merge, and the sign of the first minus the second.
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 16 * kKinds + 2 * 24;
    spec.low = -1;
    spec.high = 1;
    spec.add_head(4);
    spec.steps_per_second = 15;
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    add_tile(p, random);
    add_tile(p, random);
  }

  void step(const Parameters& p, puffer::Step& step) {
    const int move = step.choice();
    const bool upright = move == kUp || move == kDown, backward = move == kRight || move == kDown;
    // Every move is a slide to the left, on a board that is turned before and turned back after.
    u64 turned = upright ? transposed(board) : board, slid = 0;
    turned = backward ? mirrored(turned) : turned;
    int points = 0;
    PUFFER_UNROLL
    for (int row = 0; row < 4; ++row) {
      slid |= u64(slide_left(u32(turned >> 16 * row), points)) << 16 * row;
    }
    if (slid == turned) return;
    slid = backward ? mirrored(slid) : slid;
    board = upright ? transposed(slid) : slid;
    score += points;
    step.reward(float(points));
    add_tile(p, step.random);
    if (!legal_moves()) step.end();
  }

  void observe(const Parameters&, int, float* out) const {
    PUFFER_UNROLL
    for (int i = 0; i < 16 * kKinds; ++i) out[i] = 0;
    float* pair = out + 16 * kKinds;
    PUFFER_UNROLL
    for (int cell = 0; cell < 16; ++cell) {
      out[cell * kKinds + puffer::min(tile(cell), kKinds - 1)] = 1;
      if (cell % 4 < 3) pair = compare(tile(cell), tile(cell + 1), pair);
      if (cell < 12) pair = compare(tile(cell), tile(cell + 4), pair);
    }
  }

  void mask(const Parameters&, int, bool* legal) const {
    const int moves = legal_moves();
    for (int move = 0; move < 4; ++move) legal[move] = moves >> move & 1;
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    int best = 0;
    for (int cell = 0; cell < 16; ++cell) best = puffer::max(best, tile(cell));
    report.add("score", float(score));
    report.add("max_tile", float(1 << best));
    report.add("reached_2048", best >= 11);
  }

  void draw(const Parameters&, puffer::Canvas& canvas) const {
    const u32 colors[kKinds] = {0x1f2c36, 0xcfd8dc, 0xb2ebf2, 0x4dd0e1, 0x29b6f6, 0x9fa8da,
                                0xce93d8, 0xf48fb1, 0xef7370, 0xff8a50, 0xffca45, 0x81d684};
    canvas.background(328, 368, 0x101820);
    canvas.text(10, 10, 22, 0xf5f5f5, "Score ", int(score));
    for (int cell = 0; cell < 16; ++cell) {
      const float left = float(8 + cell % 4 * 80), top = float(48 + cell / 4 * 80);
      canvas.rectangle(left, top, 72, 72, colors[puffer::min(tile(cell), kKinds - 1)]);
      if (!tile(cell)) continue;
      canvas.number(left + 36, top + 36, tile(cell) < 10 ? 32 : 23, 0x101820, 1 << tile(cell));
    }
  }

 private:
  static constexpr u64 kCells = 0x1111111111111111ull;  // the lowest bit of each

  int tile(int cell) const { return int(board >> 4 * cell & 15); }
  static u64 nonzero(u64 cells) { return (cells | cells >> 1 | cells >> 2 | cells >> 3) & kCells; }

  static float* compare(int first, int second, float* out) {
    out[0] = first == second && first ? 1.f : 0.f;
    out[1] = first > second ? 1.f : first < second ? -1.f : 0.f;
    return out + 2;
  }

  // Trades the bits of `lower` for those `distance` above them.
  static u64 swapped(u64 cells, u64 lower, int distance) {
    const u64 differing = (cells ^ cells >> distance) & lower;
    return cells ^ differing ^ differing << distance;
  }
  static u64 mirrored(u64 cells) {
    return swapped(swapped(cells, 0x0f0f0f0f0f0f0f0full, 4), 0x00ff00ff00ff00ffull, 8);
  }
  static u64 transposed(u64 cells) {
    return swapped(swapped(cells, 0x0000f0f00000f0f0ull, 12), 0x00000000ff00ff00ull, 24);
  }

  static u32 slide_left(u32 row, int& points) {
    u32 slid = 0, last = 0;  // `last` is the tile before, while it can still merge
    int filled = 0;          // bits of `slid`
    PUFFER_UNROLL
    for (int column = 0; column < 4; ++column) {
      const u32 tile = row >> 4 * column & 15;
      if (!tile) continue;
      const bool merges = tile == last && tile < 15;
      slid += merges ? 1u << (filled - 4) : tile << filled;
      points += merges ? 2 << tile : 0;
      filled += merges ? 0 : 4;
      last = merges ? 0 : tile;
    }
    return slid;
  }

  // A bit for each Move.
  int legal_moves() const {
    const u64 full = nonzero(board), mergeable = full & nonzero(~board);
    const auto along = [&](int distance, u64 firsts, Move back, Move forth) {
      const u64 merges = mergeable & ~nonzero(board ^ board >> distance), next = full >> distance;
      return bool((merges | (~full & next)) & firsts) << back |
             bool((merges | (full & ~next)) & firsts) << forth;
    };
    return along(4, 0x0111011101110111ull, kLeft, kRight) | along(16, kCells >> 16, kUp, kDown);
  }

  void add_tile(const Parameters& p, puffer::Random& random) {
    const int place = random.one_of(kCells & ~nonzero(board));
    board |= u64(random.chance(p.four_chance) ? 2 : 1) << place;
  }
};
