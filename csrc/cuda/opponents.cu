// The books of a pool's opponents, around their moves. puffer_train/collect/opponents.py defines
// each.
#include "seats.h"

#include "cuda/kernel.h"
#include "cuda/operators.h"
#include "schema.h"

using namespace pt;

using Opponents = OpponentsOf<void>;

// For each slot.
struct Tally {
  u64 half_points, games, worlds;
};

// A thread has a world, and a slot.
PT_RUN_KERNEL(seat_opponents, Opponents o, i64 worlds, i64 restarted, Tally* tallies) {
  const i64 world = thread_in_grid();
  if (thread_in_grid() < o.slots) tallies[thread_in_grid()] = {};
  if (world >= worlds) return;
  for (i64 i = 0; i < 2 * o.slots; ++i) o.results[2 * o.slots * world + i] = 0;
  if (restarted || o.opponent[world] < 0) o.opponent[world] = o.wanted[world];
  for (i64 i = 0; restarted && i < o.agents_per_world; ++i) {
    const i64 agent = world * o.agents_per_world + i;
    o.between_episodes[agent] = true, o.returns[agent] = 0;
  }
}

PT_RUN_KERNEL(take_outcome, Opponents o, Outcomes outcomes, i64 worlds) {
  const i64 world = o.first_world + thread_in_grid();
  if (world < worlds) outcomes.tell(o, world);
}

// A warp has an agent, and the first of a world's has that world's results.
PT_RUN_KERNEL(strike_opponents, Opponents o, RolloutView rollout, i64 agents, i64 horizon,
              double* totals, i64 columns, Tally* tallies) {
  const i64 agent = o.first_agent() + thread_in_grid() / kWarp, own = threadIdx.x % kWarp;
  if (agent >= agents) return;
  if (o.theirs[agent]) {
    for (i64 row = agent * horizon + own; row < (agent + 1) * horizon; row += kWarp) {
      rollout.valid[row] = false, rollout.ended[row] = true;
      rollout.rewards[row] = rollout.values[row] = rollout.next_values[row] = 0;
    }
    for (i64 i = own; i < columns; i += kWarp) totals[agent * columns + i] = 0;
  }
  if (agent % o.agents_per_world) return;
  const i64 world = agent / o.agents_per_world;
  for (i64 slot = own; slot < o.slots; slot += kWarp) {
    if (o.opponent[world] == slot) atomicAdd(&tallies[slot].worlds, u64(1));
    const i64* const result = o.results + 2 * (world * o.slots + slot);
    if (!result[1]) continue;
    atomicAdd(&tallies[slot].half_points, u64(result[0]));
    atomicAdd(&tallies[slot].games, u64(result[1]));
  }
}
