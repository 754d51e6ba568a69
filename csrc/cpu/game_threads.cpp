// Spreads a game's worlds over the threads.
#include "cpu/kernel.h"
#include "cpu/threads.h"
#include "game/interface.h"

namespace pt {

static void run_worlds(GameRange range, const GameBatch* batch, i64 worlds) {
  constexpr i64 kGrain = 256;  // enough steps of the cheapest game to be worth a thread's waking
  parallel_ranges(worlds, kGrain, [&](i64 begin, i64 end) { range(batch, begin, end); });
}
PT_KERNEL("run_worlds", run_worlds);

}  // namespace pt
