// The network's input rows: PT_FEATURES scaled features, a 1 for the bias, and zeros to PT_WIDTH.
// Example constants: PT_FLOAT=bf16 PT_FEATURES=118 PT_WIDTH=120
#include "cuda/device.h"
#include "scaling.h"

using namespace pt;

extern "C" __global__ void padded_inputs(const float* __restrict__ features, i64 stride, i64 rows,
                                         const float* __restrict__ center,
                                         const float* __restrict__ scale,
                                         const float* __restrict__ limit,
                                         PT_FLOAT* __restrict__ inputs) {
  const i64 step = i64(gridDim.x) * blockDim.x;
#pragma unroll 4
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < rows * PT_WIDTH; i += step) {
    const i64 row = i / PT_WIDTH;
    const int column = int(i - row * PT_WIDTH);
    float x = column == PT_FEATURES ? 1.0f : 0.0f;
    if (column < PT_FEATURES) {
      const float raw = features[row * stride + column];
      x = scaled_feature(raw, center[column], scale[column], limit[column]);
    }
    store_one(inputs + i, x);
  }
}
