// The backward passes of the gradient. A layer recomputes its gates from its input and from the
// states that the forward pass kept, and holds its weight gradient in registers throughout.
#pragma once

#include "cuda/fused/sequences.h"

namespace pt {

struct BackwardShared {
  LayerWeights weights;
  struct Stage {
    LayerRecord record;
    Activations out_gradient;
    Resets resets;
    u8 padding[128 - sizeof(Resets)];
  } stages[2];
  ProductGradients gradients;
  Activations overlaps;  // whose sum over channels is that gradient's dot product with W x
  SharedOnes ones;
};

// The gradient of a tile's projection, from that of its output. `state` is the one before the
// tile, and `state_gradient` goes from after the tile to before it.
PT_INLINE void cell_backward(const Projection<kTiles>& projection, int tile,
                             const Sums& out_gradient, u32 resets, float2 state,
                             float (&state_gradient)[2], Sums (&gradients)[kGates]) {
  if constexpr (kMinGru) {
    PT_UNROLL
    for (int row = 0; row < 2; ++row) {
      MinGruGates<float> gates[4];
      float previous[4], running = row ? state.y : state.x;
      PT_UNROLL
      for (int step = 0; step < 4; ++step) {
        gates[step] = projection.gates(tile, element_at(row, step));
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
      gradients[0][e] = projection.at(0, tile, e) > 0.0f ? out_gradient[e] : 0.0f;
  }
}

// The warp's rows of a matrix's gradient, in a span of its columns.
template <int kRows, int kColumns>
PT_INLINE void store_share(const Work& work, const Matrix& matrix,
                           const TeamProduct<kRows, kColumns>& gradient, int first_column = 0) {
  PT_UNROLL
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int row = i / kColumns * kWarps + warp(), column = first_column + i % kColumns;
    work.share_of(matrix)[row * matrix.column_tiles() + column].store(
        rounded(gradient.at[i / kColumns][i % kColumns]));
  }
}

template <int kRows, int kColumns>
struct WeightShared {
  struct Stage {
    SharedMatrix<kRows * kWarps, kTiles> gradients;
    SharedMatrix<kColumns, kTiles> inputs;
  } stages[kStages];
};

// A matrix's gradient, from the gradient of its product and from its input. `start` fetches them.
template <int kRows, int kColumns, class Start>
PT_INLINE void weight_pass(const Work& work, const Matrix& matrix,
                           WeightShared<kRows, kColumns>& shared, const Start& start) {
  // As many columns of tiles at a time as the registers hold. The last span may overlap.
  constexpr int kSpan = kRows * kColumns <= 24 ? kColumns : 16;
  const int own_row = team_row();
#pragma unroll 1
  for (int next = 0; next < kColumns; next += kSpan) {
    const int first = min(next, kColumns - kSpan);
    TeamProduct<kRows, kSpan> total;
    for_each_chunk<false>(
        work, shared.stages, start, [] {},
        [&](int, const auto& stage) {
          total.template start<true>(stage.gradients.rows(), own_row,
                                     stage.inputs.rows().from(first));
          total.finish();
        });
    store_share(work, matrix, total, first);
  }
}

// Leaves the gradient of W x, and the terms of its dot product with W x, in shared memory.
PT_INLINE void product_backward(const Projection<kTiles>& projection,
                                const BackwardShared::Stage& stage, float (&state_gradient)[2],
                                BackwardShared& shared, [[maybe_unused]] Chunk& kept) {
  const float4 both = stage.record.states[threadIdx.x];
  const u32 resets = stage.resets.own();
  PT_UNROLL
  for (int tile = kTiles - 1; tile >= 0; --tile) {
    Sums gradients[kGates], overlap;
    cell_backward(projection, tile, widened(stage.out_gradient.load(warp(), tile)),
                  resets >> 4 * tile, tile ? float2{both.z, both.w} : float2{both.x, both.y},
                  state_gradient, gradients);
    PT_UNROLL
    for (int gate = 0; gate < kGates; ++gate) {
      PT_UNROLL
      for (int e = 0; e < kOwn; ++e) {
        gradients[gate][e] *= projection.inverse_rms[tile][column_slot(e)];
        overlap[e] += gradients[gate][e] * projection.products.at[gate][tile][e];
      }
      const Tile packed = rounded(gradients[gate]);
      shared.gradients.store(gate * kWarps + warp(), tile, packed);
      if (kSeparateWeightPass) kept.product_gradients.store(gate * kWarps + warp(), tile, packed);
    }
    shared.overlaps.store(warp(), tile, rounded(overlap));
  }
}

// Turns the gradient of the layer's output into that of its input, in place.
PT_INLINE void layer_backward(const Work& work, int layer, BackwardShared& shared) {
  const auto start = [&](int chunk, BackwardShared::Stage& stage) {
    const Chunk& kept = work.batch.chunks[chunk];
    fetch(stage.record, kept.layers[layer]);
    fetch(stage.out_gradient, kept.out);
    if (kMinGru) fetch(stage.resets, kept.resets);
    // The encoder's pass is next, and has too little work to hide main memory behind.
    for (int i = threadIdx.x * 128; layer == 0 && i < int(sizeof(Inputs)); i += kTeam * 128) {
      prefetch_to_l2(reinterpret_cast<const u8*>(&kept.inputs) + i);
    }
  };
  const auto prepare = [&] {
    load_layer(work, layer, shared.weights);
    shared.ones.fill();
  };

  const int own_row = team_row();
  TeamProduct<kGates, kWarps> weight_gradient;
  float state_gradient[2] = {};
  for_each_chunk<true>(
      work, shared.stages, start, prepare, [&](int chunk, const BackwardShared::Stage& stage) {
        Chunk& kept = work.batch.chunks[chunk];
        const Activations& x = stage.record.x;
        Projection<kTiles> projection;
        projection.products.start(shared.weights.rows(), own_row, x.columns());
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const float4 four = stage.record.inverse_rms[tile][lane() % kBundle];
          float* const inverse = projection.inverse_rms[tile];
          inverse[0] = four.x, inverse[1] = four.y, inverse[2] = four.z, inverse[3] = four.w;
        }
        if (Work::ends_bundle(chunk)) state_gradient[0] = state_gradient[1] = 0.0f;
        projection.products.finish();
        product_backward(projection, stage, state_gradient, shared, kept);

        // With g the gradient of W x, that of x is Wᵀ g - x (g · W x) / (H rms²), plus the
        // residual's.
        TeamProduct<1, kTiles> x_gradient, overlaps;
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          x_gradient.at[0][tile] = widened(stage.out_gradient.load(warp(), tile));
        }
        sync_for_products();
        x_gradient.start<true>(shared.weights.columns(), own_row, shared.gradients.columns());
        overlaps.start(shared.ones.rows<kWarps>(), own_row, shared.overlaps.columns());
        if (!kSeparateWeightPass) {
          weight_gradient.start<true>(shared.gradients.rows(), own_row, x.rows());
        }
        const Sums own[] = {widened(x.load(warp(), 0)), widened(x.load(warp(), 1))};
        x_gradient.finish<!kSeparateWeightPass>();
        overlaps.finish<!kSeparateWeightPass>();
        PT_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          Sums gradient = x_gradient.at[0][tile];
          PT_UNROLL
          for (int e = 0; e < kOwn; ++e) {
            const float inverse = projection.inverse_rms[tile][column_slot(e)];
            const float overlap = overlaps.at[0][tile][element_at(0, column_slot(e))];
            gradient[e] -= own[tile][e] * (overlap * inverse * inverse * (1.0f / kHidden));
          }
          kept.out.store(warp(), tile, rounded(gradient));
        }
        if (!kSeparateWeightPass) weight_gradient.finish();
      });

  if (!kSeparateWeightPass) store_share(work, layer_matrix(layer), weight_gradient);
}

using LayerWeightShared = WeightShared<kSeparateWeightPass ? kGates : 1, kWarps>;

template <class Shared>
PT_INLINE void layer_weight_pass(const Work& work, int layer, Shared& shared) {
  if constexpr (kSeparateWeightPass) {
    weight_pass(work, layer_matrix(layer), shared, [&](int chunk, auto& stage) {
      const auto& kept = work.batch.chunks[chunk];
      using Gradients = decltype(stage.gradients);
      fetch(stage.gradients, reinterpret_cast<const Gradients&>(kept.product_gradients));
      fetch(stage.inputs, kept.layers[layer].x);
    });
  }
}

PT_INLINE void encoder_backward(const Work& work, WeightShared<1, kInputTiles>& shared) {
  weight_pass(work, encoder_matrix(), shared, [&](int chunk, auto& stage) {
    fetch(stage.gradients, work.batch.chunks[chunk].out);
    fetch(stage.inputs, work.batch.chunks[chunk].inputs);
  });
}

}  // namespace pt
