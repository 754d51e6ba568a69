// Spreads a game's worlds over the threads.
#include "cpu/kernel.h"
#include "cpu/threads.h"
#include "game/interface.h"

namespace pt {

static void run_worlds(GameRange range, const GameBatch* batch, i64 worlds, i64 grain) {
  parallel_ranges(worlds, grain, [&](i64 begin, i64 end) { range(batch, begin, end); });
}
PT_KERNEL("run_worlds", run_worlds);

}  // namespace pt
