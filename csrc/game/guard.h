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
inline u8* lend_row(const u8* row, int size) {
  return reinterpret_cast<u8*>(lend_row(reinterpret_cast<const bool*>(row), size));
}
inline RowAudit return_row(u8* row, int size) {
  return return_row(reinterpret_cast<bool*>(row), size);
}

// The runner's `Guard` for the steps that are not audited, which are nearly all.
class Beating : public Unguarded {
 public:
  void beat() const { watch_.beat(); }

 protected:
  ThreadWatch& watch_ = thread_watch();
};

// Its `Guard` for everything else.
class Guarded : public Beating {
 public:
  template <class T>
  T* lend(T* row, int size) const {
    return watch_.auditing ? lend_row(row, size) : row;
  }

  template <class T>
  RowAudit take_back(T* row, int size) const {
    return watch_.auditing ? return_row(row, size) : RowAudit{};
  }
};

}  // namespace pt
