// The built-in policy on a block of rows that stays in one core's cache.
#pragma once

#include <vector>

#include "action_distribution.h"
#include "matrix.h"

namespace pt::PT_ISA {

// One weight matrix: its place in the flat parameters, and its copies as right factors.
struct Weight {
  i64 offset, rows, columns;
  Packed forward, backward;  // for x · Wᵀ and gradient · W; the encoder has no use for the second
};

// The policy as Python describes it. The pointers are to its live tensors.
struct Description {
  i64 features, hidden, layers, recurrent, masked, heads, continuous;
  const i32* head_sizes;
  float* parameters;
  const float *center, *scale, *limit;
  Arithmetic arithmetic;
};

struct Network : Description {
  explicit Network(const Description& description);

  const Weight& encoder() const { return weights.front(); }
  const Weight& layer(i64 number) const { return weights[number + 1]; }
  const Weight& decoder() const { return weights.back(); }
  i64 head_size() const { return actions.logits + continuous; }
  i64 action_size() const { return heads + continuous; }
  i64 mask_size() const { return masked ? actions.logits : 0; }
  i64 state_size() const { return recurrent ? layers * hidden : 0; }
  i64 log_std_offset() const { return decoder().offset + decoder().rows * hidden; }
  const float* log_std() const { return parameters + log_std_offset(); }

  // Copies the weights from the flat parameters.
  void pack();

  RuntimeActions actions;
  std::vector<Weight> weights;
};

// What a layer keeps for its backward pass.
struct LayerActivations {
  Matrix normed;    // with the reciprocal of the root mean square after the last column
  Matrix combined;  // the product, then the gates, then the product's gradient
};

// The rows of a forward pass. A sequence's steps are adjacent rows, in order.
struct Activations {
  Activations(const Network& network, i64 rows, bool training);

  // Scales the observation. A null `state` is one that was cleared; `next_state` receives the new.
  void set_row(const Network& network, i64 row, const float* features, const float* state,
               float* next_state);

  bool training;  // without it, the layers share one `LayerActivations`
  Matrix input, stream, head;
  std::vector<LayerActivations> layers;
  Matrix states, zeros;  // room for each row's next state, and a state of zeros
  std::vector<const float*> previous;
  // Features that will soon be read or written, a row's worth for each row, or null. They are
  // fetched from memory while the gates keep the processor busy.
  std::vector<const float*> upcoming;
  std::vector<float*> next;
  Matrix stream_gradient, normed_gradient, state_gradient;
};

// The gradient of each weight, with `hidden` columns: the encoder's is transposed.
using WeightGradients = std::vector<Matrix>;

// From the rows that were set to `head`: the logits, the means and the value.
void forward(const Network& network, Activations& activations, i64 rows);

// From the gradient that has replaced `head`. With `add`, on top of what `gradients` hold.
void backward(const Network& network, Activations& activations, i64 rows,
              const WeightGradients& gradients, bool add);

}  // namespace pt::PT_ISA
