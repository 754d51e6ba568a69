// The backward passes of the gradient. A layer recomputes its gates from its input and from the
// states that the forward pass kept, and holds its weight gradient in registers throughout.
#pragma once

#include "cuda/fused/sequences.h"

namespace pt {

struct BackwardShared {
  struct Stage {
    Activations x, out_gradient;
    States states;
    Resets resets;
  } stages[3];
  // Of W x, then the terms whose sum over channels is that gradient's dot product with W x.
  SharedTile gradients[kTiles][(kGates + 1) * kWarps];
};

// The gradient of a tile's projection, from that of its output. `state` is the one before the
// tile, and `state_gradient` goes from after the tile to before it.
PT_INLINE void cell_backward(const Projection& projection, const Sums& out_gradient, u32 resets,
                             float2 state, float (&state_gradient)[2], Sums (&gradients)[kGates]) {
  if constexpr (kMinGru) {
    PT_UNROLL
    for (int row = 0; row < 2; ++row) {
      MinGruGates<float> gates[4];
      float previous[4], running = row ? state.y : state.x;
      PT_UNROLL
      for (int step = 0; step < 4; ++step) {
        gates[step] = projection.gates(element_at(row, step));
        previous[step] = resets >> step & 1 ? 0.0f : running;
        running = mingru_next_state(gates[step], previous[step]);
      }
      PT_UNROLL
      for (int step = 3; step >= 0; --step) {
        const int e = element_at(row, step);
        const auto parts =
            mingru_backward(gates[step], previous[step], out_gradient[e], state_gradient[row]);
        if (resets >> step & 1) state_gradient[row] = 0.0f;
        gradients[0][e] = parts.hidden;
        gradients[1 % kGates][e] = parts.gate;
        gradients[2 % kGates][e] = parts.proj;
      }
    }
  } else {
    PT_UNROLL
    for (int e = 0; e < kOwn; ++e)
      gradients[0][e] = projection.at(0, e) > 0.0f ? out_gradient[e] : 0.0f;
  }
}

// The gradient of kRows x kColumns tiles of a matrix: the warp's rows, in a span of its columns.
template <int kRows, int kColumns>
struct WeightGradient {
  Sums sums[kRows][kColumns];

  // `input(k)` gives a tile of the matrix's input.
  template <class Input>
  PT_INLINE void add(const Tile (&product_gradients)[kRows], const Input& input) {
    PT_UNROLL
    for (int k = 0; k < kColumns; ++k) {
      const Tile x = input(k);
      PT_UNROLL
      for (int row = 0; row < kRows; ++row) multiply_add(sums[row][k], product_gradients[row], x);
    }
  }

  PT_INLINE void store(const Work& work, const Matrix& matrix, int first_column = 0) const {
    PT_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int row = i / kColumns * kWarps + warp(), column = first_column + i % kColumns;
      if (column >= matrix.column_tiles()) continue;
      work.share_of(matrix)[row * matrix.column_tiles() + column].store(
          rounded(sums[i / kColumns][i % kColumns]));
    }
  }
};

template <int kRows, int kColumns>
struct WeightShared {
  struct Stage {
    SharedTile gradients[kTiles][kRows * kWarps], inputs[kTiles][kColumns];
  } stages[kStages];
};

// A matrix's gradient, from the gradient of its product and from its input. `start` fetches them.
template <int kRows, int kColumns, class Start>
PT_INLINE void weight_pass(const Work& work, const Matrix& matrix,
                           WeightShared<kRows, kColumns>& shared, const Start& start) {
  // As many columns of tiles at a time as the registers hold.
  constexpr int kSpan = kRows * kColumns <= 24 ? kColumns : 16;
#pragma unroll 1
  for (int first = 0; first < kColumns; first += kSpan) {
    WeightGradient<kRows, kSpan> total;
    for_each_chunk<false>(work, shared.stages, start, [&](int, const auto& stage) {
#pragma unroll 1
      for (int tile = 0; tile < kTiles; ++tile) {
        Tile gradients[kRows];
        PT_UNROLL
        for (int row = 0; row < kRows; ++row)
          gradients[row] = stage.gradients[tile][row * kWarps + warp()].load();
        total.add(gradients,
                  [&](int k) { return stage.inputs[tile][min(first + k, kColumns - 1)].load(); });
      }
    });
    total.store(work, matrix, first);
  }
}

// Turns the gradient of the layer's output into that of its input, in place.
PT_INLINE void layer_backward(const Work& work, int layer, BackwardShared& shared) {
  const auto start = [&](int chunk, BackwardShared::Stage& stage) {
    const Chunk& kept = work.batch.chunks[chunk];
    fetch(stage.x, kept.x[layer]);
    fetch(stage.out_gradient, kept.x[kLayers]);
    if (!kMinGru) return;
    fetch(stage.states, kept.states[layer]);
    fetch(stage.resets, kept.resets);
  };

  const Matrix matrix = layer_matrix(layer);
  LayerStrip<false> weights;
  Strip<1, kGates * kWarps, false> backward;
  weights.load(work.weights_of(matrix), warp());
  backward.load(work.transposed_weights_of(matrix), warp());
  weights.prefetch();
  backward.prefetch();
  WeightGradient<kGates, kSeparateWeightPass ? 1 : kWarps> weight_gradient;
  float state_gradient[2] = {};
  for_each_chunk<true>(
      work, shared.stages, start, [&](int chunk, const BackwardShared::Stage& stage) {
        Chunk& kept = work.batch.chunks[chunk];
        const float4 both = stage.states[threadIdx.x];
        const u32 resets = stage.resets.own();
        Tile out_gradient[kTiles];
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile)
          out_gradient[tile] = stage.out_gradient[tile][warp()].load();
        Projection projections[kTiles];
        project(weights, stage.x, projections);
        if (Work::ends_bundle(chunk)) state_gradient[0] = state_gradient[1] = 0.0f;
        PT_UNROLL
        for (int tile = kTiles - 1; tile >= 0; --tile) {
          const Projection& projection = projections[tile];
          Sums gradients[kGates], overlap;
          cell_backward(projection, widened(out_gradient[tile]), resets >> 4 * tile,
                        tile ? float2{both.z, both.w} : float2{both.x, both.y}, state_gradient,
                        gradients);
          Tile packed[kGates];
          PT_UNROLL
          for (int gate = 0; gate < kGates; ++gate) {
            PT_UNROLL
            for (int e = 0; e < kOwn; ++e) {
              gradients[gate][e] *= projection.inverse_rms[column_slot(e)];
              overlap[e] += gradients[gate][e] * projection.products[gate][e];
            }
            packed[gate] = rounded(gradients[gate]);
            shared.gradients[tile][gate * kWarps + warp()].store(packed[gate]);
            if constexpr (kSeparateWeightPass) {
              kept.product_gradients[(tile * kGates + gate) * kWarps + warp()].store(packed[gate]);
            }
          }
          shared.gradients[tile][kGates * kWarps + warp()].store(rounded(overlap));
          if (!kSeparateWeightPass)
            weight_gradient.add(packed, [&](int k) { return stage.x[tile][k].load(); });
        }
        __syncthreads();

        // With g the gradient of W x, that of x is Wᵀ g - x (g · W x) / (H rms²), plus the
        // residual's.
        Sums x_gradient[kTiles], overlaps[kTiles];
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) x_gradient[tile] = widened(out_gradient[tile]);
        PT_UNROLL
        for (int k = 0; k < kGates * kWarps; ++k) {
          const Tile weight = backward(0, k);
          PT_UNROLL
          for (int tile = 0; tile < kTiles; ++tile) {
            multiply_add(x_gradient[tile], weight, shared.gradients[tile][k].load_transposed());
            if (k % kGates == 0) {
              add_row_sums(overlaps[tile],
                           shared.gradients[tile][kGates * kWarps + k / kGates].load_transposed());
            }
          }
        }
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const Sums x = widened(stage.x[tile][warp()].load());
          PT_UNROLL
          for (int e = 0; e < kOwn; ++e) {
            const float inverse = projections[tile].inverse_rms[column_slot(e)];
            const float overlap = overlaps[tile][element_at(0, column_slot(e))];
            x_gradient[tile][e] -= x[e] * (overlap * inverse * inverse * (1.0f / kHidden));
          }
          kept.x[kLayers][tile][warp()].store(rounded(x_gradient[tile]));
        }
      });

  if (!kSeparateWeightPass) weight_gradient.store(work, matrix);
}

using LayerWeightShared = WeightShared<kSeparateWeightPass ? kGates : 1, kWarps>;

template <class Shared>
PT_INLINE void layer_weight_pass(const Work& work, int layer, Shared& shared) {
  if constexpr (kSeparateWeightPass) {
    weight_pass(work, layer_matrix(layer), shared, [&](int chunk, auto& stage) {
      const Chunk& kept = work.batch.chunks[chunk];
      using Gradients = decltype(stage.gradients);
      fetch(stage.gradients, reinterpret_cast<const Gradients&>(kept.product_gradients));
      fetch(stage.inputs, kept.x[layer]);
    });
  }
}

PT_INLINE void encoder_backward(const Work& work, WeightShared<1, kInputTiles>& shared) {
  weight_pass(work, encoder_matrix(), shared, [&](int chunk, auto& stage) {
    fetch(stage.gradients, work.batch.chunks[chunk].x[kLayers]);
    fetch(stage.inputs, work.batch.chunks[chunk].inputs);
  });
}

}  // namespace pt
