// The host's side of a rollout in which a GPU acts and threads step the game. cuda/exchange.cu has
// the other. The two take turns on each chunk of worlds, by counters in memory that both can read.
#include <atomic>
#include <thread>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/threads.h"
#include "game/exchange.h"

namespace pt {
namespace {

constexpr int kPollsToHelp = 64, kPollsToYield = 4096, kPollsToSleep = 16384;

template <class T>
T read(const T& shared) {
  return __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
}

struct alignas(64) Claim {
  std::atomic<i64> steps;  // that some thread has begun
};

// Steps every chunk `steps` times, unless `*cancelled` is set. A thread keeps to its own chunks,
// whose worlds are in its cache. With none ready it helps with any, so one thread alone would do.
void serve(GameRange step, const GameBatch* batch, const Exchange* exchange, i64 steps,
           const i64* cancelled) {
  const i64 chunks = exchange->chunks(), threads = puffer::min(i64(thread_count()), chunks);
  const i64 last = exchange->stepped[0].count + steps;
  std::vector<Claim> claims(chunks);
  for (Claim& claim : claims) claim.steps = last - steps;
  std::atomic<i64> unfinished{chunks};

  const auto try_step = [&](i64 chunk) {
    i64 done = read(exchange->stepped[chunk].count);
    if (done >= last || read(exchange->acted[chunk].count) <= done) return false;
    if (!claims[chunk].steps.compare_exchange_strong(done, done + 1)) return false;
    const i64 first = chunk * exchange->chunk_worlds;
    step(batch, first, puffer::min(first + exchange->chunk_worlds, exchange->worlds));
    __atomic_store_n(&exchange->stepped[chunk].count, done + 1, __ATOMIC_RELEASE);
    if (done + 1 == last) --unfinished;
    return true;
  };

  parallel_for(threads, [&](i64 own, int) {
    for (int idle = 0; unfinished > 0 && !read(*cancelled);) {
      bool worked = false;
      for (i64 chunk = own; chunk < chunks; chunk += threads) worked |= try_step(chunk);
      if (!worked && ++idle % kPollsToHelp == 0) {
        for (i64 i = 1; i < chunks; ++i) worked |= try_step((own + chunks - i) % chunks);
      }
      if (worked) idle = 0;
      if (idle > kPollsToSleep) {
        std::this_thread::sleep_for(std::chrono::microseconds(1));
      } else if (idle > kPollsToYield) {
        std::this_thread::yield();
      }
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  });
}

}  // namespace

PT_KERNEL("serve_exchange", serve);

}  // namespace pt
