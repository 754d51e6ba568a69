// The optimiser's step, with a block for each matrix, which also packs its new weights.
//   PT_METHOD   kMuon, kAdam, or kPackOnly to take up weights that something else has written
// Example constants: PT_HIDDEN=64 PT_LAYERS=2 PT_FEATURES=118 PT_MINGRU=1
//   PT_ACTIONS=0,3 PT_MASKED=0 PT_METHOD=kMuon PT_SHARED_BYTES=45056
// Example constants: PT_HIDDEN=32 PT_LAYERS=1 PT_FEATURES=5 PT_MINGRU=0
//   PT_ACTIONS=2,3,17 PT_MASKED=1 PT_METHOD=kAdam PT_SHARED_BYTES=8192
#include "cuda/fused/muon.h"
#include "cuda/fused/shape.h"
#include "cuda/kernel.h"
#include "schema.h"

namespace pt {

enum Method { kMuon, kAdam, kPackOnly };
constexpr Method kMethod = PT_METHOD;
constexpr int kStepWarps = 16, kStepThreads = kStepWarps * kWarp;

struct StepArguments {
  float* parameters;
  StoredTile* packed;
  const float* gradient;
  float *first_moment, *second_moment;
  i64* updates;
  u32* finished;  // blocks, counted round from 0
  const Settings* settings;
};

PT_INLINE float block_sum(float x, float (&board)[kStepWarps]) {
  x = warp_sum(x);
  if (lane() == 0) board[warp()] = x;
  __syncthreads();
  return warp_sum<kStepWarps>(board[lane() % kStepWarps]);
}

// Every block finds it for itself, which costs less than a barrier across the grid.
PT_INLINE float gradient_clip(const StepArguments& a) {
  __shared__ float board[kStepWarps];
  const float4* fours = reinterpret_cast<const float4*>(a.gradient);
  const int rest = kParameters / 4 * 4 + threadIdx.x;
  float squares = rest < kParameters ? a.gradient[rest] * a.gradient[rest] : 0.0f;
  // Every thread takes as many turns, as the turns beyond the unrolled ones would each wait alone.
  constexpr int kFours = kParameters / 4, kTurns = (kFours + kStepThreads - 1) / kStepThreads;
  constexpr int kRounds = (kTurns + 19) / 20, kTogether = (kTurns + kRounds - 1) / kRounds;
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    PT_UNROLL
    for (int turn = 0; turn < kTogether; ++turn) {
      const int i = (round * kTogether + turn) * kStepThreads + threadIdx.x;
      const float4 g = i < kFours ? __ldg(fours + i) : float4{};
      squares += g.x * g.x + g.y * g.y + g.z * g.z + g.w * g.w;
    }
  }
  return clip_factor(block_sum(squares, board), a.settings->max_grad_norm);
}

// A block's work on a kRows by kColumns matrix, which passes through shared memory: threads take
// elements four at a time in flat order, and warps take tiles.
template <int kRows, int kColumns>
class MatrixStep {
 public:
  PT_INLINE MatrixStep(const StepArguments& a, const Matrix& matrix)
      : a_(a),
        offset_(matrix.offset),
        packed_(a.packed + matrix.first_tile),
        shared_(*reinterpret_cast<Shared*>(dynamic_shared())) {}

  PT_INLINE void run() {
    if (kRows % kSide || kColumns % kSide) {
      uint4* const pieces = reinterpret_cast<uint4*>(&shared_.matrix);
      for (int i = threadIdx.x; i < int(sizeof shared_.matrix / 16); i += kStepThreads)
        pieces[i] = {};
      __syncthreads();
    }
    if constexpr (kMethod == kMuon) {
      muon();
    } else if constexpr (kMethod == kAdam) {
      adam();
    } else {
      for_each_four([&](int i, Four* read) { stage(i, read[0]); }, a_.parameters);
    }
    __syncthreads();
    for (int tile = warp(); tile < kRowTiles * kColumnTiles; tile += kStepWarps) {
      packed_[tile].store(shared_.matrix.load(tile / kColumnTiles, tile % kColumnTiles));
    }
  }

 private:
  static constexpr int kRowTiles = tiles_for(kRows), kColumnTiles = tiles_for(kColumns);
  static constexpr int kFours =
      kRows * kColumns / 4;  // one side is the width, so none is left over
  using Shared = MuonShared<kRowTiles, kColumnTiles>;
  static_assert(sizeof(Shared) <= PT_SHARED_BYTES);

  struct alignas(16) Four {
    float at[4];
  };

  // Calls visit(i, the i'th four of each flat array). Many are read before the first is visited,
  // as no load may pass the stores that a visit makes.
  template <class Visit, class... Arrays>
  PT_INLINE void for_each_four(const Visit& visit, Arrays... flat) const {
    constexpr int kArrays = sizeof...(Arrays);
    const float* const arrays[] = {flat...};
    constexpr int kTurns = (kFours + kStepThreads - 1) / kStepThreads;
    constexpr int kTogether = kTurns < 12 / kArrays ? kTurns : 12 / kArrays;
#pragma unroll 1
    for (u32 first = 0; first < kFours; first += kTogether * kStepThreads) {
      const auto index = [&](int turn) {
        return first + turn * kStepThreads + threadIdx.x % kStepThreads;
      };
      Four read[kTogether][kArrays];
      PT_UNROLL
      for (int n = 0; n < kTogether * kArrays; ++n) {
        const u32 i = min(index(n / kArrays), u32(kFours - 1));
        read[n / kArrays][n % kArrays] =
            reinterpret_cast<const Four*>(arrays[n % kArrays] + offset_)[i];
      }
      PT_UNROLL
      for (int turn = 0; turn < kTogether; ++turn) {
        if (index(turn) < kFours) visit(index(turn), read[turn]);
      }
    }
  }

  // While other work goes on: the gradient's passes have pushed it out of the cache.
  PT_INLINE void prefetch(const float* flat) const {
    for (int i = threadIdx.x * 32; i < kRows * kColumns; i += kStepThreads * 32) {
      prefetch_to_l2(flat + offset_ + i);
    }
  }

  PT_INLINE void write(float* flat, int i, const Four& x) const {
    reinterpret_cast<Four*>(flat + offset_)[i] = x;
  }

  PT_INLINE bf16* staged(u32 i, u32 j) const {
    return shared_.matrix.element((4 * i + j) / kColumns, (4 * i + j) % kColumns);
  }

  PT_INLINE void stage(int i, const Four& x) const {
    if constexpr (kColumns % 4 == 0) {
      *reinterpret_cast<uint2*>(staged(i, 0)) = {pack_bf16(x.at[0], x.at[1]),
                                                 pack_bf16(x.at[2], x.at[3])};
    } else {
      PT_UNROLL
      for (int j = 0; j < 4; ++j) store_one(staged(i, j), x.at[j]);
    }
  }

  PT_INLINE Four unstage(int i) const {
    if constexpr (kColumns % 4 == 0) {
      const uint2 x = *reinterpret_cast<const uint2*>(staged(i, 0));
      return {{low_bf16(x.x), high_bf16(x.x), low_bf16(x.y), high_bf16(x.y)}};
    } else {
      const auto one = [&](int j) { return load_one(staged(i, j)); };
      return {{one(0), one(1), one(2), one(3)}};
    }
  }

  PT_INLINE void adam() const {
    const float clip = gradient_clip(a_), rate = a_.settings->learning_rate;
    const Adam adam(a_.settings->momentum, *a_.updates + 1);
    for_each_four(
        [&](int i, Four* x) {
          PT_UNROLL
          for (int j = 0; j < 4; ++j)
            x[0].at[j] -= rate * adam.direction(clip * x[1].at[j], x[2].at[j], x[3].at[j]);
          write(a_.parameters, i, x[0]);
          write(a_.first_moment, i, x[2]);
          write(a_.second_moment, i, x[3]);
          stage(i, x[0]);
        },
        a_.parameters, a_.gradient, a_.first_moment, a_.second_moment);
  }

  PT_INLINE void muon() const {
    __shared__ float board[kStepWarps];
    const float momentum = a_.settings->momentum;
    const float rate = a_.settings->learning_rate * muon_gain(kRows, kColumns);
    prefetch(a_.first_moment);
    prefetch(a_.parameters);
    const float clip = gradient_clip(a_);
    float squares = 0;
    for_each_four(
        [&](int i, Four* x) {
          Four ahead;
          PT_UNROLL
          for (int j = 0; j < 4; ++j) {
            ahead.at[j] = muon_lookahead(clip * x[0].at[j], momentum, x[1].at[j]);
            squares += ahead.at[j] * ahead.at[j];
          }
          write(a_.first_moment, i, x[1]);
          stage(i, ahead);
        },
        a_.gradient, a_.first_moment);
    orthogonalize<kStepWarps>(shared_, muon_shrink(block_sum(squares, board)));
    for_each_four(
        [&](int i, Four* x) {
          const Four direction = unstage(i);
          PT_UNROLL
          for (int j = 0; j < 4; ++j) x[0].at[j] -= rate * direction.at[j];
          write(a_.parameters, i, x[0]);
          stage(i, x[0]);
        },
        a_.parameters);
  }

  const StepArguments& a_;
  const int offset_;
  StoredTile* const packed_;
  Shared& shared_;
};

PT_INLINE void step_log_std(const StepArguments& a) {
  const float clip = gradient_clip(a);
  const Adam adam(a.settings->momentum, *a.updates + 1);
  for (int i = kLogStdOffset + threadIdx.x; i < kParameters; i += kStepThreads) {
    const float direction =
        adam.direction(clip * a.gradient[i], a.first_moment[i], a.second_moment[i]);
    a.parameters[i] -= a.settings->vector_learning_rate * direction;
  }
}

}  // namespace pt

// The blocks are the layers, the encoder, the decoder, and log_std if there is one.
PT_RUN_KERNEL_WITH(__launch_bounds__(pt::kStepThreads, 1), fused_step, pt::StepArguments a) {
  using namespace pt;
  const int block = blockIdx.x;
  if (block < kLayers) {
    MatrixStep<kGates * kHidden, kHidden>(a, layer_matrix(block)).run();
  } else if (block == kLayers) {
    MatrixStep<kHidden, kFeatures + 1>(a, encoder_matrix()).run();
  } else if (block == kLayers + 1) {
    MatrixStep<kHeadSize + 1, kHidden>(a, decoder_matrix()).run();
  } else if (kMethod != kPackOnly) {
    step_log_std(a);
  }
  if (kMethod == kPackOnly) return;
  // The count goes up only once every block has read it.
  __syncthreads();
  if (threadIdx.x == 0 && atomicInc(a.finished, gridDim.x - 1) == gridDim.x - 1) ++*a.updates;
}
