// Turns a crash inside the user's game into a message that names it, and exit status 1. A crash
// anywhere else goes to whoever handled it before.
//
// It is compiled apart from the game, whose own names might clash with those of POSIX.
#include <signal.h>
#include <unistd.h>

#include "interface.h"

namespace pt {
namespace {

thread_local volatile sig_atomic_t in_game;
struct sigaction earlier_actions[NSIG];

void on_crash(int signal, siginfo_t* info, void* context) {
  if (in_game) {
    static const char notice[] = "\nerror: " PT_GAME_HEADER
                                 " crashed: a bad memory access, a division by 0 or the like. "
                                 "`puffer check` on it looks for "
                                 "the line. Checkpoints that were saved before are whole.\n";
    [[maybe_unused]] const auto written = write(STDERR_FILENO, notice, sizeof notice - 1);
    _exit(1);
  }
  const struct sigaction& earlier = earlier_actions[signal];
  if (earlier.sa_flags & SA_SIGINFO) return earlier.sa_sigaction(signal, info, context);
  sigaction(signal, &earlier, nullptr);
  raise(signal);
}

void watch_for_crashes() {
  struct sigaction action = {};
  action.sa_sigaction = on_crash;
  action.sa_flags = SA_SIGINFO;
  const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};
  for (const int signal : signals) sigaction(signal, &action, &earlier_actions[signal]);
}

struct InGame {
  InGame() { in_game = 1; }
  ~InGame() { in_game = 0; }
};

// Replaces one function of the table by one that marks the thread while it runs.
template <auto kMember, class Table, class Result, class... Arguments>
void watch(Table& table, Result (*function)(Arguments...)) {
  static const auto inner = function;
  table.*kMember = [](Arguments... arguments) {
    const InGame mark;
    return inner(arguments...);
  };
}

template <auto... kMembers>
GameInterface watched(GameInterface table) {
  (watch<kMembers>(table, table.*kMembers), ...);
  watch_for_crashes();
  return table;
}

}  // namespace

const GameInterface* compiled_game();  // in library.cpp

}  // namespace pt

extern "C" __attribute__((visibility("default"))) const pt::GameInterface* pt_game() {
  using Table = pt::GameInterface;
  static const Table table =
      pt::watched<&Table::step, &Table::observe, &Table::start, &Table::restart,
                  &Table::step_then_wait, &Table::name_metrics, &Table::draw, &Table::specify>(
          *pt::compiled_game());
  return &table;
}
