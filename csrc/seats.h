// Past policies in their seats, on either device. puffer_train/collect/opponents.py is the
// definition.
#pragma once

#include "game/contract.h"

namespace pt {

template <class Policy>
struct OpponentsOf {
  i64 slots, agents_per_world, first_world;
  u64 seed;
  const Policy* policies;  // for each slot
  const bool* theirs;      // for each agent
  const i64* wanted;       // for each world
  i64* results;            // for each world and slot: the learner's half points, and the games
  // OPPONENT_SEATS of the schema.
  i64* opponent;
  float* state;
  bool* between_episodes;
  double* returns;

  PT_INLINE i64 first_agent() const { return first_world * agents_per_world; }

  // Of a step in one of the pool's worlds. Both functions take an agent's place in that world.
  template <class Reward, class Ended>
  PT_INLINE void take_outcome(i64 world, const Reward& reward, const Ended& ended) const {
    const i64 first = world * agents_per_world;
    bool was_under_way = false, is_over = true;
    for (int i = 0; i < agents_per_world; ++i) {
      was_under_way |= !between_episodes[first + i];
      add_to_total(returns + first + i, reward(i));
      is_over &= between_episodes[first + i] |= ended(i);
    }
    if (was_under_way && is_over) end_game(world);
  }

 private:
  PT_INLINE void end_game(i64 world) const {
    double ours = 0, others = 0;
    int their_seats = 0;
    for (i64 agent = world * agents_per_world; agent < (world + 1) * agents_per_world; ++agent) {
      (theirs[agent] ? others : ours) += returns[agent];
      their_seats += theirs[agent], returns[agent] = 0;
    }
    const double lead = ours / double(agents_per_world - their_seats) - others / their_seats;
    i64* const result = results + 2 * (world * slots + opponent[world]);
    result[0] += 1 + (lead > 0) - (lead < 0), ++result[1];
    opponent[world] = wanted[world];
  }
};

// What is known before a step, and the actions to replace.
struct Moves {
  Rows<const float> features;
  Rows<const bool> masks, acting;
  Rows<float> actions;
};

struct Outcomes {
  Rows<const float> rewards;
  Rows<const bool> terminated, truncated;

  PT_INLINE Outcomes from(i64 agent) const {
    return {rewards.from(agent), terminated.from(agent), truncated.from(agent)};
  }

  template <class Opponents>
  PT_INLINE void tell(const Opponents& opponents, i64 world) const {
    const Outcomes own = from(world * opponents.agents_per_world);
    opponents.take_outcome(
        world, [&](int i) { return *own.rewards[i]; },
        [&](int i) { return *own.terminated[i] || *own.truncated[i]; });
  }
};

}  // namespace pt
