// The one header that a game includes. Namespace `puffer` and the PUFFER_ macros are public and
// stay as they are; namespace `pt` is not. The reference is docs/game-contract.md.
//
//   struct Game {                          // plain data: one world's state
//     static constexpr int version = 2;                                        // or 1
//     static constexpr int max_agents = 8;                                     // optional: 1
//     struct Parameters { PUFFER_PARAMETER(...); PUFFER_SIZE(...); PUFFER_ARRAY(...); };
//     static puffer::Spec spec(const Parameters&);
//     void reset(const Parameters&, puffer::Random&);                          // of a new Game{}
//     void step(const Parameters&, puffer::Step&);
//     void observe(const Parameters&, int agent, float* features) const;
//     void mask(const Parameters&, int agent, bool* legal) const;              // optional
//     void report(const Parameters&, int agent, puffer::Report&) const;        // optional
//     void draw(const Parameters&, puffer::Canvas&) const;                     // optional
//     // Optional, under version 2:
//     void observe_bytes(const Parameters&, int agent, puffer::u8* bytes) const;
//     void init(const Parameters&, puffer::Random&);                           // once a world
//     void on_respawn(const Parameters&, int agent, puffer::Random&);
//     int mover;                                                               // with spec.turns
//     struct { ... } kept;                                                     // outlives episodes
//     static constexpr bool host_only = true;
//     void close();
//   };
#pragma once

#include "canvas.h"
#include "maths.h"
#include "parameters.h"
#include "random.h"

// The linker's flags for a game that is `host_only`, such as "-lz". The trainer reads them here.
#define PUFFER_LINK(flags) static_assert(true, "")

namespace pt {

constexpr int kMaxHeads = 16, kMaxAgents = 4096, kMaxMetrics = 32, kMaxTeams = 8;

// With one word the index is a constant, which lets that word stay in a register.
PT_INLINE int word_of(int agent, int words) { return words == 1 ? 0 : agent >> 6; }

// One row for each agent of a world, or of many worlds. The stride counts elements.
template <class T>
struct Rows {
  T* data = nullptr;
  i64 stride = 0;

  PT_INLINE T* operator[](i64 agent) const { return data + agent * stride; }
  PT_INLINE Rows from(i64 agent) const { return {data ? data + agent * stride : nullptr, stride}; }
};

// Each total has one writer, so the atomic changes no bits: it only spares a GPU the wait for a
// load.
PT_INLINE void add_to_total(double* total, double amount) {
#ifdef __CUDACC__
  atomicAdd(total, amount);
#else
  *total += amount;
#endif
}

template <class Game, class Guard>
class Runner;

}  // namespace pt

namespace puffer {

// A game's spaces and limits under given parameters.
struct Spec {
  int features = 0;                        // floats in one agent's observation
  float low = -largest, high = largest;    // their bounds
  int continuous = 0;                      // continuous action values
  float action_low = -1, action_high = 1;  // their bounds
  int agents = 1;                          // in a world: at most Game::max_agents
  int time_limit = 0;                      // steps after which an episode is truncated; 0: never
  float steps_per_second = 30;             // of a video
  int head_count = 0;
  int heads[pt::kMaxHeads] = {};
  const char* error = nullptr;  // why these parameters do not go together

  // Under version 2.
  int bytes = 0, byte_high = 255;  // that `observe_bytes` writes, and their bound
  int grid_sides[3] = {};          // rows, columns and channels, if they are a grid
  int turns = false;               // only the `mover` observes and acts
  int team_count = 0;
  int team_ends[pt::kMaxTeams] = {};

  // Makes the bytes a grid, which gets convolutions.
  PT_INLINE void grid(int rows, int columns, int channels) {
    grid_sides[0] = rows, grid_sides[1] = columns, grid_sides[2] = channels;
    bytes = int(puffer::clamp<i64>(i64(rows) * columns * channels, -1, 1 << 30));
  }

  // The next so many agents are a team. It sets `agents`.
  PT_INLINE void add_team(int size) {
    if (team_count < pt::kMaxTeams) {
      agents = team_ends[team_count] = first_of(team_count) + size;
      ++team_count;
    } else {
      error = "a game has at most 8 teams";
    }
  }

  PT_INLINE int first_of(int team) const { return team ? team_ends[team - 1] : 0; }

  PT_INLINE int team(int agent) const {
    int earlier = 0;
    for (int i = 0; i + 1 < team_count; ++i) earlier += agent >= team_ends[i];
    return earlier;
  }

  // Adds a discrete action: one of 0 to choices - 1.
  PT_INLINE void add_head(int choices) {
    if (head_count < pt::kMaxHeads) {
      heads[head_count++] = choices;
    } else {
      error = "a game has at most 16 action heads";
    }
  }

  // For a rule that spans several parameters. The message should say what to change.
  PT_INLINE void require(bool condition, const char* message) {
    if (!condition) error = message;
  }
};

// One step of a world: the agents' actions come in, and rewards and endings go out.
class Step {
 public:
  Random& random;

  // What the agent chose in a discrete head. Always in range, but not always legal under `mask`.
  PT_INLINE int choice(int head = 0, int agent = 0) const {
    // Positive floats sort as their bits do. Comparing floats would cost a mispredicted branch.
    const i32 bits = i32(pt::float_bits(actions_[agent][head]));
    const i32 last = i32(pt::float_bits(float(spec_.heads[head] - 1)));
    return int(pt::bits_float(u32(puffer::clamp(bits, 0, last))));
  }

  // One of the agent's continuous values, within the bounds.
  PT_INLINE float value(int index = 0, int agent = 0) const {
    const float unit = bounded(actions_[agent][spec_.head_count + index], -1, 1);
    const float low = spec_.action_low, high = spec_.action_high;
    return bounded(0.5f * (low + high) + 0.5f * (high - low) * unit, low, high);
  }

  // Adds to the agent's reward for this step.
  PT_INLINE void reward(float amount, int agent = 0) { rewards_[agent] += amount; }

  PT_INLINE int team(int agent) const { return spec_.team(agent); }
  PT_INLINE void reward_team(float amount, int team) {
    for (int agent = spec_.first_of(team); agent < spec_.team_ends[team]; ++agent) {
      reward(amount, agent);
    }
  }

  // Ends the episode for all agents.
  PT_INLINE void end() {
    for (int i = 0; i < words_; ++i) alive_[i] = reborn_[i] = 0;
  }
  // Ends one agent's episode. The world goes on until no agent is left.
  PT_INLINE void remove(int agent) {
    word(alive_, agent) &= ~bit(agent), word(reborn_, agent) &= ~bit(agent);
  }
  // Ends the agent's episode, if it has one, and begins another after this step.
  PT_INLINE void respawn(int agent) {
    word(alive_, agent) &= ~bit(agent), word(reborn_, agent) |= bit(agent);
  }
  PT_INLINE bool alive(int agent = 0) const { return word(alive_, agent) & bit(agent); }

 private:
  template <class Game, class Guard>
  friend class pt::Runner;

  PT_INLINE Step(Random& source, const Spec& spec, pt::Rows<const float> actions, float* rewards,
                 u64* alive, u64* reborn, int words)
      : random(source),
        spec_(spec),
        actions_(actions),
        rewards_(rewards),
        alive_(alive),
        reborn_(reborn),
        words_(words) {}

  PT_INLINE u64& word(u64* set, int agent) const { return set[pt::word_of(agent, words_)]; }
  PT_INLINE static u64 bit(int agent) { return u64(1) << (agent & 63); }

  // Even for NaN, so that a policy which has diverged cannot spoil a game.
  PT_INLINE static float bounded(float x, float low, float high) {
    return x > low ? puffer::min(x, high) : low;
  }

  const Spec& spec_;
  pt::Rows<const float> actions_;
  float* rewards_;
  u64 *alive_, *reborn_;
  int words_;
};

// The metrics of an agent's finished episode, which are averaged over episodes.
class Report {
 public:
  PT_INLINE Report(double* totals, int capacity, const char** names = nullptr)
      : totals_(totals), names_(names), capacity_(capacity) {}

  // A game adds the same names, as string literals, in the same order every time.
  PT_INLINE void add(const char* name, float amount) {
    if (count_ < capacity_) {
      if (names_) names_[count_] = name;
      pt::add_to_total(totals_ + count_, amount);
    }
    ++count_;
  }

  PT_INLINE int count() const { return count_; }

 private:
  double* totals_;
  const char** names_;
  int capacity_;
  int count_ = 0;
};

}  // namespace puffer
