// Loops run on the process's OpenMP threads where torch has loaded some: those spin for a while
// after each of torch's operations, and would take the cores from a second pool. Otherwise they
// run on a pool of our own.
#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cpu/kernel.h"

namespace pt {
namespace {

thread_local bool inside_loop = false;

struct Loop {
  i64 tiles;
  void (*body)(const void*, i64, int);
  const void* context;
  std::atomic<i64> next_tile{0};
  std::atomic<int> next_worker{0};

  static void work(void* address) {
    Loop& loop = *static_cast<Loop*>(address);
    const int worker = loop.next_worker.fetch_add(1, std::memory_order_relaxed);
    inside_loop = true;
    for (i64 tile; (tile = loop.next_tile.fetch_add(1, std::memory_order_relaxed)) < loop.tiles;) {
      loop.body(loop.context, tile, worker);
    }
    inside_loop = false;
  }
};

// A loop offers seats. It waits for the helpers that took one, never for one that is yet to wake.
class Pool {
 public:
  void run(Loop& loop, int threads) {
    const std::lock_guard one_loop_at_a_time(turn_);
    if (helpers_ > threads - 1) {  // spare helpers would spin on the cores of the others
      ++generation_;
      helpers_ = 0;
    }
    for (; helpers_ < threads - 1; ++helpers_) {
      std::thread([this, generation = generation_.load()] { help(generation); }).detach();
    }
    loop_ = &loop;
    seats_ = threads - 1;
    wake_sleepers();
    Loop::work(&loop);
    seats_ = 0;
    await([this] { return working_ == 0; });
  }

 private:
  // Spins through the short gaps between loops, yielding to whatever wants the core, then sleeps.
  template <class Condition>
  void await(Condition holds) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    while (std::chrono::steady_clock::now() < until) {
      if (holds()) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  void wake_sleepers() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

  void help(int generation) {
    for (;;) {
      await([&] { return seats_ > 0 || generation_ != generation; });
      if (generation_ != generation) return;
      ++working_;  // before the seat is taken, so that the loop cannot end in between
      if (seats_-- > 0) Loop::work(loop_);
      if (--working_ == 0) wake_sleepers();
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable changed_;
  Loop* loop_ = nullptr;
  int helpers_ = 0;
  std::atomic<int> seats_{0}, working_{0}, sleepers_{0}, generation_{0};
};

using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);

// Each calling thread has its own, as it has in OpenMP.
thread_local OpenMpParallel openmp_parallel = nullptr;
thread_local int threads = 1;

bool forked = false;
Pool* pool = new Pool;  // never destroyed, as its threads outlive `main`

// A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
[[maybe_unused]] const int at_fork = pthread_atfork(nullptr, nullptr, [] {
  forked = true;
  openmp_parallel = nullptr;
  pool = new Pool;
});

void set_threads(int count, bool share_openmp) {
  threads = count;
  void* found = share_openmp && !forked ? dlsym(RTLD_DEFAULT, "GOMP_parallel") : nullptr;
  openmp_parallel = reinterpret_cast<OpenMpParallel>(found);
}

// torch.set_num_threads would do, but it also ends and restarts the threads of another pool.
void set_openmp_threads(int count) {
  void* found = dlsym(RTLD_DEFAULT, "omp_set_num_threads");
  if (found) reinterpret_cast<void (*)(int)>(found)(count);
}

}  // namespace

int thread_count() { return threads; }

void run_tiles(i64 tiles, void (*body)(const void*, i64, int), const void* context) {
  const int count = thread_count();
  if (tiles <= 1 || count == 1 || inside_loop) {
    for (i64 tile = 0; tile < tiles; ++tile) body(context, tile, 0);
    return;
  }
  Loop loop{tiles, body, context};
  if (openmp_parallel) {
    // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
    openmp_parallel(Loop::work, &loop, unsigned(count), 0);
  } else {
    pool->run(loop, count);
  }
}

PT_KERNEL("set_threads", set_threads);
PT_KERNEL("set_openmp_threads", set_openmp_threads);
PT_KERNEL("thread_count", thread_count);

}  // namespace pt
