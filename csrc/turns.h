// A rollout of a game of turns, in which an agent's rows are its own moves. A row stays open, and
// gathers rewards, until the agent's next turn or its end. puffer_train/collect/turns.py has the
// order of the stages. Both devices run this, with `lanes` threads to a world.
#pragma once

#include "game/interface.h"
#include "schema.h"

namespace pt {

struct Turns {
  enum Stage : i64 { kBegin, kTake, kRecord, kPlayOffRecord, kEnd };

  RolloutView rollout;
  // For each agent.
  float* state;
  bool* resets;
  i32* rows_used;
  bool* is_open;  // its last row
  const float* final_values;
  float* actions;
  // For each world's mover: what the policy reads, and then what it writes.
  struct {
    float* features;
    u8* pixels;
    bool* masks;
    float* state;
    bool* resets;
    const float *actions, *logprobs, *values;
  } movers;
  i64 worlds, players, horizon, features, pixels, logits, action_size, state_size;
};

template <class Sync>
class WorldTurns {
 public:
  PT_INLINE WorldTurns(const Turns& turns, const GameBatch& game, i64 world, int lane, int lanes,
                       Sync sync)
      : t_(turns),
        game_(game),
        world_(world),
        first_(world * turns.players),
        mover_(first_),
        lane_(lane),
        lanes_(lanes),
        sync_(sync) {
    while (mover_ + 1 < first_ + t_.players && !*game_.valid[mover_]) ++mover_;
  }

  PT_INLINE void run(Turns::Stage stage) const {
    if (stage == Turns::kBegin || stage == Turns::kTake) {
      stage == Turns::kBegin ? begin() : take_outcome();
      sync_();
      return gather();
    }
    const i64 used = t_.rows_used[mover_];
    sync_();
    if (lane_ == 0 && t_.is_open[mover_]) {
      t_.rollout.next_values[last_row(mover_)] = t_.movers.values[world_];
      t_.is_open[mover_] = false;
    }
    sync_();
    if (stage == Turns::kEnd) return drop_open_rows(), blank_unused_rows();
    if (stage == Turns::kRecord && used < t_.horizon) record(mover_ * t_.horizon + used);
    copy(t_.state, mover_, t_.movers.state, world_, t_.state_size);
    copy(t_.actions, mover_, t_.movers.actions, world_, t_.action_size);
    if (lane_ == 0) t_.resets[mover_] = false;
  }

 private:
  template <class T>
  PT_INLINE void copy(T* to, i64 to_row, const T* from, i64 from_row, i64 width) const {
    for (i64 i = lane_; i < width; i += lanes_) to[to_row * width + i] = from[from_row * width + i];
  }

  PT_INLINE i64 last_row(i64 agent) const { return agent * t_.horizon + t_.rows_used[agent] - 1; }

  PT_INLINE void empty(i64 row) const {
    const RolloutView& r = t_.rollout;
    r.valid[row] = false, r.ended[row] = true;
    r.rewards[row] = r.values[row] = r.next_values[row] = r.logprobs[row] = 0;
  }

  PT_INLINE void begin() const {
    for (i64 i = lane_; i < t_.players * t_.horizon; i += lanes_) {
      empty(first_ * t_.horizon + i);
      t_.rollout.resets[first_ * t_.horizon + i] = false;  // the reward scale reads every row's
    }
    for (i64 agent = first_ + lane_; agent < first_ + t_.players; agent += lanes_) {
      t_.rows_used[agent] = 0, t_.is_open[agent] = false;
    }
  }

  PT_INLINE void take_outcome() const {
    for (i64 agent = first_ + lane_; agent < first_ + t_.players; agent += lanes_) {
      const bool truncated = *game_.truncated[agent], ended = truncated || *game_.terminated[agent];
      if (ended) t_.resets[agent] = true;
      if (!t_.is_open[agent]) continue;
      const i64 row = last_row(agent);
      t_.rollout.rewards[row] += *game_.rewards[agent];
      t_.rollout.ended[row] = ended, t_.is_open[agent] = !ended;
      if (truncated) t_.rollout.next_values[row] = t_.final_values[agent];
    }
  }

  PT_INLINE void gather() const {
    copy(t_.movers.features, world_, game_.features.data, mover_, t_.features);
    copy(t_.movers.pixels, world_, game_.pixels.data, mover_, t_.pixels);
    copy(t_.movers.masks, world_, game_.masks.data, mover_, t_.logits);
    copy(t_.movers.state, world_, t_.state, mover_, t_.state_size);
    copy(t_.movers.resets, world_, t_.resets, mover_, 1);
  }

  PT_INLINE void record(i64 row) const {
    const RolloutView& r = t_.rollout;
    copy(r.features, row, t_.movers.features, world_, t_.features);
    copy(r.pixels, row, t_.movers.pixels, world_, t_.pixels);
    copy(r.masks, row, t_.movers.masks, world_, t_.logits);
    copy(r.actions, row, t_.movers.actions, world_, t_.action_size);
    if (lane_) return;
    r.logprobs[row] = t_.movers.logprobs[world_], r.values[row] = t_.movers.values[world_];
    r.resets[row] = t_.movers.resets[world_], r.valid[row] = true, r.ended[row] = false;
    ++t_.rows_used[mover_], t_.is_open[mover_] = true;
  }

  // Those of agents whose turn was too long in coming.
  PT_INLINE void drop_open_rows() const {
    for (i64 agent = first_ + lane_; agent < first_ + t_.players; agent += lanes_) {
      if (t_.is_open[agent]) empty(last_row(agent));
    }
  }

  // Nothing is learned from them, but what an earlier rollout left there could move a rounding.
  PT_INLINE void blank_unused_rows() const {
    const RolloutView& r = t_.rollout;
    for (i64 agent = first_; agent < first_ + t_.players; ++agent) {
      const auto fill = [&](auto* rows, i64 width, bool value) {
        const i64 end = (agent + 1) * t_.horizon * width;
        for (i64 i = (last_row(agent) + 1) * width + lane_; i < end; i += lanes_) rows[i] = value;
      };
      fill(r.features, t_.features, false), fill(r.pixels, t_.pixels, false);
      fill(r.masks, t_.logits, true), fill(r.actions, t_.action_size, false);
    }
  }

  const Turns& t_;
  const GameBatch& game_;
  i64 world_, first_, mover_;
  int lane_, lanes_;
  Sync sync_;
};

}  // namespace pt
