// Past policies in their seats. puffer_train/collect/opponents.py is the definition.
#pragma once

#include "act.h"

namespace pt::PT_ISA {

struct Opponents {
  i64 slots, agents_per_world, first_world;
  u64 seed;
  Engine* const* engines;
  const bool* theirs;  // for each agent
  const i64* wanted;   // for each world
  i64* results;        // for each world and slot: the learner's half points, and the games
  // OPPONENT_SEATS of the schema.
  i64* opponent;
  float* state;
  bool* between_episodes;
  double* returns;
};

// What is known before a step, and the actions to replace.
struct Moves {
  Rows<const float> features;
  Rows<const bool> masks, acting;
  Rows<float> actions;
};

struct Outcomes {
  Rows<const float> rewards;
  Rows<const bool> ended;
};

// Both take the agents [first, last) of whole worlds. `space` has a row for each.
void answer(const Opponents& opponents, Workspace& space, const Moves& moves, RngKey rng, i64 first,
            i64 last);
void take_outcome(const Opponents& opponents, const Outcomes& outcomes, i64 first, i64 last);

}  // namespace pt::PT_ISA
