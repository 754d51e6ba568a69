// A bundled game, built into the extension so that it needs no compiler.
#include <vector>  // which a game may include, and then not within the namespace below

#include "cpu/kernel.h"
#include "game/host.h"

// Every game's struct has the same name.
namespace bundled::PT_GAME_NAME {
#include PT_GAME_HEADER
}

#define PT_QUOTE(word) #word
#define PT_TEXT(word) PT_QUOTE(word)

static const pt::GameInterface* game() {
  return pt::Host<bundled::PT_GAME_NAME::Game, __COUNTER__>::interface();
}
PT_KERNEL("game_" PT_TEXT(PT_GAME_NAME), game);
