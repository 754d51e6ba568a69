// Plays one world of a game: seeding, resets, time limits, totals and faults. The CPU library, the
// CUDA kernels and the fused engines all step games through it.
#pragma once

#ifndef __CUDACC__
#include <new>
#endif

#include "contract.h"
#include "schema.h"

namespace pt {

// What a game may leave out.
#define PT_DETECT(trait, member)                                        \
  template <class Game, class = void>                                   \
  struct trait {                                                        \
    static constexpr bool value = false;                                \
  };                                                                    \
  template <class Game>                                                 \
  struct trait<Game, decltype(void(sizeof(decltype(&Game::member))))> { \
    static constexpr bool value = true;                                 \
  }
PT_DETECT(HasMask, mask);
PT_DETECT(HasReport, report);
PT_DETECT(HasDraw, draw);
PT_DETECT(HasMaxAgents, max_agents);
PT_DETECT(Raises, pt_raises);
#undef PT_DETECT

template <class Game>
constexpr int max_agents_of() {
  if constexpr (HasMaxAgents<Game>::value) {
    return Game::max_agents;
  } else {
    return 1;
  }
}

// All that a world is: plain data, in whole 8-byte words. A checkpoint holds these bytes.
template <class Game>
struct World {
  static_assert(Game::version == 1, "this release knows version 1 of the game contract");
  static_assert(__is_trivially_copyable(Game), "a game must be plain data");
  static_assert(alignof(Game) <= 8, "a game's members may be aligned to at most 8 bytes");
  static constexpr int kAgents = max_agents_of<Game>();
  static_assert(kAgents >= 1 && kAgents <= kMaxAgents, "max_agents must be 1 to 64");

  puffer::Random random;
  u64 age;       // steps since the start of the run
  u64 alive;     // a bit for each agent whose episode goes on: its row is valid
  u32 steps;     // of this episode
  u32 episodes;  // finished; counted no further than the quota
  double returns[kAgents];
  Game game;
};

// Mirrored in puffer_train/games/interface.py. A limit of 0 is off.
struct Limits {
  i32 max_episode_steps, episode_quota, metrics;
  u32 metric_signature;  // of their names, which `report` is then held to on the host
};

// What all worlds share: data, so that changing it compiles nothing.
template <class Game>
struct Setup {
  Limits limits;
  typename Game::Parameters parameters;
};

// A bit for each agent. No agent has both.
struct Endings {
  u64 terminated, truncated;
};

// What a game's `step` gives beside the new world.
template <int kAgents>
struct Outcome {
  u64 alive;
  float paid[kAgents];
  int raised;  // see `Raised`
};

// The earliest fault of a run is one word, lowered from kNoFault, that the host reads when it
// likes.
enum class Fault {
  kRaised,
  kLongObservation,
  kLongMask,
  kUnwritten,
  kReward,
  kMask,
  kObservation,
  kReport
};
constexpr u64 kNoFault = ~u64(0) >> 1;

// `index` is that of the feature, or of the head with no legal action. For a row that was overrun,
// it is the count of elements too many, or 0 for a write before the row.
PT_INLINE void record_fault(u64* first, Fault fault, u64 age, int index) {
  const u64 word = age << 23 | u64(fault) << 20 | u64(index);
#ifdef __CUDACC__
  atomicMin(first, word);
#else
  u64 seen = __atomic_load_n(first, __ATOMIC_RELAXED);
  while (word < seen && !__atomic_compare_exchange_n(first, &seen, word, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
#endif
}

PT_INLINE bool is_fault(float x) { return (float_bits(x) & 0x7f800000u) == 0x7f800000u; }

PT_INLINE void check_features(u64* fault, const float* row, int features, u64 age) {
  u32 any = 0;  // with no early exit, so that the loop is vectorised
  for (int i = 0; i < features; ++i) any |= is_fault(row[i]) ? ~0u : 0u;
  for (int i = 0; any && i < features; ++i) {
    if (is_fault(row[i])) return record_fault(fault, Fault::kObservation, age, i);
  }
}

PT_INLINE void add_episode(double* totals, double total, double steps, bool unfinished) {
  add_to_total(totals + kEpisodes, 1);
  add_to_total(totals + kEpisodeReturn, total);
  add_to_total(totals + kEpisodeReturnSquared, total * total);
  add_to_total(totals + kEpisodeLength, steps);
  if (unfinished) add_to_total(totals + kUnfinished, 1);
}

// What the methods of a game that was translated from Python return: 0, or the place at which
// Python would have raised an exception.
struct Raised {
  int site;
};

// Calls one of a game's methods, at the world's step `age`.
#define PT_PLAY(age, call)                                               \
  if constexpr (Raises<Game>::value) {                                   \
    const int site = (call).site;                                        \
    if (site && fault_) record_fault(fault_, Fault::kRaised, age, site); \
  } else {                                                               \
    call;                                                                \
  }

// What a game did wrong to a row.
struct RowAudit {
  int excess = 0;      // elements written past its end; -1 for a write before its start
  int unwritten = -1;  // the first feature left out
};

// The `Guard` of bundled games and of a GPU, which costs nothing. guard.h has the other.
struct Unguarded {
  PT_INLINE void beat() const {}
  template <class T>
  PT_INLINE T* lend(T* row, int) const {
    return row;
  }
  template <class T>
  PT_INLINE RowAudit take_back(T*, int) const {
    return {};
  }
};

// A larger world is never copied: a stack has no room for it, and a GPU would set the room aside
// for every thread that it can hold.
constexpr int kLargestCopiedWorld = 4096;

// Every `Rows` starts at the world's first agent, and may point to any kind of memory. The runner
// records faulty rewards and masks. Features are left to its caller, which can test many at once.
template <class Game, class Guard = Unguarded>
class Runner {
 public:
  using Parameters = typename Game::Parameters;
  static constexpr int kAgents = World<Game>::kAgents;

  PT_INLINE Runner(const Setup<Game>& setup, u64* fault)
      : limits_(setup.limits), p_(setup.parameters), spec_(Game::spec(p_)), fault_(fault) {}

  PT_INLINE int agents() const { return kAgents == 1 ? 1 : spec_.agents; }
  PT_INLINE void beat() const { guard_.beat(); }
  PT_INLINE int features() const { return spec_.features; }

  // `index` is the world's among those of all processes. The world's bytes must be zero.
  PT_INLINE void start(World<Game>& world, u64 seed, u64 index) const {
    constexpr u64 kWorldStream = 0x776f726c64ull << 24;  // far from any step of the actions' draws
    const RandomBits bits = philox(seed, index | kWorldStream, kWorldStream);
    world.random.state = u64(bits.word[0]) << 32 | bits.word[1];
    restart(world);
  }

  PT_INLINE void restart(World<Game>& world) const {
    world.alive = ~u64(0) >> (64 - agents());
    world.steps = 0;
    for (int agent = 0; agent < kAgents; ++agent) world.returns[agent] = 0;
    if constexpr (sizeof world > kLargestCopiedWorld) {
#ifdef __CUDACC__  // NVRTC spells out every element of `Game{}`, which takes it minutes
      memset(&world.game, 0, sizeof(Game));
      new (static_cast<void*>(&world.game)) Game;
#else
      new (static_cast<void*>(&world.game)) Game{};
#endif
    } else {
      world.game = Game{};
    }
    PT_PLAY(world.age, world.game.reset(p_, world.random));
  }

  // A step that starts the next episode when this one is over. `final_features` is written for
  // truncated agents alone, and may be null where there is no time limit.
  PT_INLINE Endings step(World<Game>& world, Rows<const float> actions, Rows<float> rewards,
                         Rows<float> final_features, Rows<double> totals) const {
    return step(world, play(world, actions), rewards, final_features, totals);
  }

  // The same, of a world that has been through `play`.
  PT_INLINE Endings step(World<Game>& world, const Outcome<kAgents>& outcome, Rows<float> rewards,
                         Rows<float> final_features, Rows<double> totals) const {
    const Endings endings = settle(world, outcome, rewards, totals);
    if (!world.alive) {
      if (final_features.data && endings.truncated) {
        observe_features(world, endings.truncated, final_features);
      }
      restart(world);
    }
    return endings;
  }

  // A step that leaves a finished world as it ended. An agent that was gone gets a reward of 0.
  PT_INLINE Endings advance(World<Game>& world, Rows<const float> actions, Rows<float> rewards,
                            Rows<double> totals) const {
    return settle(world, play(world, actions), rewards, totals);
  }

  // The game's own part of a step. It changes only `world.game` and `world.random`, and records no
  // fault, so a GPU may try an action that is then not taken.
  PT_INLINE Outcome<kAgents> play(World<Game>& world, Rows<const float> actions) const {
    Outcome<kAgents> outcome{};
    puffer::Step step(world.random, spec_, actions, outcome.paid, kAgents == 1 ? 1 : world.alive);
    if constexpr (Raises<Game>::value) {
      outcome.raised = world.game.step(p_, step).site;
    } else {
      world.game.step(p_, step);
    }
    outcome.alive = step.alive_;
    return outcome;
  }

  // An agent that is gone sees zeros and may do anything. Games without `mask` ignore `masks`.
  PT_INLINE void observe(const World<Game>& world, Rows<float> features, Rows<bool> masks) const {
    const u64 present = kAgents == 1 ? 1 : world.alive;
    observe_features(world, present, features);
    observe_masks(world, present, masks);
  }

  PT_INLINE void observe_features(const World<Game>& world, u64 present, Rows<float> rows) const {
    for (int agent = 0; agent < agents(); ++agent) {
      if (present >> agent & 1) {
        PT_PLAY(world.age, world.game.observe(p_, agent, guard_.lend(rows[agent], spec_.features)));
        record(guard_.take_back(rows[agent], spec_.features), Fault::kLongObservation, world.age);
      } else {
        for (int i = 0; i < spec_.features; ++i) rows[agent][i] = 0;
      }
    }
  }

  PT_INLINE void observe_masks([[maybe_unused]] const World<Game>& world,
                               [[maybe_unused]] u64 present,
                               [[maybe_unused]] Rows<bool> masks) const {
    if constexpr (HasMask<Game>::value) {
      int logits = 0;
      PT_UNROLL
      for (int head = 0; head < spec_.head_count; ++head) logits += spec_.heads[head];
      for (int agent = 0; agent < agents(); ++agent) {
        for (int i = 0; i < logits; ++i) masks[agent][i] = true;
        if (present >> agent & 1) {
          PT_PLAY(world.age, world.game.mask(p_, agent, guard_.lend(masks[agent], logits)));
          record(guard_.take_back(masks[agent], logits), Fault::kLongMask, world.age);
          check_mask(masks[agent], world.age);
        }
      }
    }
  }

 private:
  PT_INLINE Endings settle(World<Game>& world, const Outcome<kAgents>& outcome, Rows<float> rewards,
                           Rows<double> totals) const {
    const u64 acting = kAgents == 1 ? 1 : world.alive;
    ++world.age;
    ++world.steps;
    if (Raises<Game>::value && outcome.raised && fault_) {
      record_fault(fault_, Fault::kRaised, world.age, outcome.raised);
    }

    const bool timed_out = reached(world.steps, spec_.time_limit);
    const bool unfinished = !timed_out && reached(world.steps, limits_.max_episode_steps);
    const Endings endings{acting & ~outcome.alive, timed_out || unfinished ? outcome.alive : 0};
    const bool counted = !reached(world.episodes, limits_.episode_quota);
    for (int agent = 0; agent < agents(); ++agent) {
      float reward = acting >> agent & 1 ? outcome.paid[agent] : 0.f;
      if (is_fault(reward)) {
        record_fault(fault_, Fault::kReward, world.age, 0);
        reward = 0;
      }
      *rewards[agent] = reward;
      world.returns[agent] += reward;
      if (counted && (endings.terminated | endings.truncated) >> agent & 1) {
        count_episode(world, agent, unfinished && endings.truncated >> agent & 1, totals[agent]);
      }
    }
    world.alive = outcome.alive & ~endings.truncated;
    if (!world.alive && counted) ++world.episodes;
    return endings;
  }

  PT_INLINE static bool reached(u32 count, int limit) { return limit > 0 && count >= u32(limit); }

  PT_INLINE void record(RowAudit audit, Fault overrun, u64 age) const {
    if (audit.excess) record_fault(fault_, overrun, age, puffer::max(audit.excess, 0));
    if (audit.unwritten >= 0) record_fault(fault_, Fault::kUnwritten, age, audit.unwritten);
  }

  // An empty head is given its first action, so that sampling stays defined until the host looks.
  PT_INLINE void check_mask(bool* legal, u64 age) const {
    PT_UNROLL
    for (int head = 0; head < spec_.head_count; ++head) {
      bool any = false;
      for (int i = 0; i < spec_.heads[head]; ++i) any |= legal[i];
      if (!any) {
        record_fault(fault_, Fault::kMask, age, head);
        legal[0] = true;
      }
      legal += spec_.heads[head];
    }
  }

  PT_INLINE void count_episode(const World<Game>& world, int agent, bool unfinished,
                               double* totals) const {
    add_episode(totals, world.returns[agent], world.steps, unfinished);
    if constexpr (HasReport<Game>::value) {
      puffer::Report report(totals + kFirstMetric, limits_.metrics);
      PT_PLAY(world.age, world.game.report(p_, agent, report));
#ifndef __CUDA_ARCH__
      if (limits_.metric_signature) check_names(world, agent);
#endif
    }
  }

  // Mirrored in puffer_train/games/interface.py.
  PT_INLINE void check_names(const World<Game>& world, int agent) const {
    double ignored[kMaxMetrics] = {};
    const char* names[kMaxMetrics];
    puffer::Report report(ignored, kMaxMetrics, names);
    world.game.report(p_, agent, report);
    u32 signature = 0;
    for (int i = 0; i < puffer::min(report.count(), kMaxMetrics); ++i) {
      for (const char* c = names[i]; *c; ++c) signature = signature * 31 + puffer::u8(*c);
      signature *= 31;
    }
    if ((signature << 1 | 1) != limits_.metric_signature) {
      record_fault(fault_, Fault::kReport, world.age, 0);
    }
  }

  Limits limits_;
  Parameters p_;
  puffer::Spec spec_;
  u64* fault_;
  Guard guard_;
};
#undef PT_PLAY

}  // namespace pt
