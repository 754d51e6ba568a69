// What watches the user's game on the CPU, on each thread that plays it. guard.cpp has the rest.
#pragma once

#include "interface.h"
#include "runner.h"

namespace pt {

struct ThreadWatch {
  u64 beats = 0;          // rises with every world, so that a hang can be told from a long call
  bool auditing = false;  // whether this call's rows are checked

  void beat() { __atomic_store_n(&beats, beats + 1, __ATOMIC_RELAXED); }
};

ThreadWatch& thread_watch();

// A stand-in for a row, with a fence on either side. `return_row` copies what was written.
float* lend_row(const float* row, int size);
bool* lend_row(const bool* row, int size);
RowAudit return_row(float* row, int size);
RowAudit return_row(bool* row, int size);

// The runner's `Guard`.
class Guarded {
 public:
  void beat() const { watch_.beat(); }

  template <class T>
  T* lend(T* row, int size) const {
    return __builtin_expect(auditing_, 0) ? lend_row(row, size) : row;
  }

  template <class T>
  RowAudit take_back(T* row, int size) const {
    return __builtin_expect(auditing_, 0) ? return_row(row, size) : RowAudit{};
  }

 private:
  ThreadWatch& watch_ = thread_watch();
  const bool auditing_ = watch_.auditing;
};

}  // namespace pt
