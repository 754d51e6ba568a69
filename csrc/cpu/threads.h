// A parallel loop over tiles. Which thread takes a tile is left to chance, so a result stays the
// same on any number of threads as long as the tiles are fixed and their sums are added in order.
#pragma once

#include "portable.h"

namespace pt {

int thread_count();

void run_tiles(i64 tiles, void (*body)(const void* context, i64 tile, int worker),
               const void* context);

// Calls `body(tile, worker)` for each tile in [0, tiles), and returns when all are done. `worker`
// is below `thread_count()`, and no two calls that overlap share one. The body must not throw.
// A single tile, and a loop inside another, run on the calling thread as worker 0.
template <class Body>
PT_INLINE void parallel_for(i64 tiles, const Body& body) {
  run_tiles(
      tiles,
      [](const void* context, i64 tile, int worker) {
        (*static_cast<const Body*>(context))(tile, worker);
      },
      &body);
}

// Calls `body(begin, end)` for each range of `grain` items in [0, count).
template <class Body>
PT_INLINE void parallel_ranges(i64 count, i64 grain, const Body& body) {
  parallel_for((count + grain - 1) / grain, [&](i64 tile, int) {
    const i64 begin = tile * grain;
    body(begin, count - begin < grain ? count : begin + grain);
  });
}

}  // namespace pt
