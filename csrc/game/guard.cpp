// Watches the user's game. A crash inside it becomes a message that names it, and exit status 1; a
// crash anywhere else goes to whoever handled it before. A hang shows in `pt_stalled_polls`. In a
// sample of calls, the game writes to fenced copies of its rows.
//
// It is compiled apart from the game, whose own names might clash with those of POSIX, and once for
// all games.
#include "guard.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

namespace pt {

// In library.cpp.
const GameInterface* compiled_game();
GameRange unaudited_step();
const char* game_header();
bool game_checks_its_indices();

namespace {

constexpr int kFence = 4096;              // elements on either side of a lent row
constexpr u32 kUnwritten = 0x7FC5A5A5;    // a NaN that no arithmetic on ordinary numbers makes
constexpr u8 kNoFlag = 0xA5;              // neither false nor true
constexpr int kEagerCalls = 1024;         // after worlds are started, every step is audited
constexpr int kCallsPerAudit = 1024;      // afterwards, on average
constexpr int kSignalStackBytes = 65536;  // for a crash that is a stack overflow

thread_local volatile sig_atomic_t in_game;
struct sigaction earlier_actions[NSIG];

std::atomic<int> eager_calls;  // that are left

struct Thread;
std::mutex threads_mutex;
Thread* threads = nullptr;  // those that have played and still live

struct Thread : ThreadWatch {
  Thread* next;
  const volatile sig_atomic_t& playing = in_game;
  u64 polled_beats = 0;
  int stalled_polls = 0;
  puffer::Random random{1};  // a fixed period might always miss the same steps of an episode
  std::vector<u32> features;
  std::vector<u8> flags;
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

thread_local Thread self;

// In a forked child, only the thread that forked lives.
void forget_other_threads() {
  new (&threads_mutex) std::mutex;
  threads = &self;
  self.next = nullptr;
}

template <class T>
T* fenced(std::vector<T>& scratch, int size, T fence) {
  if (scratch.size() != size_t(size + 2 * kFence)) scratch.assign(size + 2 * kFence, fence);
  return scratch.data() + kFence;
}

// `RowAudit::excess`. A broken fence is built anew for the next row.
template <class T>
int excess_of(std::vector<T>& scratch, int size, T fence) {
  if (game_checks_its_indices()) return 0;
  const T *before = scratch.data(), *after = before + kFence + size;
  const auto whole = [&](const T* part) {  // libc's comparison is the fastest at hand
    return part[0] == fence && !std::memcmp(part, part + 1, (kFence - 1) * sizeof(T));
  };
  if (whole(before) && whole(after)) return 0;
  int excess = 0;
  for (int i = 0; i < kFence; ++i) {
    if (after[i] != fence) excess = i + 1;
  }
  scratch.clear();
  return excess ? excess : -1;
}

void on_crash(int signal, siginfo_t* info, void* context) {
  if (in_game) {
    const char* const notice =
        " crashed: a bad memory access, a division by 0, a stack overflow or the like. "
        "`puffer check` on it looks for the line. Checkpoints that were saved before are whole.\n";
    for (const char* part : {"\nerror: ", game_header(), notice}) {
      [[maybe_unused]] const auto written = write(STDERR_FILENO, part, std::strlen(part));
    }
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
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};
  for (const int signal : signals) sigaction(signal, &action, &earlier_actions[signal]);
}

struct InGame {
  explicit InGame(bool sampled) {
    Thread& thread = self;
    thread.auditing = !sampled || (eager_calls > 0 && eager_calls-- > 0) ||
                      thread.random.below(kCallsPerAudit) == 0;
    thread.beat();
    in_game = 1;
  }
  ~InGame() { in_game = 0; }
};

// Replaces one function of the table by one that marks the thread while it runs.
template <auto kMember, bool kSampled, class Result, class... Arguments>
void watch(GameInterface& table, Result (*function)(Arguments...)) {
  static const auto inner = function;
  table.*kMember = [](Arguments... arguments) {
    const InGame mark(kSampled);
    return inner(arguments...);
  };
}

template <bool kSampled, auto... kMembers>
void watch_each(GameInterface& table) {
  (watch<kMembers, kSampled>(table, table.*kMembers), ...);
}

GameInterface watched(GameInterface table) {
  using T = GameInterface;
  static const GameRange audited = table.step, unaudited = unaudited_step();
  table.step = [](const GameBatch* batch, i64 begin, i64 end) {
    (self.auditing ? audited : unaudited)(batch, begin, end);
  };
  watch_each<true, &T::step, &T::step_then_wait>(table);
  watch_each<false, &T::observe, &T::start, &T::restart, &T::declare, &T::name_metrics, &T::draw,
             &T::specify>(table);
  static const GameRange start = table.start;
  table.start = [](const GameBatch* batch, i64 begin, i64 end) {
    eager_calls = kEagerCalls;
    start(batch, begin, end);
  };
  watch_for_crashes();
  pthread_atfork(nullptr, nullptr, forget_other_threads);
  return table;
}

}  // namespace

ThreadWatch& thread_watch() { return self; }

float* lend_row(const float*, int size) {
  u32* const lent = fenced(self.features, size, kUnwritten);
  for (int i = 0; i < size; ++i) lent[i] = kUnwritten;
  return reinterpret_cast<float*>(lent);
}

bool* lend_row(const bool* row, int size) {
  return static_cast<bool*>(std::memcpy(fenced(self.flags, size, kNoFlag), row, size));
}

RowAudit return_row(float* row, int size) {
  RowAudit audit;
  const u32* const lent = self.features.data() + kFence;
  for (int i = size - 1; i >= 0; --i) {
    if (lent[i] == kUnwritten) {
      audit.unwritten = i;
    } else {
      row[i] = bits_float(lent[i]);
    }
  }
  audit.excess = excess_of(self.features, size, kUnwritten);
  return audit;
}

RowAudit return_row(bool* row, int size) {
  std::memcpy(row, self.flags.data() + kFence, size);
  return {excess_of(self.flags, size, kNoFlag)};
}

}  // namespace pt

#define PT_EXPORT extern "C" __attribute__((visibility("default")))

PT_EXPORT const pt::GameInterface* pt_game() {
  static const pt::GameInterface table = pt::watched(*pt::compiled_game());
  return &table;
}

// The most calls of this function in a row that have found one thread at work on the same world.
PT_EXPORT int pt_stalled_polls() {
  const std::lock_guard lock(pt::threads_mutex);
  int most = 0;
  for (pt::Thread* thread = pt::threads; thread; thread = thread->next) {
    const pt::u64 beats = __atomic_load_n(&thread->beats, __ATOMIC_RELAXED);
    const bool stalled = thread->playing && beats == thread->polled_beats;
    thread->polled_beats = beats;
    thread->stalled_polls = stalled ? thread->stalled_polls + 1 : 0;
    most = puffer::max(most, thread->stalled_polls);
  }
  return most;
}
