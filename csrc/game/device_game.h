// The game that a CUDA module is specialised to, by `NativeEnvironment.kernel_constants`:
//   PT_GAME_HEADER  its path, in quotes
//   PT_GAME_SIZES   statements that fix its sizes, such as p.rows=6;p.columns=18; (optional)
//   PT_GAME_BYTES   the size of a world on the host (optional)
#pragma once

#include "runner.h"

#include PT_GAME_HEADER

#ifndef PT_GAME_SIZES
#define PT_GAME_SIZES
#endif

namespace pt {

static_assert(!is_host_only<::Game>(), "a game that is `host_only` is not compiled for a GPU");

using GameWorld = World<::Game>;
using GameSetup = Setup<::Game>;

// How a thread holds its world: as a copy in its registers, or where it lies.
template <bool kLarge>
struct Holding {
  using Type = GameWorld;
  PT_INLINE static void put_back(GameWorld& stored, const GameWorld& held) { stored = held; }
};
template <>
struct Holding<true> {
  using Type = GameWorld&;
  PT_INLINE static void put_back(GameWorld&, const GameWorld&) {}
};
using HeldWorld = Holding<(sizeof(GameWorld) > kLargestCopiedWorld)>;

#ifdef PT_GAME_BYTES
static_assert(sizeof(GameWorld) == PT_GAME_BYTES,
              "the game differs from its build for the CPU: after an edit, build that again");
#endif

// With the sizes as constants, the compiler folds the spec and unrolls the loops over it.
PT_INLINE Runner<::Game> device_runner(const GameSetup* shared, u64* fault) {
  GameSetup setup = *shared;
  [[maybe_unused]] auto& p = setup.parameters;
  PT_GAME_SIZES
  return Runner<::Game>(setup, fault);
}

}  // namespace pt
