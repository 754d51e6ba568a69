// The one header that a game includes. Namespace `puffer` and the PUFFER_ macros are public and
// stay as they are; namespace `pt` is not. The reference is docs/game-contract.md.
//
//   struct Game {                          // plain data: one world's state
//     static constexpr int version = 1;
//     static constexpr int max_agents = 8;                                     // optional: 1
//     struct Parameters { PUFFER_PARAMETER(...); PUFFER_SIZE(...); PUFFER_ARRAY(...); };
//     static puffer::Spec spec(const Parameters&);
//     void reset(const Parameters&, puffer::Random&);                          // of a new Game{}
//     void step(const Parameters&, puffer::Step&);
//     void observe(const Parameters&, int agent, float* features) const;
//     void mask(const Parameters&, int agent, bool* legal) const;              // optional
//     void report(const Parameters&, int agent, puffer::Report&) const;        // optional
//     void draw(const Parameters&, puffer::Canvas&) const;                     // optional
//   };
#pragma once

#include "canvas.h"
#include "maths.h"
#include "parameters.h"
#include "random.h"

namespace pt {

constexpr int kMaxHeads = 16, kMaxAgents = 64, kMaxMetrics = 32;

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

  // Ends the episode for all agents.
  PT_INLINE void end() { alive_ = 0; }
  // Ends one agent's episode. The world goes on until no agent is left.
  PT_INLINE void remove(int agent) { alive_ &= ~(u64(1) << agent); }
  PT_INLINE bool alive(int agent = 0) const { return alive_ >> agent & 1; }

 private:
  template <class Game, class Guard>
  friend class pt::Runner;

  PT_INLINE Step(Random& source, const Spec& spec, pt::Rows<const float> actions, float* rewards,
                 u64 alive)
      : random(source), spec_(spec), actions_(actions), rewards_(rewards), alive_(alive) {}

  // Even for NaN, so that a policy which has diverged cannot spoil a game.
  PT_INLINE static float bounded(float x, float low, float high) {
    return x > low ? puffer::min(x, high) : low;
  }

  const Spec& spec_;
  pt::Rows<const float> actions_;
  float* rewards_;
  u64 alive_;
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
