// The instructions by which warps with different jobs pass work on: barriers in shared memory that
// are waited at by phase, and copies that report to them. tests/emulator/cuda/signals.h does the
// same on a CPU, for blocks that are not paired.
#pragma once

#include "cuda/ptx.h"

namespace pt {

PT_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A phase ends when so many have arrived, and all the bytes that they announced have come.
class Signal {
 public:
  PT_INLINE void prepare(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  PT_INLINE void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address())
                 : "memory");
  }

  // Once the copies that this thread has begun with `start_copy` are done.
  PT_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // For the end of the latest phase of that parity. The one before the first was odd.
  PT_INLINE void await(u32 parity) {
#if __CUDA_ARCH__ >= 900
#define PT_WAIT "try_wait"
#else
#define PT_WAIT "test_wait"
#endif
    asm volatile("{.reg .pred done; again: mbarrier." PT_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(address()),
                 "r"(parity)
                 : "memory");
#undef PT_WAIT
  }

  // The rest need Hopper.

  // At the same signal in one block of a pair.
  PT_INLINE void arrive_in(u32 block) {
    asm volatile(
        "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address()),
        "r"(block)
        : "memory");
  }

  PT_INLINE void arrive_announcing(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // From global to shared memory.
  PT_INLINE void start_bulk_copy(void* to, const void* from, u32 bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(address())
        : "memory");
  }

  // The same, to that place and signal in both blocks of a pair.
  PT_INLINE void start_bulk_copy_to_pair(void* to, const void* from, u32 bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(address()), "h"(u16(3))
        : "memory");
  }

 private:
  PT_INLINE u32 address() const { return shared_address(&state_); }

  u64 state_;
};

// After `prepare`, and before the barrier.
PT_INLINE void show_signals_to_copies() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Of all the threads of both blocks that have not left.
PT_INLINE void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Four warps together lower or raise the number of registers that each of their threads has.
template <int kCount>
PT_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
PT_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace pt
