// Gradient clipping, Muon and Adam, as puffer_train/engines/optimizer.py defines them.
#include "engine.h"
#include "optimizer.h"
#include "schema.h"

namespace pt::PT_ISA {
namespace {

float sum_of_squares(const float* x, i64 count) {
  // In short runs, whose float32 sums lose little.
  constexpr i64 kRun = 64 * kLanes;
  double total = 0;
  for (i64 first = 0; first < count; first += kRun) {
    Vec sum{};
    for (i64 i = first; i < std::min(first + kRun, count); i += kLanes) {
      const Vec part = load(x + i, count - i);
      sum += part * part;
    }
    total += sum_lanes(sum);
  }
  return float(total);
}

// out = xᵀ · x, for x of this depth. Only the panels on and above the diagonal are multiplied.
void multiply_gram(const Matrix& x, i64 depth, const Matrix& out) {
  const i64 size = x.columns();
  for (i64 first = 0; first < size; first += kPanel) {
    const i64 width = std::min<i64>(kPanel, size - first);
    multiply({first + width, width, depth}, x.transposed(), {x[0] + first, x.stride(), kPanel},
             out[0] + first, out.stride());
    transpose(first, width, out[0] + first, out.stride(), out[first], out.stride());
  }
}

// Held tall, X = a·X + (b·G + c·G²)·X becomes X · (a + b·G + c·G²), and needs no transposed copy.
void orthogonalize(Orthogonalizer& o) {
  const i64 length = o.direction.rows(), size = o.direction.columns();
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const auto [a, b, c] = newton_schulz(step);
    multiply_gram(o.direction, length, o.gram);
    multiply_gram(o.gram, size, o.polynomial);
    for (i64 row = 0; row < size; ++row) {
      float* sum = o.polynomial[row];
      for (i64 i = 0; i < size; i += kLanes) {
        store(sum + i, b * load(o.gram[row] + i) + c * load(sum + i));
      }
      sum[row] += a;
    }
    multiply({length, size, size}, o.direction.left(), o.polynomial.right(), o.product);
    std::swap(o.direction, o.product);
  }
}

struct Step {
  float* parameters;
  const float* gradient;
  float *first_moment, *second_moment;
  const Settings& settings;
  float clip;
  i64 updates;  // this one included

  void muon(const Weight& weight, Orthogonalizer& o) const {
    const i64 rows = weight.rows, columns = weight.columns, count = rows * columns;
    const float momentum = settings.momentum, factor = clip, *g = gradient + weight.offset;
    float *m = first_moment + weight.offset, *flat = o.product[0];
    for (i64 i = 0; i < count; ++i) flat[i] = muon_lookahead(factor * g[i], momentum, m[i]);
    const float shrink = muon_shrink(sum_of_squares(flat, count));
    for (i64 i = 0; i < count; ++i) flat[i] *= shrink;
    const bool tall = rows >= columns;
    if (tall) {
      for (i64 row = 0; row < rows; ++row)
        std::copy_n(flat + row * columns, columns, o.direction[row]);
    } else {
      transpose(rows, columns, flat, columns, o.direction[0], o.direction.stride());
    }

    orthogonalize(o);

    flat = o.product[0];
    if (!tall) transpose(columns, rows, o.direction[0], o.direction.stride(), flat, columns);
    const float rate = settings.learning_rate * muon_gain(rows, columns);
    for (i64 row = 0; row < rows; ++row) {
      const float* direction = tall ? o.direction[row] : flat + row * columns;
      float* values = parameters + weight.offset + row * columns;
      for (i64 i = 0; i < columns; ++i) values[i] -= rate * direction[i];
    }
  }

  void adam(i64 offset, i64 count, float rate) const {
    const Adam rule(settings.momentum, updates);
    const float factor = clip;
    for (i64 i = offset; i < offset + count; ++i) {
      parameters[i] -=
          rate * rule.direction(factor * gradient[i], first_moment[i], second_moment[i]);
    }
  }
};

void step(Engine* engine, const float* gradient, float* first_moment, float* second_moment,
          i64* updates, const Settings* settings, bool muon) {
  Network& network = engine->network;
  const i64 weights = i64(network.weights.size()), vectors = network.log_std_offset();
  for (i64 number = i64(engine->orthogonalizers.size()); muon && number < weights; ++number) {
    const auto [size, length] =
        std::minmax(network.weights[number].rows, network.weights[number].columns);
    engine->orthogonalizers.push_back(
        {Matrix(length, size), Matrix(length, size), Matrix(size, size), Matrix(size, size)});
  }
  const float squares = sum_of_squares(gradient, vectors + network.continuous);
  const float clip = clip_factor(squares, settings->max_grad_norm);
  const Step step{network.parameters, gradient, first_moment, second_moment,
                  *settings,          clip,     ++*updates};
  for_each_tile(0, weights, [&](i64 task, int) {
    const i64 number = (task + 1) % weights;  // the layers first, as they tend to take longest
    const Weight& weight = network.weights[number];
    if (muon) {
      step.muon(weight, engine->orthogonalizers[number]);
    } else {
      step.adam(weight.offset, weight.rows * weight.columns, settings->learning_rate);
    }
    network.pack(number);
  });
  step.adam(vectors, network.continuous, settings->vector_learning_rate);
}

}  // namespace

PT_KERNEL("fused_step", step);

}  // namespace pt::PT_ISA
