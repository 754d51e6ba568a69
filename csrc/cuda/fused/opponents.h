// A team of warps makes the moves of the past policies that sit among a block's agents.
#pragma once

#include "cuda/fused/network.h"
#include "sampling.h"
#include "seats.h"

namespace pt {

using Opponents = OpponentsOf<PolicyView>;

// The network runs once for each policy that has a move to make here. Neighbours mostly share one.
// A lane stands for agent `first` + lane, and `acting`, `mask` and `action` are that one's.
template <class Actor, class Features>
PT_INLINE void answer(const Opponents& o, typename Actor::Shared& shared, HeadBoard& board,
                      i64 first, bool acting, const Features& features, const bool* mask,
                      float* action, i64 first_agent, i64 step) {
  const i64 agent = first + lane();
  acting &= agent >= o.first_agent();
  const int slot =
      acting && o.theirs[agent] ? int(o.opponent[u32(agent) / u32(o.agents_per_world)]) : -1;
  const u32 resets = __ballot_sync(kWholeWarp, acting && o.between_episodes[agent]);
  float* const states = o.state + first * kStateSize;
  for (u32 waiting = __ballot_sync(kWholeWarp, slot >= 0); waiting;) {
    const int chosen = __shfl_sync(kWholeWarp, slot, __ffs(waiting) - 1);
    const u32 own = __ballot_sync(kWholeWarp, slot == chosen);
    waiting &= ~own;
    const PolicyView policy = o.policies[chosen];
    Actor actor(policy, shared);
    actor.for_each_state([&](int row, int i, float& x) {
      x = own >> row & 1 ? states[row * kStateSize + i] : 0.0f;
    });
    actor.forward(features, resets, true, board);
    actor.for_each_state([&](int row, int i, float x) {
      if (own >> row & 1) states[row * kStateSize + i] = x;
    });
    if (warp() == 0 && slot == chosen) {
      float head[kHeadSize];
      board.read(lane(), head);
      const RowUniforms uniforms(o.seed, first_agent + agent, step);
      sample_row(Actions{}, head, legal_actions(mask, 0), policy.log_std, uniforms, false, action);
    }
  }
  // If `resets` mattered, the network's barriers lie between its reading and this.
  if (warp() == 0 && acting) o.between_episodes[agent] = false;
}

}  // namespace pt
