#include "network.h"

#include <algorithm>

#include "mingru.h"
#include "scaling.h"
#include "tiles.h"

namespace pt::PT_ISA {
namespace {

constexpr float kNormEpsilon = 1e-5f;

PT_INLINE float dot(const float* a, const float* b, i64 count) {
  Vec sum{};
  for (i64 i = 0; i < count; i += kLanes) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

void normalize(const Matrix& stream, const Matrix& normed, i64 rows, i64 hidden) {
  const float share = 1.f / float(hidden);
  // Two passes, so that one row's square root is not waited for before the next row's begins.
  for (i64 row = 0; row < rows; ++row) {
    normed[row][hidden] = fast_rsqrt(dot(stream[row], stream[row], hidden) * share + kNormEpsilon);
  }
  for (i64 row = 0; row < rows; ++row) {
    const float *from = stream[row], factor = normed[row][hidden];
    float* to = normed[row];
    for (i64 i = 0; i < hidden; i += kLanes) store(to + i, load(from + i) * factor);
  }
}

void normalize_backward(const Activations& a, const Matrix& normed, i64 rows, i64 hidden) {
  const float share = 1.f / float(hidden);
  for (i64 row = 0; row < rows; ++row) {
    const float *x = normed[row], *gradient = a.normed_gradient[row];
    const float along = dot(x, gradient, hidden) * share, factor = x[hidden];
    float* sum = a.stream_gradient[row];
    for (i64 i = 0; i < hidden; i += kLanes) {
      store(sum + i, load(sum + i) + factor * (load(gradient + i) - along * load(x + i)));
    }
  }
}

template <bool kKeepGates>
void mingru(const Network& network, const Activations& a, const Matrix& combined, i64 layer,
            i64 rows) {
  const i64 hidden = network.hidden;
  for (i64 row = 0; row < rows; ++row) {
    if (layer == 0 && a.upcoming[row]) prefetch(a.upcoming[row], network.features);
    const float* previous = a.previous[row] + layer * hidden;
    float *next = a.next[row] + layer * hidden, *stream = a.stream[row];
    for (i64 i = 0; i < hidden; i += kLanes) {
      float* c = combined[row] + i;
      const auto gates = mingru_gates(load(c), load(c + hidden), load(c + 2 * hidden));
      Vec state = load(previous + i);
      store(stream + i, load(stream + i) + mingru_forward(gates, state));
      store(next + i, state);
      if constexpr (kKeepGates) {
        store(c, gates.candidate);
        store(c + hidden, gates.update);
        store(c + 2 * hidden, gates.output);
        store(c + 3 * hidden, gates.candidate_slope);
      }
    }
  }
}

void mingru_backward(const Activations& a, const Matrix& combined, i64 layer, i64 rows,
                     i64 hidden) {
  float* carried = a.state_gradient[0];
  for (i64 row = rows - 1; row >= 0; --row) {
    const bool goes_on = row + 1 < rows && a.previous[row + 1] == a.next[row];
    const float* from_next = goes_on ? carried : a.zeros[0];
    const float *previous = a.previous[row] + layer * hidden, *upstream = a.stream_gradient[row];
    float* gates_of_row = combined[row];
    for (i64 i = 0; i < hidden; i += kLanes) {
      float* c = gates_of_row + i;
      const MinGruGates<Vec> gates{load(c), load(c + 3 * hidden), load(c + hidden),
                                   load(c + 2 * hidden)};
      Vec state = load(from_next + i);
      const auto gradient =
          pt::mingru_backward(gates, load(previous + i), load(upstream + i), state);
      store(carried + i, state);
      store(c, gradient.hidden);
      store(c + hidden, gradient.gate);
      store(c + 2 * hidden, gradient.proj);
    }
  }
}

void rectify(const Activations& a, const Matrix& combined, i64 rows, i64 hidden) {
  for (i64 row = 0; row < rows; ++row) {
    float *stream = a.stream[row], *c = combined[row];
    for (i64 i = 0; i < hidden; i += kLanes) {
      store(stream + i, load(stream + i) + maximum(load(c + i), Vec{}));
    }
  }
}

void rectify_backward(const Activations& a, const Matrix& combined, i64 rows, i64 hidden) {
  for (i64 row = 0; row < rows; ++row) {
    float *upstream = a.stream_gradient[row], *c = combined[row];
    for (i64 i = 0; i < hidden; i += kLanes) {
      store(c + i, load(c + i) > 0.f ? load(upstream + i) : Vec{});
    }
  }
}

void apply(const Network& network, const Weight& weight, const Matrix& in, const Matrix& out,
           i64 rows) {
  multiply(network.arithmetic, {rows, weight.rows, weight.columns}, in.left(),
           weight.forward.right(), out);
}

// Both gradients of `apply`.
void apply_backward(const Network& network, const Weight& weight, const Matrix& in,
                    const Matrix& out_gradient, i64 rows, const Matrix& in_gradient,
                    const Matrix& weight_gradient, bool add) {
  multiply(network.arithmetic, {weight.rows, weight.columns, rows}, out_gradient.transposed(),
           in.right(), weight_gradient, add);
  multiply(network.arithmetic, {rows, weight.columns, weight.rows}, out_gradient.left(),
           weight.backward.right(), in_gradient);
}

}  // namespace

Network::Network(const Description& description)
    : Description(description), actions{head_sizes, int(heads), 0, int(continuous)} {
  for (i64 i = 0; i < heads; ++i) actions.logits += head_sizes[i];
  i64 offset = 0;
  const auto add = [&](i64 rows, i64 columns) {
    weights.push_back({offset, rows, columns, Packed(arithmetic, columns, rows),
                       weights.empty() ? Packed() : Packed(arithmetic, rows, columns)});
    offset += rows * columns;
  };
  add(hidden, features + 1);
  for (i64 i = 0; i < layers; ++i) add(recurrent ? 3 * hidden : hidden, hidden);
  add(head_size() + 1, hidden);
}

void Network::pack() {
  const auto sides = [&](i64 i) {
    return i % 2 ? (i > 1) * weights[i / 2].columns : weights[i / 2].rows;
  };
  for_each_block(2 * weights.size(), sides, kPanel, [&](i64 i, i64 first, i64 last) {
    Weight& weight = weights[i / 2];
    if (i % 2)
      return weight.backward.fill(parameters + weight.offset, weight.columns, 1, first, last);
    weight.forward.fill(parameters + weight.offset, 1, weight.columns, first, last);
  });
}

Activations::Activations(const Network& network, i64 rows, bool training)
    : training(training),
      input(rows, network.features + 1),
      stream(rows, network.hidden),
      head(rows, network.head_size() + 1),
      states(rows, network.state_size()),
      zeros(1, network.state_size()),
      previous(rows),
      upcoming(rows),
      next(rows) {
  const i64 hidden = network.hidden, parts = !network.recurrent ? 1 : training ? 4 : 3;
  for (i64 i = 0; i < (training ? network.layers : 1); ++i) {
    layers.push_back({Matrix(rows, hidden + 1), Matrix(rows, parts * hidden)});
  }
  for (i64 row = 0; row < rows; ++row) input[row][network.features] = 1.f;  // for the bias
  if (!training) return;
  stream_gradient = Matrix(rows, hidden);
  normed_gradient = Matrix(rows, hidden);
  state_gradient = Matrix(1, hidden);
}

void Activations::set_row(const Network& network, i64 row, const float* features,
                          const float* state, float* next_state) {
  previous[row] = state ? state : zeros[0];
  next[row] = next_state;
  const float *center = network.center, *scale = network.scale, *limit = network.limit;
  const i64 count = network.features;
  float* to = input[row];
  if (count < kLanes) {
    for (i64 i = 0; i < count; ++i)
      to[i] = scaled_feature(features[i], center[i], scale[i], limit[i]);
    return;
  }
  for (i64 start = 0; start < count; start += kLanes) {
    const i64 i = std::min(start, count - kLanes);  // the last vector overlaps the one before
    store(to + i,
          scaled_feature(load(features + i), load(center + i), load(scale + i), load(limit + i)));
  }
}

void forward(const Network& network, Activations& a, i64 rows) {
  const i64 hidden = network.hidden;
  apply(network, network.encoder(), a.input, a.stream, rows);
  for (i64 number = 0; number < network.layers; ++number) {
    const LayerActivations& layer = a.layers[a.training ? number : 0];
    normalize(a.stream, layer.normed, rows, hidden);
    apply(network, network.layer(number), layer.normed, layer.combined, rows);
    if (!network.recurrent) {
      rectify(a, layer.combined, rows, hidden);
    } else {
      (a.training ? mingru<true> : mingru<false>)(network, a, layer.combined, number, rows);
    }
  }
  apply(network, network.decoder(), a.stream, a.head, rows);
}

void backward(const Network& network, Activations& a, i64 rows, const WeightGradients& gradients,
              bool add) {
  const i64 hidden = network.hidden;
  apply_backward(network, network.decoder(), a.stream, a.head, rows, a.stream_gradient,
                 gradients.back(), add);
  for (i64 number = network.layers - 1; number >= 0; --number) {
    const LayerActivations& layer = a.layers[number];
    if (network.recurrent) {
      mingru_backward(a, layer.combined, number, rows, hidden);
    } else {
      rectify_backward(a, layer.combined, rows, hidden);
    }
    apply_backward(network, network.layer(number), layer.normed, layer.combined, rows,
                   a.normed_gradient, gradients[number + 1], add);
    normalize_backward(a, layer.normed, rows, hidden);
  }
  multiply(network.arithmetic, {network.features + 1, hidden, rows}, a.input.transposed(),
           a.stream_gradient.right(), gradients.front(), add);
}

}  // namespace pt::PT_ISA
