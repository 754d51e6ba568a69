// Products of matrices in panels, each with the work that follows it done on its sums.
//   PT_ENDING                        that work
//   PT_LEFT_ACROSS, PT_RIGHT_ACROSS  whether a factor is transposed, in left times rightᵀ
//   PT_LISTED                        whether the kernel takes a list of items of several products
//   PT_PARTS                         of a column's squares or pull
// Example constants: PT_ENDING=kPulled PT_LEFT_ACROSS=1 PT_RIGHT_ACROSS=1 PT_LISTED=0 PT_PARTS=2
//   PT_HOPPER=0 PT_ROWS=1 PT_COLUMNS=2 PT_TURNS=0 PT_PAIRED=0 PT_STAGES=2 PT_SHARED_BYTES=101376
// Example constants: PT_ENDING=kGram PT_LEFT_ACROSS=1 PT_RIGHT_ACROSS=1 PT_LISTED=1 PT_PARTS=0
//   PT_HOPPER=0 PT_ROWS=1 PT_COLUMNS=1 PT_TURNS=1 PT_PAIRED=0 PT_STAGES=4 PT_SHARED_BYTES=101376
#include "cuda/layered/norm.h"
#include "cuda/layered/pipeline.h"
#include "optimizer.h"

namespace pt {

// With p the product, a and b the addends, and r and k as in layered/norm.h.
enum Ending {
  kPlain,       // p
  kMeasured,    // p, and its squares
  kResidual,    // a + p, and its squares
  kRelu,        // a + relu(r p), and its squares
  kReluBack,    // r a where p > 0, and the pull
  kPulled,      // a + p - k b
  kHeads,       // p as float32, with a row of `outputs` for each column
  kGram,        // the three products of a Newton-Schulz step
  kPolynomial,  //
  kOrthogonal,  //
};

constexpr Ending kEnding = PT_ENDING;
constexpr bool kLeftAcross = PT_LEFT_ACROSS, kRightAcross = PT_RIGHT_ACROSS;
constexpr bool kNormed = kEnding == kRelu || kEnding == kReluBack;
constexpr bool kNoted = kNormed || kEnding == kPulled;
constexpr bool kSummed = kEnding == kMeasured || kEnding == kResidual || kNormed;
constexpr bool kShrunk = kEnding == kGram || kEnding == kOrthogonal;
constexpr int kAddends = kEnding == kPulled                                   ? 2
                         : kNormed || kEnding == kResidual || kEnding > kGram ? 1
                                                                              : 0;

// Packed in puffer_train/engines/layered/products.py. Sizes count panels.
struct Problem {
  Panels left, right;
  u8* out;
  const u8* addends[2];  // laid out as `out` is, and the first may be the same memory
  i64 rows, columns, depth;
  i64 splits;     // of the sum, whose shares lie one after another in `out`
  i64 backwards;  // so as to begin with what the last kernel left in the cache
  // The squares or pulls of the columns. For Muon, those of a matrix's panels, in the first step.
  const float* given;
  i64 parts;
  float* sums;
  // Null, or how many of the agents count. They are the rows of a plain product, else the columns.
  const i64* needed;
  i64 width, outputs, step;
  i64 beside_last;
};

// A problem's items, and one of them.
struct Tiling {
  const Problem& problem;
  int rows, columns;  // of items

  PT_INLINE explicit Tiling(const Problem& p) : problem(p) {
    const auto cut = [&](i64 panels, bool are_agents) {
      return int(!PT_LISTED && are_agents && p.needed
                     ? min(panels, (__ldcg(p.needed) + kPanel - 1) / kPanel)
                     : panels);
    };
    rows = (cut(p.rows, kEnding == kPlain) + kBlockRows - 1) / kBlockRows;
    columns = (cut(p.columns, kEnding != kPlain) + kColumns - 1) / kColumns;
  }

  PT_INLINE int items() const { return rows * columns * int(problem.splits); }
};

struct Item {
  const Problem& problem;
  int row, column, split, depth;

  PT_INLINE Item(const Tiling& tiling, int number) : problem(tiling.problem) {
    const int splits = int(problem.splits);
    const Place place(problem.backwards ? tiling.items() - 1 - number : number, tiling.rows);
    row = place.row * kBlockRows, column = place.column % tiling.columns * kColumns;
    split = place.column / tiling.columns;
    depth = (int(problem.depth) - split + splits - 1) / splits;
  }

  // The splits take the sum's panels in turn, so that all of them move through memory together.
  PT_INLINE Factors factors() const {
    Factors both{Lines::of<kLeftAcross>(problem.left, row, int(problem.rows) - row),
                 Lines::of<kRightAcross>(problem.right, column, int(problem.columns) - column),
                 depth};
    const bool reversed = problem.backwards && problem.splits > 1;
    const auto take_share = [&](Lines& side) {
      side.first += (reversed ? problem.depth - 1 - split : split) * side.depth_step;
      side.depth_step *= reversed ? -problem.splits : problem.splits;
    };
    take_share(both.left);
    take_share(both.right);
    return both;
  }
};

// One team's part of an item.
class Work {
 public:
  PT_INLINE Work(const Item& item, Multiplier& team)
      : p_(item.problem), item_(item), team_(team), row_(item.row + team.first_panel()) {}

  PT_INLINE void run() {
    PendingSum<PT_PARTS> pending[kOwnColumns];
    PT_UNROLL
    for (int i = 0; kNoted && i < kOwnColumns; ++i) pending[i].start(p_.given, own_column(i));
    PT_UNROLL
    for (int i = 0; i < kAhead; ++i) fetch(i);
    if (kShrunk && p_.step == 0) find_shrink();
    Accumulators sums;
    team_.multiply<kLeftAcross, kRightAcross>(sums, item_.depth);
    if constexpr (kNoted) share_notes(pending);

    PT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      ColumnAdder<kColumns> adder;
      PT_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const Sums* const tiles = sums.at[row] + column * kPanelTiles;
        if constexpr (kEnding == kHeads) {
          if (exists(row, column)) scatter(row, column, tiles);
        } else {
          finish(row, column, tiles, adder);
        }
      }
      if constexpr (kSummed) write_sums(row, adder);
    }
  }

 private:
  static constexpr int kBands = kRows * kColumns, kOwnColumns = (kColumns + 1) / 2;
  static constexpr int kAhead = kBands > 1 && (kHopper ? kBands : 2 * kBands) <= 4 ? 2 : 1;

  PT_INLINE bool exists(int row, int column) const {
    return row_ + row < p_.rows && item_.column + column < p_.columns;
  }

  // Of a panel, or of the nearest one that exists.
  PT_INLINE i64 offset(int row, int column) const {
    const int rows = int(p_.rows), columns = int(p_.columns);
    const int line = item_.split * columns + min(item_.column + column, columns - 1);
    return (i64(line) * rows + min(row_ + row, rows - 1)) * kPanelBytes;
  }

  PT_INLINE u32 own_column(int i) const {
    const int column = item_.column * kPanel + team_.thread() + i * kTeamThreads;
    return min(column, int(p_.columns) * kPanel - 1);
  }

  PT_INLINE void fetch(int band) {
    PT_UNROLL
    for (int i = 0; i < kAddends; ++i) {
      ahead_[band % kAhead][i] =
          Band::load(p_.addends[i] + offset(band / kColumns, band % kColumns));
    }
  }

  PT_INLINE void find_shrink() {
    float squares = 0;
#pragma unroll 4
    for (int i = lane(); i < p_.parts; i += kWarp) squares += p_.given[i];
    shrink_ = muon_shrink(warp_sum(squares));
  }

  PT_INLINE void share_notes(const PendingSum<PT_PARTS>* pending) {
    team_.sync();
    PT_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      notes_[i] = kNormed ? inverse_rms(pending[i].total(), 1.0f / p_.width) : pending[i].total();
      team_.note(team_.thread() + i * kTeamThreads, notes_[i]);
    }
    team_.sync();
  }

  PT_INLINE float ending(float p, float a, float b, float note) const {
    if (kEnding == kResidual) return a + p;
    if (kEnding == kRelu) return a + maximum(p * note, 0.0f);
    if (kEnding == kReluBack) return p > 0.0f ? a * note : 0.0f;
    if (kEnding == kPulled) return a + p - note * b;
    if (kEnding == kGram) return p * (shrink_ * shrink_);
    if (kEnding == kPolynomial) return factors_.b * a + factors_.c * p;
    if (kEnding == kOrthogonal) return shrink_ * (factors_.a * a + p);
    return p;
  }

  PT_INLINE void finish(int row, int column, const Sums* tiles, ColumnAdder<kColumns>& adder) {
    const int band = row * kColumns + column;
    PT_UNROLL
    for (int i = 0; i < kAddends; ++i) team_.desk(i).put(ahead_[band % kAhead][i]);
    if (band + kAhead < kBands) fetch(band + kAhead);
    PT_UNROLL
    for (int tile = 0; tile < kPanelTiles; ++tile) {
      const Sums a = kAddends > 0 ? widened(team_.desk(0).get(tile)) : Sums{};
      const Sums b = kAddends > 1 ? widened(team_.desk(1).get(tile)) : Sums{};
      const Slots notes = kNoted ? team_.notes(column * kPanelTiles + tile) : Slots{};
      Sums y;
      Slots dots{};
      PT_UNROLL
      for (int e = 0; e < kOwn; ++e) {
        y[e] = ending(tiles[tile][e], a[e], b[e], notes[column_slot(e)]);
        dots.at[column_slot(e)] += y[e] * tiles[tile][e];
      }
      const Tile stored = rounded(y);
      team_.desk().set(tile, stored);
      if constexpr (kSummed) {
        const Slots sums = kEnding == kReluBack ? dots : column_squares(stored);
        adder.add(column * kPanelTiles + tile, sums, tile % 2);
      }
    }
    if (exists(row, column)) team_.desk().send(p_.out + offset(row, column));
  }

  PT_INLINE void write_sums(int row, const ColumnAdder<kColumns>& adder) const {
    __syncwarp();
    team_.finish(adder, [&](int i, float sum) {
      if (!exists(row, (team_.thread() + i * kTeamThreads) / kPanel)) return;
      part_of(p_.sums, u32(p_.rows), own_column(i), row_ + row) =
          kEnding == kReluBack ? norm_pull(sum, notes_[i], 1.0f / p_.width) : sum;
    });
  }

  PT_INLINE void scatter(int row, int column, const Sums* tiles) const {
    const int top = (row_ + row) * kPanel + team_.first_row(), outputs = int(p_.outputs);
    if (top >= outputs) return;
    float* const first =
        reinterpret_cast<float*>(p_.out) + i64(item_.column + column) * kPanel * outputs + top;
    PT_UNROLL
    for (int i = 0; i < kPanelTiles * kOwn; ++i) {
      const int tile = i / kOwn, e = i % kOwn;
      if (top + row_of(e) < outputs) {
        first[(tile * kSide + column_of(e)) * outputs + row_of(e)] = tiles[tile][e];
      }
    }
  }

  const Problem p_;
  const Item& item_;
  Multiplier& team_;
  const int row_;
  const NewtonSchulz factors_ = newton_schulz(int(p_.step));
  Band ahead_[kAhead][kAddends + !kAddends];
  float notes_[kOwnColumns], shrink_ = 1.0f;
};

struct Listed {
  Problem problem;
  i64 number;  // among the problem's items
};

struct Job {
  static constexpr int kLoaderRegisters = 40;
#if PT_LISTED
  const Listed* list;
  int count;

  PT_INLINE int items() const { return count; }
  PT_INLINE Item item(int number) const {
    return {Tiling(list[number].problem), int(list[number].number)};
  }
  PT_INLINE static bool is_beside_last() { return false; }
#else
  const Problem& problem;

  PT_INLINE int items() const { return Tiling(problem).items(); }
  PT_INLINE Item item(int number) const { return {Tiling(problem), number}; }
  PT_INLINE bool is_beside_last() const { return problem.beside_last; }
#endif

  PT_INLINE static int parts() { return 1; }
  PT_INLINE Factors factors(int number, int) const { return item(number).factors(); }
  PT_INLINE void work(int number, Multiplier& team) const { Work(item(number), team).run(); }
};

}  // namespace pt

#if PT_LISTED
PT_PIPELINE_KERNEL(layered_product, const pt::Listed* list, pt::i64 count) {
  pt::run_pipeline(pt::Job{list, int(count)});
}
#else
PT_PIPELINE_KERNEL(layered_product, pt::Problem problem) { pt::run_pipeline(pt::Job{problem}); }
#endif
