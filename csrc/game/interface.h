// The C interface of a compiled game, bundled or the user's. It names no game, so that an engine
// can call any. Mirrored in puffer_train/games/interface.py.
#pragma once

#include "contract.h"

namespace pt {

// World w is at `worlds` + w * world_bytes, and its agents have rows w * agents onward.
struct GameBatch {
  void* worlds;
  const void* setup;
  u64* fault;
  Rows<double> totals;

  Rows<const float> actions;
  // Of the step.
  Rows<float> rewards;
  Rows<bool> terminated, truncated;
  Rows<float> final_features;  // written where truncated; may be null
  Rows<u8> final_pixels;
  // Of the world as it is afterwards. A part of width 0 may be null.
  Rows<float> features;
  Rows<u8> pixels;
  Rows<bool> masks;  // ignored by a game without masks
  Rows<bool> valid;  // may be null

  // For `start`.
  u64 seed;
  i64 first_world;
};

// Works on worlds `begin` to `end` - 1. Threads may run ranges that do not overlap.
using GameRange = void (*)(const GameBatch* batch, i64 begin, i64 end);

struct GameInterface {
  GameRange step;  // starts a new episode where one ends, then observes
  GameRange observe;
  GameRange start;    // seeds zeroed worlds, then observes
  GameRange restart;  // starts new episodes, then observes
  // As Gymnasium's vector environments: shows an episode's last observation, and spends the
  // world's next step on its reset.
  GameRange step_then_wait;
  GameRange close;  // of worlds that have been started

  // Each returns how many there are, which may be more than `capacity`.
  int (*declare)(void* default_setup, Declaration* declarations, int capacity);
  int (*name_metrics)(const void* setup, const char** names, int capacity);
  int (*draw)(const void* setup, const void* world, Shape* shapes, int capacity);
  void (*specify)(const void* setup, puffer::Spec* spec);

  i32 world_bytes, setup_bytes, parameters_offset, max_agents, masked, drawn;
  i32 version, host_only, has_observe, has_bytes, has_mover;
};

}  // namespace pt
