// One policy step for a tile of agents.
#pragma once

#include "engine.h"
#include "game/contract.h"

namespace pt::PT_ISA {

// What agents see and remember.
struct Situation {
  Rows<const float> features;
  Rows<const bool> masks;
  Rows<float> state;
  Rows<const bool> resets;
};

struct Decision {
  Rows<float> actions, logprobs, values;
};

// The forward pass of agents [first, last), whose heads end up in the activations' first rows.
void look(const Network& network, Activations& activations, const Situation& situation, i64 first,
          i64 last, bool advance_state);

// Looks, and draws each agent's action.
void act(const Network& network, Workspace& space, const Situation& situation, const RngKey& rng,
         const Decision& out, i64 first, i64 last);

// Likewise for the agents of a list.
void act(const Network& network, Workspace& space, const Situation& situation, const RngKey& rng,
         const Decision& out, const i64* agents, i64 count);

// As `parallel_for`, over tiles that hold so many agents in all. Below some 100 µs, waking threads
// gains little and takes cores from an environment's workers.
template <class Body>
void run_tiles(const Network& network, i64 agents, i64 tiles, const Body& body) {
  constexpr i64 kWorthThreads = 4'000'000;  // multiply-adds
  if (agents * network.log_std_offset() >= kWorthThreads) return parallel_for(tiles, body);
  for (i64 tile = 0; tile < tiles; ++tile) body(tile, 0);
}

// How many groups of agents make a tile. An agent's numbers do not depend on its tile, so this may
// follow the threads: each gets the same number of tiles, none of them large.
inline i64 groups_per_tile(i64 groups, i64 group_size) {
  constexpr i64 kMostRows = 48, kFewestRows = 12;
  const i64 most = std::max<i64>(kMostRows / group_size, 1);
  const i64 tiles = round_up(divide_up(groups, most), thread_count());
  return std::max(divide_up(groups, std::max<i64>(tiles, 1)), divide_up(kFewestRows, group_size));
}

}  // namespace pt::PT_ISA
