// The recurrences that run along time in each channel apart. One loop per device serves them all.
//
// A cell turns kInputs numbers and its kStates into kOutputs, and gives a `Step` from which
// `backward` works. Only the last of the states has a gradient. T is float or a CPU vector.
#pragma once

#include "mingru.h"
#include "ops/array.h"

namespace pt {

// Inputs, outputs and their gradients are (B, T, H) and states (B, H), with H contiguous.
struct ScanArguments {
  Array inputs[2];   // a packed cell has all its inputs side by side in the first
  Array outputs[2];  // backward: their gradients
  Array state, reset;
  Array final_state;  // backward: its gradient
  Array saved;        // (B, chunks - 1, kStates, H): the states before each chunk but the first
  Array input_gradients[2], state_gradient;
  i64 batch, steps, width;
};

// Backward recomputes a chunk's steps from the state that forward saved. As CHUNK in mingru.py.
constexpr int kScanChunk = 8;

template <class T, bool kRough>
struct MinGruCell {
  static constexpr int kInputs = 3, kOutputs = 1, kStates = 1;
  static constexpr bool kPacked = true;
  struct Step {
    MinGruGates<T> gates;
    T previous;
  };

  static PT_INLINE void start(T*) {}

  static PT_INLINE Step forward(const T* in, T* state, T* out) {
    const Step step{mingru_gates<kRough>(in[0], in[1], in[2]), state[0]};
    out[0] = mingru_forward(step.gates, state[0]);
    return step;
  }

  static PT_INLINE void backward(const Step& step, const T* out, T& state, T* in) {
    const MinGruGradient<T> gradient = mingru_backward(step.gates, step.previous, out[0], state);
    in[0] = gradient.hidden;
    in[1] = gradient.gate;
    in[2] = gradient.proj;
  }
};

// The inputs are logarithms, but the state is not: its error then does not grow with time.
template <class T, bool>
struct LinearCell {
  static constexpr int kInputs = 2, kOutputs = 1, kStates = 1;
  static constexpr bool kPacked = false;
  struct Step {
    T coefficient, kept, added;
  };

  static PT_INLINE void start(T*) {}

  static PT_INLINE Step forward(const T* in, T* state, T* out) {
    const T coefficient = decay_factor(in[0]);
    const Step step{coefficient, coefficient * state[0], fast_exp(in[1])};
    out[0] = state[0] = step.kept + step.added;
    return step;
  }

  static PT_INLINE void backward(const Step& step, const T* out, T& state, T* in) {
    const T total = state + out[0];
    in[0] = total * step.kept;
    in[1] = total * step.added;
    state = total * step.coefficient;
  }
};

// The states are the largest input so far and the sum of exp(input - largest).
template <class T, bool>
struct LogSumCell {
  static constexpr int kInputs = 1, kOutputs = 1, kStates = 2;
  static constexpr bool kPacked = false;
  struct Step {
    T rescale, weight, total;
  };

  static PT_INLINE void start(T* state) { state[0] = splat<T>(-kLargest); }

  static PT_INLINE Step forward(const T* in, T* state, T* out) {
    const T one = splat<T>(1.0f), x = in[0], top = state[0];
    const T lesser = x == top ? one : fast_exp(-magnitude(x - top));
    const T rescale = x > top ? lesser : one, weight = x > top ? one : lesser;
    state[0] = maximum(top, x);
    state[1] = state[1] * rescale + weight;
    out[0] = state[1] == 0.0f ? x : state[0] + fast_log(state[1]);  // 0 while all are -inf
    return {rescale, weight, maximum(state[1], one)};
  }

  static PT_INLINE void backward(const Step& step, const T* out, T& state, T* in) {
    const T total = state + out[0] * reciprocal(step.total);
    in[0] = total * step.weight;
    state = total * step.rescale;
  }
};

// `log_coeffs_and_values`: a single step that ignores its state.
template <class T, bool>
struct LogGatesCell {
  static constexpr int kInputs = 2, kOutputs = 2, kStates = 1;
  static constexpr bool kPacked = false;
  struct Step {
    T gate, hidden;
  };

  static PT_INLINE void start(T*) {}

  // 1 / (d log candidate / d hidden). Below 0 the candidate is exp(hidden) over this.
  static PT_INLINE T inverse_slope(T hidden) {
    return hidden >= 0.0f ? hidden + 0.5f : 1.0f + fast_exp(hidden);
  }

  static PT_INLINE Step forward(const T* in, T*, T* out) {
    const T gate = in[0], hidden = in[1], excess = softplus_excess(gate);
    const T logarithm = fast_log(inverse_slope(hidden));
    const T log_candidate = hidden >= 0.0f ? logarithm : hidden - logarithm;
    out[0] = -maximum(gate, T{}) - excess;
    out[1] = minimum(gate, T{}) - excess + log_candidate;
    return {gate, hidden};
  }

  static PT_INLINE void backward(const Step& step, const T* out, T&, T* in) {
    in[0] = out[1] * sigmoid(-step.gate) - out[0] * sigmoid(step.gate);
    in[1] = out[1] * reciprocal(inverse_slope(step.hidden));
  }
};

// Where input `part` of a step, or its gradient, begins.
template <class Cell>
PT_INLINE const Array& array_of(const Array* parts, int part) {
  return parts[Cell::kPacked ? 0 : part];
}

template <class Cell>
PT_INLINE i64 offset_of(const Array* parts, int part, i64 row, i64 step, i64 width) {
  return array_of<Cell>(parts, part).at(row, step) + (Cell::kPacked ? part * width : 0);
}

}  // namespace pt
