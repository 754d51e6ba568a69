// A stage of turns.h, with a thread to a world.
#include "turns.h"
#include "cpu/kernel.h"
#include "cpu/threads.h"

namespace pt {

static void turn_stage(const Turns* turns, const GameBatch* game, i64 stage) {
  parallel_ranges(turns->worlds, 256, [&](i64 begin, i64 end) {
    for (i64 world = begin; world < end; ++world) {
      WorldTurns(*turns, *game, world, 0, 1, [] {}).run(Turns::Stage(stage));
    }
  });
}
PT_KERNEL("turn_stage", turn_stage);

}  // namespace pt
