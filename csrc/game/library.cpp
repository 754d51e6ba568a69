// The user's game, compiled on demand with its path as PT_GAME_HEADER. guard.cpp exports it.
#ifndef PT_TRANSLATED
#include <memory>  // a header may count on the standard names that this brings
#endif

#include "guard.h"
#include "host.h"

#include PT_GAME_HEADER

namespace pt {

constexpr int kDeclarations = __COUNTER__;

const GameInterface* compiled_game() { return Host<::Game, kDeclarations, Guarded>::interface(); }

GameRange unaudited_step() { return Host<::Game, kDeclarations, Beating>::stepper(); }

const char* game_header() { return PT_GAME_HEADER; }

bool game_checks_its_indices() { return Raises<::Game>::value; }

}  // namespace pt
