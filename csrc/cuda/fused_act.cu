// One policy step, for environments that the host steps. A block takes 16 agents.
// Example constants: PT_HIDDEN=64 PT_LAYERS=2 PT_FEATURES=118 PT_MINGRU=1
//   PT_ACTIONS=0,3 PT_MASKED=0
// Example constants: PT_HIDDEN=32 PT_LAYERS=1 PT_FEATURES=5 PT_MINGRU=0
//   PT_ACTIONS=2,3,17 PT_MASKED=1
#include "cuda/fused/actor.h"
#include "cuda/kernel.h"
#include "game/contract.h"
#include "sampling.h"

using namespace pt;

struct ActArguments {
  i64 agents;
  Rows<const float> features;
  Rows<float> state;
  Rows<const bool> resets;
  Rows<float> values;
  // With null `actions`, the hidden state stays as it is and only `values` is written.
  Rows<float> actions, logprobs;
  Rows<const bool> masks;
  const i64* step;
  u64 seed;
  i64 first_agent, greedy;
};

PT_RUN_KERNEL_WITH(__launch_bounds__(kTeam), fused_act, PolicyView policy, ActArguments a) {
  __shared__ ActorShared<1> shared;
  __shared__ HeadBoard board;
  const i64 first = i64(blockIdx.x) * kSide;
  const int count = int(min(i64(kSide), a.agents - first));
  const auto nearest = [&](int agent) { return first + min(agent, count - 1); };

  Actor<1, false> actor(policy, shared);
  actor.for_each_state([&](int agent, int i, float& x) { x = a.state[nearest(agent)][i]; });
  const u32 resets = __ballot_sync(kWholeWarp, *a.resets[nearest(lane())]);
  actor.forward([&](int agent) { return a.features[nearest(agent)]; }, resets, true, board);
  __syncthreads();

  const int own = threadIdx.x;
  if (own < count) *a.values[first + own] = board.value(own);
  if (!a.actions.data) return;
  actor.for_each_state([&](int agent, int i, float x) {
    if (agent < count) a.state[first + agent][i] = x;
  });
  if (own < count) {
    const i64 agent = first + own;
    float head[kHeadSize];
    board.read(own, head);
    const RowUniforms uniforms(a.seed, a.first_agent + agent, *a.step);
    *a.logprobs[agent] = sample_row(Actions{}, head, legal_actions(a.masks[agent], 0),
                                    policy.log_std, uniforms, a.greedy, a.actions[agent]);
  }
}
