// A team of warps makes the moves of the past policies that sit among a block's agents.
#pragma once

#include "cuda/fused/network.h"
#include "sampling.h"
#include "seats.h"

namespace pt {

using Opponents = OpponentsOf<PolicyView>;

// It holds the hidden state of the `count` agents from `first` on, until `put_back`. A lane stands
// for the agent of its number.
template <class Actor>
class Answerer {
 public:
  PT_INLINE Answerer(const Opponents& o, typename Actor::Shared& shared, i64 first, int count)
      : o_(o), actor_(o.policies[0], shared), first_(first) {
    agent_ = first + min(lane(), count - 1), world_ = u32(agent_) / u32(o.agents_per_world);
    seated_ = lane() < count && agent_ >= o.first_agent();
    theirs_ = __ballot_sync(kWholeWarp, seated_ && o.theirs[agent_]);
    actor_.for_each_state(
        [&](int row, int i, float& x) { x = theirs_ >> row & 1 ? state(row)[i] : 0.0f; });
  }

  // The network runs once for each policy that has a move to make here. `acting`, `mask` and
  // `action` are the lane's own.
  template <class Features>
  PT_INLINE void answer(HeadBoard& board, const Features& features, bool acting, const bool* mask,
                        float* action, i64 first_agent, i64 step) {
    const int slot = int(o_.opponent[world_]);
    const u32 resets = __ballot_sync(kWholeWarp, o_.between_episodes[agent_]);
    const u32 moving = __ballot_sync(kWholeWarp, acting) & theirs_;
    float head[kHeadSize] = {};
    for (u32 waiting = moving; waiting;) {
      const int chosen = __shfl_sync(kWholeWarp, slot, __ffs(waiting) - 1);
      const u32 own = __ballot_sync(kWholeWarp, slot == chosen) & moving;
      waiting &= ~own;
      actor_.take(o_.policies[chosen]);
      actor_.forward(features, resets, own, board);
      if (warp() == 0 && slot == chosen) board.read(lane(), head);
    }
    if (warp() != 0) return;
    if (moving >> lane() & 1) {
      sample_row(Actions{}, head, legal_actions(mask, 0), o_.policies[slot].log_std,
                 RowUniforms(o_.seed, first_agent + agent_, step), false, action);
    }
    // Wherever `resets` matters, the network's barriers lie between its reading and this.
    if (seated_ && acting) o_.between_episodes[agent_] = false;
  }

  PT_INLINE void put_back() {
    actor_.for_each_state([&](int row, int i, float x) {
      if (theirs_ >> row & 1) state(row)[i] = x;
    });
  }

 private:
  PT_INLINE float* state(int row) const { return o_.state + (first_ + row) * kStateSize; }

  const Opponents& o_;
  Actor actor_;
  i64 first_, agent_;
  u32 world_, theirs_;
  bool seated_;
};

}  // namespace pt
