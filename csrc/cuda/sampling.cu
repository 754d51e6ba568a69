// The sampler.
//
// Example constants: PT_TYPES=t22076116 PT_LAYOUT=0,4 PT_BATCH=0
// Example constants: PT_TYPES=t31171116 PT_LAYOUT=2,100,3 PT_BATCH=4
#include "cuda/action_layout.h"

using namespace pt;

// How many blocks have read an offset. Zero between launches.
constexpr int kTickets = 16384;
__device__ u32 tickets[kTickets];

extern "C" __global__ void sampling(SampleArguments a) {
  fix_types(a);
  const i64 row = PT_BATCH ? thread_in_grid() / 32 : thread_in_grid();
#if !PT_BATCH
  // Loaded while the offset is on its way.
  const bool inside = row < a.rows;
  NarrowRow loaded{};
  float value = 0.0f;
  if (inside) {
    loaded.read(a.slice(a.head, row), a.slice(a.masks, row));
    value = a.value.get(a.value.at(row));
  }
#endif

  // A block takes its ticket only after it has the offset, and the last to do so advances it.
  __shared__ u64 shared_step;
  if (threadIdx.x == 0) shared_step = *a.offset.as<volatile u64>(0);
  __syncthreads();
  const u64 step = shared_step;
  const u32 ticket = threadIdx.x == 0 ? atomicAdd(&tickets[a.ticket], 1u) : 0;

#if PT_BATCH
  if (row < a.rows) sample_wide_row<Warp>(a, looped_layout(), row, step);
#else
  if (inside) {
    const float logprob = sample_row(narrow_layout(), loaded.head, loaded.legal, a.spreads(),
                                     a.uniforms(row, step), a.greedy, a.slice(a.actions, row));
    a.finish(row, logprob, value);
  }
#endif

  if (threadIdx.x == 0 && ticket == gridDim.x - 1) {
    tickets[a.ticket] = 0;
    *a.offset.as<u64>(0) = step + 1;
  }
}
