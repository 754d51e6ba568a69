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

// Columns [first, last) of xᵀ · x, down to the diagonal.
void multiply_gram(Arithmetic arithmetic, const Matrix& x, const Matrix& out, i64 first, i64 last) {
  multiply(arithmetic, {last, last - first, x.rows()}, x.transposed(),
           {x[0] + first, x.stride(), kPanel}, out[0] + first, out.stride());
}

void mirror(const Matrix& x, i64 first, i64 last) {
  transpose(first, last - first, x[0] + first, x.stride(), x[first], x.stride());
}

// Held tall, X = a·X + (b·G + c·G²)·X becomes X · (a + b·G + c·G²), and needs no transposed copy.
// Each product is cut into blocks for the threads, which changes none of its sums.
void orthogonalize(Arithmetic arithmetic, Orthogonalizer* each, i64 count) {
  constexpr i64 kRowsAtOnce = 96;
  // The terms all but cancel. So in bfloat16 a·X is added apart, and a term that is also a factor
  // is rounded as that is.
  const bool apart = arithmetic != Arithmetic::float32;
  const auto term = [&](const float* x) {
    bf16 rounded[kLanes];
    return apart ? (store(rounded, load(x)), load(rounded)) : load(x);
  };
  const auto size = [&](i64 i) { return each[i].gram.rows(); };
  const auto length = [&](i64 i) { return each[i].direction.rows(); };
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const NewtonSchulz factors = newton_schulz(step);
    for_each_block(count, size, kPanel, [&](i64 i, i64 first, i64 last) {
      multiply_gram(arithmetic, each[i].direction, each[i].gram, first, last);
      mirror(each[i].gram, first, last);
    });
    for_each_block(count, size, kPanel, [&](i64 i, i64 first, i64 last) {
      const Orthogonalizer& o = each[i];
      multiply_gram(arithmetic, o.gram, o.polynomial, first, last);
      for (i64 row = 0; row < last; ++row) {
        float* sum = o.polynomial[row];
        for (i64 j = first; j < last; j += kLanes) {
          store(sum + j, factors.b * term(o.gram[row] + j) + factors.c * load(sum + j));
        }
        if (row >= first && !apart) sum[row] += factors.a;
      }
      mirror(o.polynomial, first, last);
    });
    for_each_block(count, length, kRowsAtOnce, [&](i64 i, i64 first, i64 last) {
      const Orthogonalizer& o = each[i];
      for (i64 row = first; apart && row < last; ++row) {
        for (i64 j = 0; j < size(i); j += kLanes)
          store(o.product[row] + j, factors.a * term(o.direction[row] + j));
      }
      multiply(arithmetic, {last - first, size(i), size(i)},
               {o.direction[first], o.direction.stride(), 1}, o.polynomial.right(),
               o.product[first], o.product.stride(), apart);
    });
    for (i64 i = 0; i < count; ++i) std::swap(each[i].direction, each[i].product);
  }
}

struct Step {
  float* parameters;
  const float* gradient;
  float *first_moment, *second_moment;
  const Settings& settings;
  float clip;
  i64 updates;  // this one included

  void look_ahead(const Weight& weight, const Orthogonalizer& o) const {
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
  }

  void move(const Weight& weight, const Orthogonalizer& o) const {
    const i64 rows = weight.rows, columns = weight.columns;
    const bool tall = rows >= columns;
    float* const flat = o.product[0];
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
  Orthogonalizer* const each = engine->orthogonalizers.data();
  // A small matrix is done sooner than threads could share it.
  const bool shared = muon && network.hidden >= 128;
  for_each_tile(0, weights, [&](i64 task, int) {
    const i64 number = (task + 1) % weights;  // the layers first, as they tend to take longest
    const Weight& weight = network.weights[number];
    if (!muon)
      return step.adam(weight.offset, weight.rows * weight.columns, settings->learning_rate);
    step.look_ahead(weight, each[number]);
    if (shared) return;
    orthogonalize(network.arithmetic, each + number, 1);
    step.move(weight, each[number]);
  });
  if (shared) {
    orthogonalize(network.arithmetic, each, weights);
    for_each_tile(0, weights, [&](i64 i, int) { step.move(network.weights[i], each[i]); });
  }
  network.pack();
  step.adam(vectors, network.continuous, settings->vector_learning_rate);
}

}  // namespace

PT_KERNEL("fused_step", step);

}  // namespace pt::PT_ISA
