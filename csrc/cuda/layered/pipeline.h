// A block that works through many products. Its loaders keep a ring of stages filled, each 64 deep,
// and run on into the next product while two teams multiply and finish theirs.
//   PT_ROWS, PT_COLUMNS   the panels of a product that a team holds
//   PT_TURNS              1: the teams have their own products, and one multiplies while the other
//                         finishes. 0: they share one, twice as tall, which needs fewer loads
//   PT_PAIRED             whether blocks 2i and 2i + 1 have the same left factors, and each fetches
//                         half of them for both
//   PT_STAGES             of the ring
#pragma once

#include "cuda/kernel.h"
#include "cuda/layered/team.h"
#include "cuda/signals.h"

namespace pt {

constexpr int kRows = PT_ROWS, kColumns = PT_COLUMNS, kStages = PT_STAGES;
constexpr bool kTurns = PT_TURNS, kPaired = PT_PAIRED;
constexpr int kTeams = 2, kBlockThreads = (kTeams + 1) * kTeamThreads;
constexpr int kBlockRows = kTurns ? kRows : kTeams * kRows, kStagePanels = kBlockRows + kColumns;
constexpr int kColumnTiles = kColumns * kPanelTiles;

#if PT_PAIRED
#define PT_PIPELINE_KERNEL(...) \
  PT_RUN_KERNEL_WITH(__launch_bounds__(pt::kBlockThreads, 1) __cluster_dims__(2), __VA_ARGS__)
#else
#define PT_PIPELINE_KERNEL(...) \
  PT_RUN_KERNEL_WITH(__launch_bounds__(pt::kBlockThreads, 1), __VA_ARGS__)
#endif

// One side of a product: panels so far apart from line to line, and along the sum.
struct Lines {
  const u8* first;
  i64 line_step, depth_step;
  int count;  // any further lines repeat the last

  // kAcross says that lines are the matrix's columns.
  template <bool kAcross>
  PT_INLINE static Lines of(const Panels& matrix, int first, int count) {
    const i64 down = kPanelBytes, along = matrix.rows * kPanelBytes;
    const i64 line_step = kAcross ? along : down;
    return {matrix.data + first * line_step, line_step, kAcross ? down : along, count};
  }

  PT_INLINE const u8* panel(int line) const { return first + min(line, count - 1) * line_step; }
};

struct Factors {
  Lines left, right;
  int depth;
};

// Where an item lies among `rows` rows of them. Neighbours share their columns, through the cache,
// except that a pair shares its row.
struct Place {
  int row, column;

  PT_INLINE Place(u32 item, u32 rows) {
    constexpr u32 kWidth = kPaired ? 2 : 1;
    row = item / kWidth % rows, column = item / kWidth / rows * kWidth + item % kWidth;
  }
};

struct PipelineShared {
  u8 stages[kStages][kStagePanels][kPanelBytes];
  TeamShared teams[kTeams];
  Signal filled[kStages], emptied[kStages], turns[kTeams];
  int positions[kTeams];  // in the ring, where a team's turn begins
};
static_assert(sizeof(PipelineShared) <= PT_SHARED_BYTES);

// A stage, and the parity of the lap.
struct Position {
  int number = 0;

  PT_INLINE int stage() const { return number / 2; }
  PT_INLINE u32 parity() const { return number % 2; }
  PT_INLINE void advance() { number = stage() == kStages - 1 ? 1 - parity() : number + 2; }
};

class Loader {
 public:
  PT_INLINE explicit Loader(PipelineShared& shared) : shared_(shared) {}

  PT_INLINE void load(Factors factors) {
#pragma unroll 1
    for (int k = 0; k < factors.depth; ++k, position_.advance()) {
      Signal& filled = shared_.filled[position_.stage()];
      auto& stage = shared_.stages[position_.stage()];
      shared_.emptied[position_.stage()].await(1 - position_.parity());
      if constexpr (kHopper) filled.arrive_announcing(sizeof stage);
      PT_UNROLL
      for (int i = 0; i < kBlockRows; ++i) fetch<kPaired>(stage[i], factors.left.panel(i), filled);
      PT_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        fetch<false>(stage[kBlockRows + i], factors.right.panel(i), filled);
      }
      if constexpr (!kHopper) filled.arrive_after_copies();
      factors.left.first += factors.left.depth_step;
      factors.right.first += factors.right.depth_step;
    }
  }

 private:
  template <bool kForPair>
  PT_INLINE static void fetch(u8* to, const u8* from, Signal& filled) {
    if constexpr (kForPair) {
      const int own = blockIdx.x % 2 * (kPanelBytes / 2);
      filled.start_bulk_copy_to_pair(to + own, from + own, kPanelBytes / 2);
    } else if constexpr (kHopper) {
      filled.start_bulk_copy(to, from, kPanelBytes);
    } else {
      PT_UNROLL
      for (int part = 0; part < kPanelBytes; part += 16 * kTeamThreads) {
        const int own = part + 16 * ProductTeam::thread();
        start_copy<16>(to + own, from + own);
      }
    }
  }

  PipelineShared& shared_;
  Position position_;
};

struct Accumulators {
  Sums at[kRows][kColumnTiles];
};

class Multiplier : public ProductTeam {
 public:
  PT_INLINE Multiplier(PipelineShared& shared, int number)
      : ProductTeam(shared.teams[number], number), shared_(shared), number_(number) {}

  // Among the panels of the block's product.
  PT_INLINE int first_panel() const { return kTurns ? 0 : number_ * kRows; }

  // Adds the next product that is loaded for this team: left times the transpose of right.
  template <bool kLeftAcross, bool kRightAcross>
  PT_INLINE void multiply(Accumulators& sums, int depth) {
    take_turn();
    if constexpr (kHopper) {
      int last = 0;
      pin(sums);
#pragma unroll 1
      for (int k = 0; k < depth; ++k, position_.advance()) {
        shared_.filled[position_.stage()].await(position_.parity());
        start_stage<kLeftAcross, kRightAcross>(sums);
        await_mma_groups<1>();
        if (k > 0) release(last);
        last = position_.stage();
      }
      give_turn();
      await_mma_groups<0>();
      pin(sums);
      release(last);
    } else {
#pragma unroll 1
      for (int k = 0; k < depth; ++k, position_.advance()) {
        shared_.filled[position_.stage()].await(position_.parity());
        add_stage<kLeftAcross, kRightAcross>(sums);
        __syncwarp();
        release(position_.stage());
      }
      give_turn();
    }
  }

  PT_INLINE void pass() {
    take_turn();
    give_turn();
  }

 private:
  PT_INLINE void take_turn() {
    if constexpr (kTurns) {
      shared_.turns[number_].await((turns_++ + 1 - number_) % 2);
      // By the lane whose arrival will say that it has been read.
      position_.number = __shfl_sync(kWholeWarp, lane() ? 0 : shared_.positions[number_], 0);
    }
  }

  PT_INLINE void give_turn() {
    if constexpr (kTurns) {
      if (thread() == 0) shared_.positions[1 - number_] = position_.number;
      if (lane() == 0) shared_.turns[1 - number_].arrive();
    }
  }

  PT_INLINE void release(int stage) {
    if constexpr (kPaired) {
      if (lane() < 2) shared_.emptied[stage].arrive_in(lane());
    } else {
      if (lane() == 0) shared_.emptied[stage].arrive();
    }
  }

  template <bool kLeftAcross, bool kRightAcross>
  PT_INLINE void start_stage(Accumulators& sums) const {
    // Through a shuffle, which shows the compiler that the descriptors are the same in every lane.
    const auto address = [&](int panel) {
      const u32 own = (position_.stage() * kStagePanels + panel) * kPanelBytes;
      return __shfl_sync(kWholeWarp, shared_address(&shared_) + own, 0);
    };
    const u32 left = address(first_panel()), right = address(kBlockRows);
    const auto step = [](bool across) { return across ? kSide * kRowBytes : 2 * kSide; };
    open_mma_group();
    PT_UNROLL
    for (int i = 0; i < kPanelTiles * kRows; ++i) {
      const int k = i / kRows, row = i % kRows;
      group_mma<kColumnTiles, kLeftAcross, kRightAcross>(
          sums.at[row], describe_panels(left, row * kPanelBytes + k * step(kLeftAcross)),
          describe_panels(right, k * step(kRightAcross)), true);
    }
    close_mma_group();
  }

  template <bool kLeftAcross, bool kRightAcross>
  PT_INLINE void add_stage(Accumulators& sums) const {
    const auto& stage = shared_.stages[position_.stage()];
    PT_UNROLL
    for (int k = 0; k < kPanelTiles; ++k) {
      Tile lefts[kRows];
      PT_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const int offset = tile_offset<kLeftAcross>(warp() % kTeamWarps, k);
        lefts[row] = load_8x8s<kLeftAcross>(stage[first_panel() + row] + offset);
      }
      PT_UNROLL
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        const int offset = tile_offset<kRightAcross>(tile % kPanelTiles, k);
        const Tile right = load_8x8s<kRightAcross>(stage[kBlockRows + tile / kPanelTiles] + offset);
        PT_UNROLL
        for (int row = 0; row < kRows; ++row) multiply_add(sums.at[row][tile], lefts[row], right);
      }
    }
  }

  PT_INLINE static void pin(Accumulators& sums) {
    PT_UNROLL
    for (int i = 0; i < kRows * kColumnTiles * kOwn; ++i) {
      pin_register(sums.at[i / kOwn / kColumnTiles][i / kOwn % kColumnTiles][i % kOwn]);
    }
  }

  PipelineShared& shared_;
  int number_, turns_ = 0;
  Position position_;
};

// The whole kernel. A `job` has:
//   items(), parts()         each item is so many products, which one team takes in order
//   factors(item, part)      which, like `items`, reads nothing that the last kernel writes
//   work(item, multiplier)   which multiplies once for each part
//   is_beside_last()         whether it needs nothing of the last kernel's, and runs beside it
//   kLoaderRegisters         on Hopper, where the teams have all the others
template <class Job>
PT_INLINE void run_pipeline(const Job& job) {
  constexpr int kAtOnce = kTurns ? kTeams : 1, kBlocks = kPaired ? 2 : 1;
  PipelineShared& shared = *reinterpret_cast<PipelineShared*>(dynamic_shared());
  const int items = job.items(), grid = gridDim.x;
  if (int(blockIdx.x) >= items) return await_last_kernel();
  const auto begin = [&] { job.is_beside_last() ? admit_next_kernel() : follow_last_kernel(); };
  if (threadIdx.x == 0) {
    if (shared_address(&shared) % (8 * kRowBytes)) __trap();  // the swizzle goes by the address
    for (int i = 0; i < kStages; ++i) {
      shared.filled[i].prepare(kHopper ? 1 : kTeamThreads);
      shared.emptied[i].prepare(kBlocks * kTeams / kAtOnce * kTeamWarps);
    }
    for (Signal& turn : shared.turns) turn.prepare(kTeamWarps);
    shared.positions[0] = 0;
    if constexpr (kHopper) show_signals_to_copies();
  }
  if constexpr (kPaired) {
    sync_pair();
  } else {
    __syncthreads();
  }

  const int team = uniform_warp() / kTeamWarps;
  if (team == kTeams) {
    if constexpr (kHopper) give_up_registers<Job::kLoaderRegisters>();
    if (kHopper && ProductTeam::thread() != 0) return;
    Loader loader(shared);
    for (int first = blockIdx.x; first < items; first += kAtOnce * grid) {
#pragma unroll 1
      for (int i = 0; i < kAtOnce * job.parts(); ++i) {
        const int item = first + i % kAtOnce * grid;
        if (item >= items) continue;
        const Factors factors = job.factors(item, i / kAtOnce);
        if (item == int(blockIdx.x) && i == 0) begin();
        loader.load(factors);
      }
    }
  } else {
    if constexpr (kHopper) take_registers<(504 - Job::kLoaderRegisters) / kTeams>();
    Multiplier multiplier(shared, team);
    begin();
#pragma unroll 1
    for (int first = blockIdx.x; first < items; first += kAtOnce * grid) {
      const int item = first + team % kAtOnce * grid;
      if (item < items) {
        job.work(item, multiplier);
      } else {
        for (int part = 0; part < job.parts(); ++part) multiplier.pass();
      }
    }
    if (job.is_beside_last()) await_last_kernel();
    if constexpr (kPaired) sync_pair();  // the other block may still signal to this one
  }
}

}  // namespace pt
