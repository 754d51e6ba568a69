// The user's game, compiled on demand with its path as PT_GAME_HEADER. guard.cpp exports it.
#include "guard.h"
#include "host.h"

#include PT_GAME_HEADER

namespace pt {

const GameInterface* compiled_game() { return Host<::Game, __COUNTER__, Guarded>::interface(); }

}  // namespace pt
