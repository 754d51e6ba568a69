// What runtime.cpp offers the rest of what is linked with an Ocean game.
#pragma once

#define PT_EXPORT extern "C" __attribute__((visibility("default")))

namespace pt {

// Leaves the game for the `pt_ocean_try` that is under way, which returns the formatted reason.
[[noreturn]] __attribute__((format(printf, 1, 2))) void give_up(const char* format, ...);

// Where a path of the game's leads. Good until this thread's next call.
const char* from_root(const char* path);

}  // namespace pt
