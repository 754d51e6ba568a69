// Plays one world of a game: seeding, resets, time limits, totals and faults. The CPU library, the
// CUDA kernels and the fused engines all step games through it.
#pragma once

#ifndef __CUDACC__
#include <cstring>
#include <new>
#endif

#include "schema.h"
#include "world.h"

namespace pt {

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

// No agent is in both.
template <int kAgents>
struct Endings {
  AgentSet<kAgents> terminated, truncated;
};

// What a game's `step` gives beside the new world.
template <int kAgents>
struct Outcome {
  AgentSet<kAgents> alive, reborn;
  float paid[kAgents > 64 ? 1 : kAgents];  // those of a larger world are in the world
  int raised;                              // see `Raised`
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
  kReport,
  kLongBytes,
  kMover,
  kRespawn
};
constexpr u64 kNoFault = ~u64(0) >> 1;

// `index` is that of the feature, or of the head with no legal action. For a row that was overrun,
// it is the count of elements too many, or 0 for a write before the row.
PT_INLINE void record_fault(u64* first, Fault fault, u64 age, int index) {
  const u64 word = age << 24 | u64(fault) << 20 | u64(index);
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

// Every `Rows` starts at the world's first agent, and may point to any kind of memory. The runner
// records faulty rewards and masks. Features are left to its caller, which can test many at once.
template <class Game, class Guard = Unguarded>
class Runner {
 public:
  using Parameters = typename Game::Parameters;
  static constexpr int kAgents = World<Game>::kAgents;
  static constexpr bool kHasLives = Game::version > 1;
  using Set = AgentSet<kAgents>;

  PT_INLINE Runner(const Setup<Game>& setup, u64* fault)
      : limits_(setup.limits), p_(setup.parameters), spec_(Game::spec(p_)), fault_(fault) {}

  PT_INLINE int agents() const { return kAgents == 1 ? 1 : spec_.agents; }
  PT_INLINE void beat() const { guard_.beat(); }
  // Bytes that are no grid follow the game's own features, as floats.
  PT_INLINE int features() const { return spec_.features + (is_grid() ? 0 : bytes()); }

  // `index` is the world's among those of all processes. The world's bytes must be zero.
  PT_INLINE void start(World<Game>& world, u64 seed, u64 index) const {
    constexpr u64 kWorldStream = 0x776f726c64ull << 24;  // far from any step of the actions' draws
    const RandomBits bits = philox(seed, index | kWorldStream, kWorldStream);
    world.random.state = u64(bits.word[0]) << 32 | bits.word[1];
    if constexpr (kHasLives) construct(world);
    if constexpr (HasInit<Game>::value) {
      PT_PLAY(world.age, world.game.init(p_, world.random));
    }
    restart(world);
  }

  PT_INLINE static void close([[maybe_unused]] World<Game>& world) {
    if constexpr (HasClose<Game>::value) world.game.close();
    if constexpr (is_host_only<Game>()) world.game.~Game();
  }

  PT_INLINE void restart(World<Game>& world) const {
    world.alive = Set::first(agents());
    world.steps = 0;
    for (int agent = 0; agent < (kAgents > 64 ? agents() : kAgents); ++agent) {
      world.returns[agent] = 0;
      if constexpr (kHasLives) world.born[agent] = 0;
    }
    if constexpr (!is_host_only<Game>()) clear(world);
    PT_PLAY(world.age, world.game.reset(p_, world.random));
    check_mover(world);
  }

  // A step that starts the next episode when this one is over. The final rows are written for
  // truncated agents alone, and may be null where there is no time limit.
  PT_INLINE Endings<kAgents> step(World<Game>& world, Rows<const float> actions,
                                  Rows<float> rewards, Rows<float> final_features,
                                  Rows<double> totals, Rows<u8> final_pixels = {}) const {
    return step(world, play(world, actions), rewards, final_features, totals, final_pixels);
  }

  // The same, of a world that has been through `play`.
  PT_INLINE Endings<kAgents> step(World<Game>& world, const Outcome<kAgents>& outcome,
                                  Rows<float> rewards, Rows<float> final_features,
                                  Rows<double> totals, Rows<u8> final_pixels = {}) const {
    const Endings<kAgents> endings = settle(world, outcome, rewards, totals);
    if (!world.alive.any()) {
      if ((final_features.data || final_pixels.data) && endings.truncated.any()) {
        for (int agent = 0; agent < agents(); ++agent) {
          observe(world, agent, endings.truncated[agent], final_features, final_pixels);
        }
      }
      restart(world);
    }
    return endings;
  }

  // A step that leaves a finished world as it ended. An agent that was gone gets a reward of 0.
  PT_INLINE Endings<kAgents> advance(World<Game>& world, Rows<const float> actions,
                                     Rows<float> rewards, Rows<double> totals) const {
    return settle(world, play(world, actions), rewards, totals);
  }

  // The game's own part of a step. In a world of one agent it changes only `world.game` and
  // `world.random`, and records no fault, so a GPU may try an action that is then not taken.
  PT_INLINE Outcome<kAgents> play(World<Game>& world, Rows<const float> actions) const {
    Outcome<kAgents> outcome{playing(world), {}, {}, 0};
    float* paid = outcome.paid;
    if constexpr (kAgents > 64) {
      paid = world.paid;
      for (int agent = 0; agent < agents(); ++agent) paid[agent] = 0;
    }
    if (takes_turns()) actions = {actions[mover(world)], 0};
    puffer::Step step(world.random, spec_, actions, paid, outcome.alive.words, outcome.reborn.words,
                      Set::kWords);
    if constexpr (Raises<Game>::value) {
      outcome.raised = world.game.step(p_, step).site;
    } else {
      world.game.step(p_, step);
    }
    return outcome;
  }

  // Whether the agent's row is valid, in a world that has not ended.
  PT_INLINE bool acts(const World<Game>& world, int agent) const {
    return kAgents == 1 || (takes_turns() ? agent == mover(world) : world.alive[agent]);
  }

  // An agent that is not `present` sees zeros.
  PT_INLINE void observe(const World<Game>& world, int agent, bool present, Rows<float> rows,
                         [[maybe_unused]] Rows<u8> pixels = {}) const {
    float* const row = rows[agent];
    if (!present) {
      for (int i = 0; i < features(); ++i) row[i] = 0;
    } else if constexpr (HasObserve<Game>::value || !HasBytes<Game>::value) {
      PT_PLAY(world.age, world.game.observe(p_, agent, guard_.lend(row, spec_.features)));
      record(guard_.take_back(row, spec_.features), Fault::kLongObservation, world.age);
    }
    if constexpr (HasBytes<Game>::value) {
      // Flat ones are written at the end of their own floats' room, and widened from the front.
      u8* const own = is_grid() ? pixels[agent] : reinterpret_cast<u8*>(row + features()) - bytes();
      for (int i = 0; i < bytes(); ++i) own[i] = 0;
      if (!present) return;
      PT_PLAY(world.age, world.game.observe_bytes(p_, agent, guard_.lend(own, bytes())));
      record(guard_.take_back(own, bytes()), Fault::kLongBytes, world.age);
      for (int i = 0; !is_grid() && i < bytes(); ++i) row[spec_.features + i] = own[i];
    }
  }

  // An agent that is not `present` may do anything. Games without `mask` ignore `masks`.
  PT_INLINE void mask([[maybe_unused]] const World<Game>& world, [[maybe_unused]] int agent,
                      [[maybe_unused]] bool present, [[maybe_unused]] Rows<bool> masks) const {
    if constexpr (HasMask<Game>::value) {
      int logits = 0;
      PT_UNROLL
      for (int head = 0; head < spec_.head_count; ++head) logits += spec_.heads[head];
      for (int i = 0; i < logits; ++i) masks[agent][i] = true;
      if (present) {
        PT_PLAY(world.age, world.game.mask(p_, agent, guard_.lend(masks[agent], logits)));
        record(guard_.take_back(masks[agent], logits), Fault::kLongMask, world.age);
        check_mask(masks[agent], world.age);
      }
    }
  }

 private:
  PT_INLINE int bytes() const { return HasBytes<Game>::value ? spec_.bytes : 0; }
  PT_INLINE bool is_grid() const { return HasBytes<Game>::value && spec_.grid_sides[0]; }
  PT_INLINE bool takes_turns() const { return HasMover<Game>::value && spec_.turns; }
  PT_INLINE int mover(const World<Game>& world) const {
    return puffer::clamp(mover_of(world.game), 0, agents() - 1);
  }

  PT_INLINE void check_mover(const World<Game>& world) const {
    if (!takes_turns() || !world.alive.any() || !fault_) return;
    if (mover(world) != mover_of(world.game) || !world.alive[mover(world)]) {
      record_fault(fault_, Fault::kMover, world.age, 0);
    }
  }

  PT_INLINE static Set playing(const World<Game>& world) {
    return kAgents == 1 ? Set{{1}} : world.alive;
  }

  PT_INLINE static void construct(World<Game>& world) {
    if constexpr (sizeof world > kLargestCopiedWorld || is_host_only<Game>()) {
#ifdef __CUDACC__  // NVRTC spells out every element of `Game{}`, which takes it minutes
      memset(&world.game, 0, sizeof(Game));
      new (static_cast<void*>(&world.game)) Game;
#else
      new (static_cast<void*>(&world.game)) Game{};
#endif
    } else {
      world.game = Game{};
    }
  }

  // All but what is kept.
  PT_INLINE static void clear(World<Game>& world) {
    if constexpr (HasKept<Game>::value) {
      constexpr int kBytes = sizeof kept_of(world.game);
      constexpr bool kLarge = sizeof(Game) > kLargestCopiedWorld;
      u64 near[kLarge ? 1 : (kBytes + 7) / 8];
      void* const stash = kLarge ? world.stash : near;
      memcpy(stash, static_cast<const void*>(&kept_of(world.game)), kBytes);
      construct(world);
      memcpy(static_cast<void*>(&kept_of(world.game)), stash, kBytes);
    } else {
      construct(world);
    }
  }

  PT_INLINE Endings<kAgents> settle(World<Game>& world, const Outcome<kAgents>& outcome,
                                    Rows<float> rewards, Rows<double> totals) const {
    const Set acting = playing(world);
    ++world.age;
    ++world.steps;
    if (Raises<Game>::value && outcome.raised && fault_) {
      record_fault(fault_, Fault::kRaised, world.age, outcome.raised);
    }
    if (!kHasLives && outcome.reborn.any()) record_fault(fault_, Fault::kRespawn, world.age, 0);

    const bool timed_out = reached(world.steps, spec_.time_limit);
    const bool unfinished = !timed_out && reached(world.steps, limits_.max_episode_steps);
    const bool cut = timed_out || unfinished, respawns = kHasLives && agents() > 1 && !cut;
    const Endings<kAgents> endings{
        Set::of([&](int i) { return acting.words[i] & ~outcome.alive.words[i]; }),
        Set::of([&](int i) { return cut ? outcome.alive.words[i] : 0; })};
    const bool counted = !reached(world.episodes, limits_.episode_quota);
    const float* paid = outcome.paid;
    if constexpr (kAgents > 64) paid = world.paid;
    for (int agent = 0; agent < agents(); ++agent) {
      float reward = acting[agent] ? paid[agent] : 0.f;
      if (is_fault(reward)) {
        record_fault(fault_, Fault::kReward, world.age, 0);
        reward = 0;
      }
      *rewards[agent] = reward;
      world.returns[agent] += reward;
      if (!endings.terminated[agent] && !endings.truncated[agent]) continue;
      const bool is_unfinished = unfinished && endings.truncated[agent];
      if constexpr (kHasLives) {
        if (reached(world.finished[agent], limits_.episode_quota)) continue;
        ++world.finished[agent];
        count_episode(world, agent, world.steps - world.born[agent], is_unfinished, totals[agent]);
      } else if (counted) {
        count_episode(world, agent, world.steps, is_unfinished, totals[agent]);
      }
    }
    world.alive = Set::of([&](int i) {
      return cut ? 0 : outcome.alive.words[i] | (respawns ? outcome.reborn.words[i] : 0);
    });
    if (respawns && outcome.reborn.any()) spawn(world, outcome.reborn);
    if (!world.alive.any() && counted) ++world.episodes;
    check_mover(world);
    return endings;
  }

  PT_INLINE void spawn([[maybe_unused]] World<Game>& world,
                       [[maybe_unused]] const Set& reborn) const {
    if constexpr (kHasLives) {
      for (int agent = 0; agent < agents(); ++agent) {
        if (!reborn[agent]) continue;
        world.returns[agent] = 0, world.born[agent] = world.steps;
        if constexpr (HasOnRespawn<Game>::value) {
          PT_PLAY(world.age, world.game.on_respawn(p_, agent, world.random));
        }
      }
    }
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

  PT_INLINE void count_episode(const World<Game>& world, int agent, u32 steps, bool unfinished,
                               double* totals) const {
    add_episode(totals, world.returns[agent], steps, unfinished);
    if (kHasLives && spec_.team_count) {  // each team's sum of returns and count follow the metrics
      double* const own = totals + kFirstMetric + limits_.metrics + 2 * spec_.team(agent);
      add_to_total(own, world.returns[agent]), add_to_total(own + 1, 1);
    }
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
