// Keeps one team's rows of what its policy has made of all: see puffer_train/engines/teams.py.
#include "cuda/kernel.h"
#include "cuda/operators.h"
#include "game/contract.h"

using namespace pt;

struct Parts {
  struct {
    Rows<float> to, from;
    i64 width;  // 0 if there is no such part
  } each[4];
};

// A warp has a row.
PT_RUN_KERNEL(keep_team, Parts parts, Rows<const float> teams, i64 team, i64 rows) {
  const i64 row = thread_in_grid() / kWarp;
  if (row >= rows || *teams[row] != float(team)) return;
  PT_UNROLL
  for (const auto& part : parts.each) {
    for (i64 i = threadIdx.x % kWarp; i < part.width; i += kWarp)
      part.to[row][i] = part.from[row][i];
  }
}
