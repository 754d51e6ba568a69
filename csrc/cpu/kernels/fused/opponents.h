// Past policies in their seats. puffer_train/collect/opponents.py is the definition.
#pragma once

#include "act.h"
#include "seats.h"

namespace pt::PT_ISA {

using Opponents = OpponentsOf<Engine*>;

// Both take the agents [first, last) of whole worlds. `space` has a row for each.
void answer(const Opponents& opponents, Workspace& space, const Moves& moves, RngKey rng, i64 first,
            i64 last);
void take_outcome(const Opponents& opponents, const Outcomes& outcomes, i64 first, i64 last);

}  // namespace pt::PT_ISA
