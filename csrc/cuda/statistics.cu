// The running statistics of observations, returns and advantages, in float64 and a fixed order.
// puffer_train/learn/ defines them, in observation_scaling.py, reward_scaling.py and targets.py.
#include "cuda/kernel.h"
#include "cuda/operators.h"

using namespace pt;

constexpr int kThreads = 256;  // as in learn/moments.py
constexpr int kBelow = 0, kInside = 1, kAbove = 2;

// A count, a sum and a sum of squares. In memory they are `columns` apart.
struct Moments {
  double count, sum, squares;

  static PT_INLINE Moments at(const double* from, i64 columns) {
    return {from[0], from[columns], from[2 * columns]};
  }
  static PT_INLINE Moments of(double x) { return {1.0, x, x * x}; }

  PT_INLINE void store(double* to, i64 columns) const {
    to[0] = count, to[columns] = sum, to[2 * columns] = squares;
  }
  PT_INLINE void add(const Moments& other, double times = 1.0) {
    count += times * other.count, sum += times * other.sum, squares += times * other.squares;
  }

  PT_INLINE double mean() const { return sum / (count < 1.0 ? 1.0 : count); }
  PT_INLINE double mean_square() const { return squares / (count < 1.0 ? 1.0 : count); }
  PT_INLINE double deviation(double least_variance = 0.0) const {
    const double variance = mean_square() - mean() * mean();
    return sqrt(variance < least_variance ? least_variance : variance);
  }

  // 0 where float32 could not resolve it, or not invert it.
  PT_INLINE double usable_deviation() const {
    return deviation() > fmax(1e-6 * fabs(mean()), 1e-30) ? deviation() : 0.0;
  }
};

// Where a feature's values stop being believed: by what is known of it, else by this rollout.
struct Bounds {
  bool known;
  double deviation, low, high;

  PT_INLINE Bounds(const Moments& running, const Moments& own, double wild) {
    known = running.usable_deviation() > 0.0;
    const Moments basis = known ? running : own;
    deviation = basis.usable_deviation();
    low = basis.mean() - wild * deviation, high = basis.mean() + wild * deviation;
  }
};

// Block (i, j) takes `lanes` columns from i * lanes on, and leaves part j of `partials`, which is
// (parts, zones, 3, columns). Without `running` there is one zone; with it, three.
PT_RUN_KERNEL_WITH(__launch_bounds__(kThreads), partial_moments, const float* x, const bool* valid,
                   i64 rows, i64 columns, i64 lanes, const double* running, const double* own,
                   double wild, double* partials) {
  constexpr int kLoads = 8;
  const int lane = threadIdx.x % int(lanes), teams = kThreads / int(lanes);
  const i64 wanted = blockIdx.x * lanes + lane, column = smaller(wanted, columns - 1);
  double low = -infinity(), high = infinity();
  if (running) {
    const Bounds bounds(Moments::at(running + column, columns), Moments::at(own + column, columns),
                        wild);
    low = bounds.low, high = bounds.high;
  }
  Moments zones[3] = {};
  const i64 step = i64(gridDim.y) * teams;
  for (i64 first = blockIdx.y * teams + threadIdx.x / int(lanes); first < rows;
       first += kLoads * step) {
    float values[kLoads];
    u32 counts[kLoads];
    PT_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const i64 row = smaller(first + i * step, rows - 1);
      values[i] = x[row * columns + column];
      counts[i] = valid ? reinterpret_cast<const u8*>(valid)[row] : 1;
    }
    PT_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (!counts[i] || first + i * step >= rows) continue;
      const double value = values[i];
      if (value < low) {
        zones[kBelow].add(Moments::of(value));
      } else if (value > high) {
        zones[kAbove].add(Moments::of(value));
      } else {
        zones[kInside].add(Moments::of(value));
      }
    }
  }

  __shared__ double sums[9][kThreads];
  const int count = running ? 9 : 3;
  PT_UNROLL
  for (int zone = 0; zone < 3; ++zone) {
    (running ? zones[zone] : zones[kInside]).store(&sums[3 * zone][threadIdx.x], kThreads);
  }
  for (int half = kThreads / 2; half >= lanes; half /= 2) {
    __syncthreads();
    for (int i = 0; i < count && threadIdx.x < half; ++i) {
      sums[i][threadIdx.x] += sums[i][threadIdx.x + half];
    }
  }
  for (int i = 0; i < count && threadIdx.x < lanes && wanted < columns; ++i) {
    partials[(i64(blockIdx.y) * count + i) * columns + column] = sums[i][lane];
  }
}

// A warp takes each of the `size` sums.
PT_RUN_KERNEL(add_partials, const double* partials, i64 parts, i64 size, double* out) {
  const i64 index = thread_in_grid() / kWarp;
  if (index >= size) return;
  const double sum =
      warp_sum(sum_column<9>(partials + index, size, threadIdx.x % kWarp, kWarp, parts));
  if (threadIdx.x % kWarp == 0) out[index] = sum;
}

PT_RUN_KERNEL(update_features, const double* own, const double* zones, i64 columns, double wild,
              double most_wild, const bool* adapts, double* running, float* center, float* scale) {
  const i64 column = thread_in_grid();
  if (column >= columns) return;
  const auto zone = [&](int i) { return Moments::at(zones + 3 * i * columns + column, columns); };
  Moments moments = Moments::at(running + column, columns);
  const Moments all = Moments::at(own + column, columns), below = zone(kBelow),
                above = zone(kAbove);
  const Bounds bounds(moments, all, wild);
  moments.add(zone(kInside));
  if (!(bounds.deviation > 0.0 && below.count + above.count <= most_wild * all.count)) {
    moments.add(below);
    moments.add(above);
  } else if (bounds.known) {
    moments.add(Moments::of(bounds.low), below.count);
    moments.add(Moments::of(bounds.high), above.count);
  }
  moments.store(running + column, columns);
  const double deviation = moments.usable_deviation();
  center[column] = adapts[column] ? float(moments.mean()) : 0.0f;
  scale[column] = adapts[column] && deviation > 0.0 ? float(1.0 / deviation) : 1.0f;
}

// A block takes some rows. Magnitudes are compared as integers, which keeps a NaN.
PT_RUN_KERNEL_WITH(__launch_bounds__(kThreads), largest_magnitudes, const float* x, i64 rows,
                   i64 columns, i64 lanes, u32* largest) {
  const int teams = kThreads / int(lanes);
  const i64 column = smaller(blockIdx.x * lanes + threadIdx.x % int(lanes), columns - 1);
  u32 found = 0;
#pragma unroll 8
  for (i64 row = blockIdx.y * teams + threadIdx.x / int(lanes); row < rows;
       row += i64(gridDim.y) * teams) {
    const u32 bits = float_bits(x[row * columns + column]) & 0x7FFFFFFFu;
    found = bits > found ? bits : found;
  }
  if (found > largest[column]) atomicMax(largest + column, found);
}

// Leaves `magnitudes` zero.
PT_RUN_KERNEL(update_range, float* magnitudes, i64 columns, const bool* adapts, float* largest,
              float* scale) {
  const i64 column = thread_in_grid();
  if (column >= columns) return;
  const float seen = adapts[column] ? magnitudes[column] : 0.0f;
  if (!(seen <= largest[column])) largest[column] = seen;
  const float inverse = 1.0f / largest[column];
  scale[column] = inverse < infinity() ? inverse : 1.0f;
  magnitudes[column] = 0.0f;
}

// A thread takes an agent.
PT_RUN_KERNEL(discount_past, const float* __restrict__ rewards, const bool* __restrict__ resets,
              i64 agents, i64 steps, const float* gamma, const double* moments,
              const double* first_limit, float* running, float* __restrict__ returns) {
  const i64 agent = thread_in_grid();
  if (agent >= agents) return;
  const double squares = Moments::at(moments, 1).squares;
  const float discount = *gamma, limit = float(squares > 0.0 ? sqrt(squares) : *first_limit);
  float sum = running[agent];
#pragma unroll 16
  for (i64 i = agent * steps; i < (agent + 1) * steps; ++i) {
    returns[i] = sum = clamped(rewards[i], -limit, limit) + (resets[i] ? 0.0f : discount) * sum;
  }
  running[agent] = sum;
}

PT_RUN_KERNEL(update_reward_scale, const double* own, double* running, float* scale) {
  if (thread_in_grid() > 0) return;
  Moments moments = Moments::at(running, 1);
  moments.add(Moments::at(own, 1));
  moments.store(running, 1);
  const double deviation = moments.deviation(1e-2 * moments.mean_square());
  *scale = deviation > 1e-30 ? float(1.0 / deviation) : 1.0f;
}

PT_RUN_KERNEL(mean_and_deviation, const double* own, float* out) {
  if (thread_in_grid() > 0) return;
  out[0] = float(Moments::at(own, 1).mean());
  out[1] = float(Moments::at(own, 1).deviation());
}
