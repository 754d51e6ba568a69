// How threads that step a game and a GPU that acts know whose turn it is. Mirrored in
// puffer_train/collect/exchange.py.
#pragma once

#include "interface.h"

namespace pt {

struct Exchange {
  struct Counter {
    i64 count, rest_of_cache_line[7];
  };
  // For each chunk, in pinned memory: how often its actions have come, and it has been stepped.
  Counter *acted, *stepped;
  i64* given;  // the GPU's own copy of `acted`
  i64 worlds, chunk_worlds, agents_per_world;

  PT_INLINE i64 chunks() const { return (worlds + chunk_worlds - 1) / chunk_worlds; }
};

}  // namespace pt
