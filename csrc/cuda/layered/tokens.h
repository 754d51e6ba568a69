// Which step of which agent each token is. Activations have a column for each token.
#pragma once

#include "cuda/layered/panels.h"

namespace pt {

// A bundle's sequences are interleaved so that a lane's columns of a tile are four steps of one of
// them, and a scan needs no other lane.
constexpr int kBundle = 4, kPanelSteps = kPanel / kBundle;

// Packed in puffer_train/engines/layered/tokens.py.
struct Tokens {
  const i64* agents;  // of each sequence; null if they are in order
  i64 sequences;
  const i64* needed;  // if not null, it stands for `sequences`
  i64 horizon;
  i64 steps;  // the horizon with its padding; 0 in acting, where a token is a sequence

  PT_INLINE int count() const { return int(needed ? __ldcg(needed) : sequences); }

  PT_INLINE int sequence(u32 token) const {
    return steps ? token / (kBundle * u32(steps)) * kBundle + token % 8 / 2 : token;
  }
  PT_INLINE int step(u32 token) const { return steps ? token / 8 * 2 % u32(steps) + token % 2 : 0; }
  PT_INLINE u32 token(int sequence, int step) const {
    return sequence / kBundle * kBundle * u32(steps) + step / 2 * 8 + sequence % kBundle * 2 +
           step % 2;
  }

  // Padding repeats the last sequence and the last step, so that it is finite.
  PT_INLINE bool is_real(u32 token) const {
    return sequence(token) < count() && step(token) < horizon;
  }
  PT_INLINE i64 agent_of(int sequence) const {
    const int nearest = min(sequence, count() - 1);
    return agents ? agents[nearest] : nearest;
  }
  // Among the rollout's agents x horizon.
  PT_INLINE i64 row(u32 token) const {
    return agent_of(sequence(token)) * horizon + min(step(token), int(horizon) - 1);
  }
};

}  // namespace pt
