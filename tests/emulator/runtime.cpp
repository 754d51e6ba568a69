// Schedules a block's threads. Each warp runs as far as it can before the next one starts, in an
// order that changes from block to block, so a missing barrier gives a wrong result.
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kMostThreads = 1024, kStackBytes = 256 << 10, kSharedBytes = 256 << 10;

struct Barrier {
  int arrived, expected, generation;
};

struct Thread {
  jmp_buf resume;
  const int* watched;  // it waits while that is as it was `seen`
  int seen;
  bool created, running;
};

// An exchange is named by its lowest lane. Its two buffers alternate, as a lane may arrive at the
// next exchange before another has read this one.
struct Exchange {
  Barrier barrier;
  unsigned mask;
  unsigned char values[2][32][64];
};

Thread threads[kMostThreads];
Exchange exchanges[kMostThreads];
Barrier barriers[16];
unsigned running_lanes[kMostThreads / 32];
alignas(1024) unsigned char shared[kSharedBytes];
jmp_buf scheduler;
int current, running;
void (*kernel)(void**);
void** arguments;

void pause() {
  if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

void release_if_full(Barrier& barrier, int expected) {
  if (barrier.arrived == 0 || barrier.arrived < expected) return;
  barrier.arrived = 0;
  ++barrier.generation;
}

void arrive(Barrier& barrier, int expected) {
  threads[current].watched = &barrier.generation;
  threads[current].seen = barrier.generation;
  ++barrier.arrived;
  release_if_full(barrier, expected);
  pause();
}

int lanes_of(const Exchange& own) {
  return __builtin_popcount(own.mask & running_lanes[current / 32]);
}

void thread_main() {
  for (;;) {
    kernel(arguments);
    threads[current].running = false;
    running_lanes[current / 32] &= ~(1u << lane());
    --running;
    if (!barriers[0].expected) release_if_full(barriers[0], running);
    for (int first = 0; first < 32; ++first) {
      Exchange& own = exchanges[current / 32 * 32 + first];
      release_if_full(own.barrier, lanes_of(own));
    }
    pause();
  }
}

__attribute__((noinline)) void resume(int index) {
  current = index;
  const unsigned flat = index;
  threadIdx = {flat % blockDim.x, flat / blockDim.x % blockDim.y, flat / blockDim.x / blockDim.y};
  if (_setjmp(scheduler)) return;
  if (threads[current].created) _longjmp(threads[current].resume, 1);
  threads[current].created = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = std::malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

// False if its threads wait for each other for ever.
bool run_block(int count, bool backward) {
  const int warps = (count + 31) / 32;
  running = count;
  for (Barrier& barrier : barriers) barrier = {};
  for (unsigned& lanes : running_lanes) lanes = 0;
  for (int i = 0; i < count; ++i) {
    threads[i].running = true;
    threads[i].watched = nullptr;
    exchanges[i].barrier = {};
    running_lanes[i / 32] |= 1u << i % 32;
  }
  for (bool any = true; any;) {
    any = false;
    for (int turn = 0; turn < warps; ++turn) {
      const int first = 32 * (backward ? warps - 1 - turn : turn);
      for (bool moved = true; moved;) {
        moved = false;
        for (int step = 0; step < 32; ++step) {
          const int i = first + (backward ? 31 - step : step);
          const Thread& thread = threads[i];
          if (i >= count || !thread.running) continue;
          if (thread.watched && *thread.watched == thread.seen) continue;
          resume(i);
          moved = any = true;
        }
      }
    }
  }
  return running == 0;
}

}  // namespace

bool has_awaited;

unsigned char* dynamic_bytes() { return shared; }

int lane() { return current % 32; }

void block_barrier(int number, int count) {
  barriers[number].expected = count;
  arrive(barriers[number], count ? count : running);
}

void await_change(const int& number) {
  threads[current].watched = &number;
  threads[current].seen = number;
  pause();
}

const unsigned char (*exchange(unsigned mask, const void* value, int bytes))[64] {
  Exchange& own = exchanges[current / 32 * 32 + __builtin_ctz(mask)];
  const auto values = own.values[own.barrier.generation & 1];
  if (own.barrier.arrived == 0) {
    for (int lane = 0; lane < 32; ++lane) values[lane][0] = 0;  // a lane that has left votes no
  }
  own.mask = mask;
  std::memcpy(values[lane()], value, bytes);
  arrive(own.barrier, lanes_of(own));
  return values;
}

}  // namespace emulator

// 0 if all went well, 1 for a deadlock, 2 for a write past the dynamic shared memory, 3 for a block
// of an `early` kernel that has not awaited the last one.
extern "C" int emulate(void (*entry)(void**), const unsigned* sizes, int shared_bytes,
                       void** values, int early) {
  using namespace emulator;
  constexpr int kGuardBytes = 4096;
  static bool backward = false;
  kernel = entry;
  arguments = values;
  gridDim = {sizes[0], sizes[1], sizes[2]};
  blockDim = {sizes[3], sizes[4], sizes[5]};
  for (unsigned i = 0; i < gridDim.x * gridDim.y * gridDim.z; ++i) {
    blockIdx = {i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y};
    std::memset(shared, 0xFF, shared_bytes + kGuardBytes);  // NaN in every float type
    backward = !backward, has_awaited = false;
    if (!run_block(blockDim.x * blockDim.y * blockDim.z, backward)) {
      for (Thread& thread : threads) thread.created = false;
      return 1;
    }
    if (early && !has_awaited) return 3;
    for (int byte = 0; byte < kGuardBytes; ++byte) {
      if (shared[shared_bytes + byte] != 0xFF) return 2;
    }
  }
  return 0;
}
