// RMSNorm: PT_TEAM threads take a row, which they read once if it fits their registers.
//
// Example constants: PT_BACKWARD=0 PT_TYPES=t20200 PT_WIDTH=128 PT_VECTOR=8 PT_TEAM=8
//   PT_THREADS=256
// Example constants: PT_BACKWARD=1 PT_TYPES=t11111 PT_WIDTH=5001 PT_VECTOR=1 PT_TEAM=256
//   PT_THREADS=256
#include "cuda/operators.h"
#include "ops/rmsnorm.h"

using namespace pt;

constexpr int kVector = PT_VECTOR, kTeams = PT_THREADS / PT_TEAM;
constexpr i64 kWidth = PT_WIDTH;
constexpr int kItems = int((kWidth / kVector + PT_TEAM - 1) / PT_TEAM);
constexpr bool kHeld = kItems <= 4;
constexpr int kSlots = kHeld ? kItems : 1;
constexpr bool kWeightGradient = kTypeOf<4> != Type::absent;
using Element = ElementOf<0>;
using Stream = Pack<Element, kVector>;
using Weights = Pack<ElementOf<1>, kVector>;

// Calls body(slot, column) for each of this thread's vectors.
template <class Body>
PT_INLINE void for_each_vector(Body body) {
  const auto visit = [&](int item, int slot) {
    const i64 column = (i64(item) * PT_TEAM + threadIdx.x % PT_TEAM) * kVector;
    if (kWidth % (PT_TEAM * kVector) == 0 || column < kWidth) body(slot, column);
  };
  if constexpr (kHeld) {
    PT_UNROLL
    for (int item = 0; item < kItems; ++item) visit(item, item);
  } else {
    for (int item = 0; item < kItems; ++item) visit(item, 0);
  }
}

// Adds the teams' sums in order, and writes the block's part of the weight's gradient.
PT_INLINE void store_partials(const float (&sums)[kSlots][kVector], float* partial) {
  constexpr int kShared = kTeams > 1 ? int(kWidth) : 1;
  __shared__ float of_team[kTeams][kShared];
  float* own = kTeams > 1 ? of_team[threadIdx.x / PT_TEAM] : partial;
  for_each_vector([&](int slot, i64 column) {
    PT_UNROLL
    for (int v = 0; v < kVector; ++v) own[column + v] = sums[slot][v];
  });
  if (kTeams == 1) return;
  __syncthreads();
  for (int column = threadIdx.x; column < kShared; column += PT_THREADS) {
    float sum = 0.0f;
    PT_UNROLL
    for (int team = 0; team < kTeams; ++team) sum += of_team[team][column];
    partial[column] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(PT_THREADS) rmsnorm(NormArguments a) {
  fix_types(a);
  follow_last_kernel();
  float sums[kSlots][kVector] = {};
  float* partial = a.weight_partials.as<float>(a.weight_partials.at(blockIdx.x));
  const i64 begin = i64(blockIdx.x) * kTeams;
  for (i64 first = begin; first < a.rows; first += i64(gridDim.x) * kTeams) {
    // A spare team repeats the last row and writes nothing, as its warp needs it for the sums.
    const i64 wanted = first + threadIdx.x / PT_TEAM, row = smaller(wanted, a.rows - 1);
    Stream x[kSlots], upstream[kSlots];
    Weights weights[kSlots];
    const auto load = [&](int slot, i64 column) {
      x[slot] = Stream::load(a.x.as<Element>(a.x.at(row) + column));
      if (PT_BACKWARD) upstream[slot] = Stream::load(a.out.as<Element>(a.out.at(row) + column));
      if (a.weight) weights[slot] = Weights::load(a.weight.as<ElementOf<1>>(column));
    };
    const auto weight = [&](int slot, int v) { return a.weight ? weights[slot][v] : 1.0f; };

    float squares = 0.0f, products = 0.0f;
    if (kHeld) for_each_vector(load);
    for_each_vector([&](int slot, i64 column) {
      if (!kHeld) load(slot, column);
      PT_UNROLL
      for (int v = 0; v < kVector; ++v) {
        squares += x[slot][v] * x[slot][v];
        if (PT_BACKWARD) products += x[slot][v] * (upstream[slot][v] * weight(slot, v));
      }
    });
    const float scale = rms_scale(Team<PT_TEAM>::sum(squares), 1.0f / kWidth, a.eps);
    const float mean_product = PT_BACKWARD ? Team<PT_TEAM>::sum(products) * (1.0f / kWidth) : 0.0f;
    if (wanted != row) continue;

    for_each_vector([&](int slot, i64 column) {
      if (!kHeld) load(slot, column);
      float result[kVector];
      PT_UNROLL
      for (int v = 0; v < kVector; ++v) {
        const float value = x[slot][v];
        result[v] = PT_BACKWARD ? rmsnorm_gradient(value, upstream[slot][v] * weight(slot, v),
                                                   scale, mean_product)
                                : value * scale * weight(slot, v);
        if (!kWeightGradient) continue;
        const float term = upstream[slot][v] * value * scale;
        if (kHeld) {
          sums[slot][v] += term;
        } else {
          partial[column + v] = first == begin ? term : partial[column + v] + term;
        }
      }
      const Array& to = PT_BACKWARD ? a.x_gradient : a.out;
      Stream::of(result).store(to.as<Element>(to.at(row) + column));
    });
  }
  if constexpr (kWeightGradient && kHeld) store_partials(sums, partial);
}
