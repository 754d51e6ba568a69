// csrc/cuda/signals.h for the emulator. A copy lands as early as it may, so that a stage that is
// refilled too soon spoils the product that still reads it.
#pragma once

#include "cuda/ptx.h"

namespace pt {

inline u32 shared_address(const void* pointer) {
  return u32(static_cast<const u8*>(pointer) - dynamic_shared());
}

class Signal {
 public:
  void prepare(int arrivals) { phase_ = 0, arrivals_ = missing_ = arrivals, kilobytes_ = 0; }

  void arrive() {
    if (missing_-- == 0) __builtin_trap();
    end_phase_if_due();
  }

  void arrive_after_copies() {
    close_copy_group();
    await_copy_groups<0>();
    arrive();
  }

  void await(u32 parity) {
    while (u32(phase_ % 2) == parity) emulator::await_change(phase_);
  }

  void arrive_announcing(u32 bytes) {
    kilobytes_ += bytes / 1024;
    arrive();
  }

  void start_bulk_copy(void* to, const void* from, u32 bytes) {
    if (u64(to) % 16 || u64(from) % 16 || bytes % 1024) __builtin_trap();
    __builtin_memcpy(to, from, bytes);
    kilobytes_ -= bytes / 1024;
    end_phase_if_due();
  }

  void arrive_in(u32) { __builtin_trap(); }
  void start_bulk_copy_to_pair(void*, const void*, u32) { __builtin_trap(); }

 private:
  void end_phase_if_due() {
    if (missing_ == 0 && kilobytes_ == 0) ++phase_, missing_ = arrivals_;
  }

  int phase_;
  u8 arrivals_, missing_;
  short kilobytes_;
};

inline void show_signals_to_copies() {}
inline void sync_pair() { __builtin_trap(); }

template <int kCount>
inline void give_up_registers() {}
template <int kCount>
inline void take_registers() {}

}  // namespace pt
