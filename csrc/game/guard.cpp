// Puts the user's game under watch.h. In a sample of calls, it writes to fenced copies of its rows.
//
// It is compiled apart from the game, whose own names might clash with those of POSIX, and once for
// all games.
#include "guard.h"

#include <atomic>
#include <cstring>
#include <vector>

#include "watch.h"

namespace pt {

// In library.cpp.
const GameInterface* compiled_game();
GameRange unaudited_step();
const char* game_header();
bool game_checks_its_indices();

namespace {

constexpr int kFence = 4096;            // elements on either side of a lent row
constexpr u32 kUnwritten = 0x7FC5A5A5;  // a NaN that no arithmetic on ordinary numbers makes
constexpr u8 kNoFlag = 0xA5;            // neither false nor true
constexpr int kEagerCalls = 1024;       // after worlds are started, every step is audited
constexpr int kCallsPerAudit = 1024;    // afterwards, on average

std::atomic<int> eager_calls;  // that are left

struct Auditor {
  puffer::Random random{1};  // a fixed period might always miss the same steps of an episode
  std::vector<u32> features;
  std::vector<u8> flags;
};

thread_local Auditor self;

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

// Replaces one function of the table by one that marks the thread while it runs.
template <auto kMember, bool kSampled, class Result, class... Arguments>
void watch(GameInterface& table, Result (*function)(Arguments...)) {
  static const auto inner = function;
  table.*kMember = [](Arguments... arguments) {
    thread_watch().auditing = !kSampled || (eager_calls > 0 && eager_calls-- > 0) ||
                              self.random.below(kCallsPerAudit) == 0;
    const InGame mark(game_header());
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
    (thread_watch().auditing ? audited : unaudited)(batch, begin, end);
  };
  watch_each<true, &T::step, &T::step_then_wait>(table);
  watch_each<false, &T::observe, &T::start, &T::restart, &T::close, &T::declare, &T::name_metrics,
             &T::draw, &T::specify>(table);
  static const GameRange start = table.start;
  table.start = [](const GameBatch* batch, i64 begin, i64 end) {
    eager_calls = kEagerCalls;
    start(batch, begin, end);
  };
  watch_for_crashes();
  return table;
}

}  // namespace

ThreadWatch& thread_watch() { return watching::self; }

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

PT_EXPORT int pt_stalled_polls() { return pt::stalled_polls(); }
