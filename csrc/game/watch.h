// Watches the user's game on each thread that plays it. A crash inside it becomes a message that
// names it, and exit status 1; a crash anywhere else goes to whoever handled it before. A hang
// shows in `stalled_polls`. Each library has its own copy of all this.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <new>

#include "guard.h"

namespace pt {
namespace watching {

constexpr int kSignalStackBytes = 65536;  // for a crash that is a stack overflow

inline thread_local const char* volatile game;  // that this thread is in
inline struct sigaction earlier_actions[NSIG];

struct Thread;
inline std::mutex threads_mutex;
inline Thread* threads = nullptr;  // those that have played and still live

struct Thread : ThreadWatch {
  Thread* next;
  const char* const volatile& playing = game;
  u64 polled_beats = 0;
  int stalled_polls = 0;
  std::unique_ptr<char[]> signal_stack;

  Thread() {
    stack_t stack;
    if (sigaltstack(nullptr, &stack) == 0 && stack.ss_flags & SS_DISABLE) {
      signal_stack.reset(new char[kSignalStackBytes]);
      stack.ss_sp = signal_stack.get(), stack.ss_size = kSignalStackBytes, stack.ss_flags = 0;
      sigaltstack(&stack, nullptr);
    }
    const std::lock_guard lock(threads_mutex);
    next = threads, threads = this;
  }

  ~Thread() {
    stack_t stack;
    if (signal_stack && sigaltstack(nullptr, &stack) == 0 && stack.ss_sp == signal_stack.get()) {
      stack.ss_flags = SS_DISABLE;
      sigaltstack(&stack, nullptr);
    }
    const std::lock_guard lock(threads_mutex);
    for (Thread** link = &threads; *link; link = &(*link)->next) {
      if (*link != this) continue;
      *link = next;
      break;
    }
  }
};

inline thread_local Thread self;

// In a forked child, only the thread that forked lives.
inline void forget_other_threads() {
  new (&threads_mutex) std::mutex;
  threads = &self;
  self.next = nullptr;
}

inline void on_crash(int signal, siginfo_t* info, void* context) {
  if (const char* const name = game) {
    const char* const notice =
        " crashed: a bad memory access, a division by 0, a stack overflow or the like. "
        "`puffer check` on it looks for the line. Checkpoints that were saved before are whole.\n";
    for (const char* part : {"\nerror: ", name, notice}) {
      [[maybe_unused]] const auto written = write(STDERR_FILENO, part, std::strlen(part));
    }
    _exit(1);
  }
  const struct sigaction& earlier = earlier_actions[signal];
  if (earlier.sa_flags & SA_SIGINFO) return earlier.sa_sigaction(signal, info, context);
  sigaction(signal, &earlier, nullptr);
  raise(signal);
}

}  // namespace watching

inline void watch_for_crashes() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action = {};
    action.sa_sigaction = watching::on_crash;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT}) {
      sigaction(signal, &action, &watching::earlier_actions[signal]);
    }
    pthread_atfork(nullptr, nullptr, watching::forget_other_threads);
  });
}

struct InGame {
  explicit InGame(const char* name) {
    watching::self.beat();
    watching::game = name;
  }
  ~InGame() { watching::game = nullptr; }
};

// The most calls of this function in a row that have found one thread at work on the same world.
inline int stalled_polls() {
  const std::lock_guard lock(watching::threads_mutex);
  int most = 0;
  for (watching::Thread* thread = watching::threads; thread; thread = thread->next) {
    const u64 beats = __atomic_load_n(&thread->beats, __ATOMIC_RELAXED);
    const bool stalled = thread->playing && beats == thread->polled_beats;
    thread->polled_beats = beats;
    thread->stalled_polls = stalled ? thread->stalled_polls + 1 : 0;
    most = puffer::max(most, thread->stalled_polls);
  }
  return most;
}

}  // namespace pt
