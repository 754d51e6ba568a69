// Ocean games' worlds, for puffer_train/games/ocean/worlds.py.
#include "cpu/kernel.h"
#include "ocean/worlds.h"

namespace pt {
namespace {

OceanWorlds* open(const OceanOptions* options, i64* worlds_and_rows) {
  watch_for_crashes();
  auto worlds = std::make_unique<OceanWorlds>(*options);
  worlds->open();
  worlds_and_rows[0] = worlds->count(), worlds_and_rows[1] = worlds->rows;
  return worlds.release();
}

void close(OceanWorlds* worlds) { std::unique_ptr<OceanWorlds>(worlds)->close(); }
const char* failure(OceanWorlds* worlds) { return worlds->failure(); }
void render(OceanWorlds* worlds, i64 index) { worlds->render(index); }
void report(OceanWorlds* worlds, float* log, Dict* out) { worlds->report(log, out); }
void* start_function() { return reinterpret_cast<void*>(OceanWorlds::start); }
void* step_function() { return reinterpret_cast<void*>(OceanWorlds::step); }

}  // namespace

PT_KERNEL("ocean_open", open);
PT_KERNEL("ocean_close", close);
PT_KERNEL("ocean_failure", failure);
PT_KERNEL("ocean_render", render);
PT_KERNEL("ocean_report", report);
PT_KERNEL("ocean_start_function", start_function);
PT_KERNEL("ocean_step_function", step_function);
PT_KERNEL("ocean_stalled_polls", stalled_polls);

}  // namespace pt
