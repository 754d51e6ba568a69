// The GPU's side of a rollout in which the host's threads step the game: see cpu/exchange.cpp.
// A block has one chunk, and reads and writes the host's pinned rows where they lie.
#include "cuda/device.h"
#include "game/exchange.h"

using namespace pt;

namespace {

struct Chunk {
  i64 index, first;  // the second is an agent
  int agents;

  PT_INLINE Chunk(const Exchange& exchange, i64 first_chunk) : index(first_chunk + blockIdx.x) {
    const i64 world = index * exchange.chunk_worlds;
    first = world * exchange.agents_per_world;
    agents = int(min(exchange.chunk_worlds, exchange.worlds - world) * exchange.agents_per_world);
  }
};

template <class T>
PT_INLINE T fetch(const T* from) {
  return *static_cast<const volatile T*>(from);
}

// The host's rows leave no gaps, so they are read a word at a time, with many reads under way.
template <class From, class To>
PT_INLINE void fetch_rows(const From* from, Rows<To> to, i64 first, int rows, int width) {
  constexpr int kReads = 8, kEach = 4 / sizeof(From);
  if (!width) return;
  const i64 begin = first * width, end = begin + i64(rows) * width;
  const i64 words = (end + kEach - 1) / kEach;
  for (i64 word = begin / kEach + threadIdx.x; word < words; word += kReads * blockDim.x) {
    u32 read[kReads] = {};
    PT_UNROLL
    for (int i = 0; i < kReads; ++i) {
      const i64 at = word + i * blockDim.x;
      if (at < words) read[i] = fetch(reinterpret_cast<const u32*>(from) + at);
    }
    PT_UNROLL
    for (int i = 0; i < kReads * kEach; ++i) {
      const i64 at = (word + i / kEach * blockDim.x) * kEach + i % kEach;
      if (at < begin || at >= end) continue;
      const u32 bits = read[i / kEach], place = u32(at - begin);
      to[first + place / width][place % width] =
          kEach == 1 ? To(bits_float(bits)) : To(bits >> 8 * (i % kEach) & 255);
    }
  }
}

struct Seen {
  Rows<float> features;
  Rows<u8> pixels;
};

// Where a step goes. With null `rewards`, only what the agents see is taken.
struct Taken {
  Seen seen, final_seen;
  Rows<bool> masks, valid;
  Rows<float> rewards;
  Rows<bool> was_valid, ended, truncated;
  i64 features, pixels, logits;
  i64 widens;  // the features come as bytes, in the host's rows for pixels
};

PT_INLINE void fetch_seen(const float* features, const u8* pixels, const Seen& to, const Taken& a,
                          i64 first, int rows) {
  if (a.widens) return fetch_rows(pixels, to.features, first, rows, int(a.features));
  fetch_rows(features, to.features, first, rows, int(a.features));
  fetch_rows(pixels, to.pixels, first, rows, int(a.pixels));
}

}  // namespace

// Waits until the host has stepped the chunk, and copies what came of it.
extern "C" __global__ void take_step(Exchange exchange, i64 first_chunk, GameBatch host, Taken a) {
  __shared__ bool any_truncated;
  const Chunk chunk(exchange, first_chunk);
  if (threadIdx.x == 0) {
    const i64 given = exchange.given[chunk.index];
    while (fetch(&exchange.stepped[chunk.index].count) < given) {
    }
    __threadfence_system();
    any_truncated = false;
  }
  __syncthreads();
  // The last warps have the least to copy below.
  for (int i = blockDim.x - 1 - threadIdx.x; i < chunk.agents; i += blockDim.x) {
    const i64 agent = chunk.first + i;
    const bool valid = fetch(host.valid[agent]), terminated = fetch(host.terminated[agent]);
    const bool truncated = fetch(host.truncated[agent]);
    const float reward = fetch(host.rewards[agent]);
    if (a.valid.data) *a.valid[agent] = valid;
    if (!a.rewards.data) continue;
    *a.rewards[agent] = reward, *a.truncated[agent] = truncated;
    *a.ended[agent] = terminated || truncated || !*a.was_valid[agent];
    if (truncated) any_truncated = true;
  }
  fetch_seen(host.features.data, host.pixels.data, a.seen, a, chunk.first, chunk.agents);
  fetch_rows(reinterpret_cast<const u8*>(host.masks.data), a.masks, chunk.first, chunk.agents,
             int(a.logits));
  __syncthreads();
  if (any_truncated) {
    fetch_seen(host.final_features.data, host.final_pixels.data, a.final_seen, a, chunk.first,
               chunk.agents);
  }
}

// Hands the chunk's actions to the host.
extern "C" __global__ void give_actions(Exchange exchange, i64 first_chunk, float* host,
                                        Rows<const float> actions, i64 width) {
  const Chunk chunk(exchange, first_chunk);
  for (int i = threadIdx.x; i < chunk.agents * width; i += blockDim.x) {
    host[chunk.first * width + i] = actions[chunk.first + i / width][i % width];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    volatile i64& acted = exchange.acted[chunk.index].count;
    acted = ++exchange.given[chunk.index];
  }
}
