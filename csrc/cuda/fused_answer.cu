// The opponents' moves at one step, for a game that is stepped apart from the policy.
//   PT_AGENTS   in a block: at most 16
// Example constants: PT_HIDDEN=64 PT_LAYERS=2 PT_FEATURES=30 PT_MINGRU=1
//   PT_ACTIONS=0,3 PT_MASKED=1 PT_AGENTS=16 PT_SHARED_BYTES=8192
// Example constants: PT_HIDDEN=128 PT_LAYERS=2 PT_FEATURES=84 PT_MINGRU=0 PT_STREAMED=8 PT_DELTA=0
//   PT_ACTIONS=2,7 PT_MASKED=0 PT_AGENTS=16 PT_SHARED_BYTES=16384
#if PT_STREAMED
#include "cuda/fused/streaming_actor.h"
#else
#include "cuda/fused/actor.h"
#endif
#include "cuda/fused/opponents.h"
#include "cuda/kernel.h"

using namespace pt;

#if PT_STREAMED
using AnsweringActor = StreamingActor<1, PT_AGENTS>;
#else
using AnsweringActor = Actor<1, false>;
#endif

struct alignas(16) Shared {
  AnsweringActor::Shared actor;
  HeadBoard board;
};
static_assert(sizeof(Shared) <= PT_SHARED_BYTES);

// The learner has drawn for this step, so `next_step` is one ahead.
PT_RUN_KERNEL_WITH(__launch_bounds__(kTeam), fused_answer, Opponents opponents, Moves moves,
                   i64 agents, const i64* next_step, i64 first_agent) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const i64 first = opponents.first_agent() + i64(blockIdx.x) * PT_AGENTS;
  const int count = int(min(i64(PT_AGENTS), agents - first));
  const auto nearest = [&](int row) { return first + min(row, count - 1); };
  const i64 own = nearest(lane());
  Answerer<AnsweringActor> answerer(opponents, shared.actor, first, count);
  answerer.answer(
      shared.board, [&](int row) { return moves.features[nearest(row)]; }, *moves.acting[own],
      moves.masks[own], moves.actions[own], first_agent, *next_step - 1);
  answerer.put_back();
}
