// A stage of turns.h, with a warp to a world.
#include "cuda/device.h"
#include "cuda/kernel.h"
#include "turns.h"

using namespace pt;

PT_RUN_KERNEL(turn_stage, Turns turns, GameBatch game, i64 stage) {
  const i64 world = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  if (world >= turns.worlds) return;
  const auto sync = [] { __syncwarp(); };
  WorldTurns(turns, game, world, threadIdx.x % kWarp, kWarp, sync).run(Turns::Stage(stage));
}
