// Steps a game, one thread to a world.
// Example constants: PT_GAME_HEADER="breakout.h" PT_STAGED=3808
//
// A thread that wrote its own rows to global memory would touch a new sector with every store. So
// a block stages its features in PT_STAGED floats of shared memory, and then copies them out in
// order. With PT_STAGED=0, for rows that do not fit, they are written directly. Where a world may
// have more than 64 agents, `game_show` observes afterwards, with a thread for each agent.
#include "cuda/device.h"
#include "cuda/kernel.h"
#include "game/device_game.h"
#include "game/interface.h"

namespace pt {

// Of a block. Threads beyond its worlds only help with the copy.
constexpr int kWorlds = 32, kMaxThreads = 256;

// `rows` start at the world's first agent.
PT_INLINE void show(const Runner<::Game>& runner, const GameBatch& batch, const GameWorld& world,
                    i64 first, int agent, Rows<float> rows) {
  const bool acts = *batch.valid[first + agent] = runner.acts(world, agent);
  runner.observe(world, agent, acts, rows, batch.pixels.from(first));
  runner.mask(world, agent, acts, batch.masks.from(first));
  if (!PT_STAGED) check_features(batch.fault, rows[agent], runner.features(), world.age);
}

// Runs `change(runner, world, index)` on each of the block's worlds, and then observes them.
template <class Change>
PT_INLINE void update_worlds(const GameBatch& batch, i64 count, const Change& change) {
  __shared__ float staged[PT_STAGED + 1];
  follow_last_kernel();
  const auto runner = device_runner(static_cast<const GameSetup*>(batch.setup), batch.fault);
  const int agents = runner.agents(), features = runner.features();
  const int stride = features | 1;  // odd, to spread the threads over the banks
  const i64 first_world = i64(blockIdx.x) * kWorlds, index = first_world + threadIdx.x;
  GameWorld* worlds = static_cast<GameWorld*>(batch.worlds);

  if (threadIdx.x < kWorlds && index < count) {
    HeldWorld::Type world = worlds[index];
    change(runner, world, index);
    HeldWorld::put_back(worlds[index], world);
    const i64 first = index * agents;
    const Rows<float> rows = PT_STAGED ? Rows<float>{staged, stride}.from(threadIdx.x * agents)
                                       : batch.features.from(first);
    for (int agent = 0; GameWorld::kAgents <= 64 && agent < agents; ++agent) {
      show(runner, batch, world, first, agent, rows);
    }
  }
  if (!PT_STAGED) return;

  __syncthreads();
  const int values = int(puffer::min(i64(kWorlds), count - first_world)) * agents * features;
  const Rows<float> out = batch.features.from(first_world * agents);
  bool faulty = false;
#pragma unroll 8
  for (int i = threadIdx.x; i < values; i += blockDim.x) {
    const int row = i / features, column = i - row * features;
    const float value = staged[row * stride + column];
    out[row][column] = value;
    faulty |= is_fault(value);
  }
  for (int row = 0; faulty && row < values / features; ++row) {
    check_features(batch.fault, staged + row * stride, features, worlds[first_world].age);
  }
}

}  // namespace pt

PT_RUN_KERNEL_WITH(__launch_bounds__(pt::kMaxThreads), game_start, pt::GameBatch batch,
                   pt::i64 count) {
  pt::update_worlds(batch, count, [&](const auto& runner, pt::GameWorld& world, pt::i64 index) {
    runner.start(world, batch.seed, pt::u64(batch.first_world + index));
  });
}

PT_RUN_KERNEL_WITH(__launch_bounds__(pt::kMaxThreads), game_observe, pt::GameBatch batch,
                   pt::i64 count) {
  pt::update_worlds(batch, count, [](const auto&, pt::GameWorld&, pt::i64) {});
}

PT_RUN_KERNEL(game_show, pt::GameBatch batch, pt::i64 count) {
  using namespace pt;
  if constexpr (GameWorld::kAgents > 64) {
    const auto runner = device_runner(static_cast<const GameSetup*>(batch.setup), batch.fault);
    const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x, index = row / runner.agents();
    if (index >= count) return;
    const i64 first = index * runner.agents();
    const GameWorld& world = static_cast<const GameWorld*>(batch.worlds)[index];
    show(runner, batch, world, first, int(row - first), batch.features.from(first));
  }
}

PT_RUN_KERNEL_WITH(__launch_bounds__(pt::kMaxThreads), game_step, pt::GameBatch batch,
                   pt::i64 count) {
  pt::update_worlds(batch, count, [&](const auto& runner, pt::GameWorld& world, pt::i64 index) {
    const pt::i64 first = index * runner.agents();
    const pt::Rows<float> finals = batch.final_features.from(first);
    const auto endings =
        runner.step(world, batch.actions.from(first), batch.rewards.from(first), finals,
                    batch.totals.from(first), batch.final_pixels.from(first));
    for (int agent = 0; agent < runner.agents(); ++agent) {
      const bool truncated = endings.truncated[agent];
      *batch.terminated[first + agent] = endings.terminated[agent];
      *batch.truncated[first + agent] = truncated;
      if (truncated && finals.data)
        pt::check_features(batch.fault, finals[agent], runner.features(), world.age);
    }
  });
}
