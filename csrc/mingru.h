// One channel of one MinGRU step, forward and backward. T is float or a CPU vector.
#pragma once

#include "elementary.h"

namespace pt {

// All that a step needs from its input. It does not depend on the state.
template <class T>
struct MinGruGates {
  T candidate, candidate_slope, update, output;
};

// The gradient of the three parts of `combined`.
template <class T>
struct MinGruGradient {
  T hidden, gate, proj;
};

// `above` is the candidate where it `rises`, and `below`, a sigmoid, is the candidate elsewhere.
template <class T, class Condition>
PT_INLINE MinGruGates<T> mingru_gates_from(Condition rises, T above, T below, T update, T output) {
  return {rises ? above : below, rises ? splat<T>(1.0f) : below - below * below, update, output};
}

// From half of each input, which is what a GPU's tanh takes.
PT_INLINE MinGruGates<float> rough_mingru_gates(float hidden, float gate, float proj) {
  const float above = fused_sum(2.0f, hidden, 0.5f);
  return mingru_gates_from(hidden >= 0.0f, above, rough_sigmoid_of_twice(hidden),
                           rough_sigmoid_of_twice(gate), rough_sigmoid_of_twice(proj));
}

// Acting and training must choose the same kRough.
template <bool kRough = false, class T>
PT_INLINE MinGruGates<T> mingru_gates(T hidden, T gate, T proj) {
  if constexpr (kRough) {
    return rough_mingru_gates(0.5f * hidden, 0.5f * gate, 0.5f * proj);
  } else {
    return mingru_gates_from(hidden >= 0.0f, hidden + 0.5f, sigmoid(hidden), sigmoid(gate),
                             sigmoid(proj));
  }
}

// `previous` is the state before the step, already zeroed at a reset.
template <class T>
PT_INLINE T mingru_next_state(const MinGruGates<T>& gates, T previous) {
  return previous + gates.update * (gates.candidate - previous);
}

// Advances the state and gives the output.
template <class T>
PT_INLINE T mingru_forward(const MinGruGates<T>& gates, T& state) {
  state = mingru_next_state(gates, state);
  return gates.output * state;
}

// `state_gradient` comes in as that of the state after the step and leaves as that of `previous`.
// The caller zeroes it afterwards if the step began with a reset.
template <class T>
PT_INLINE MinGruGradient<T> mingru_backward(const MinGruGates<T>& gates, T previous, T out_gradient,
                                            T& state_gradient) {
  const T through_output = out_gradient * gates.output;
  const T total = state_gradient + through_output;
  const T through_candidate = total * gates.update;
  state_gradient = total - through_candidate;
  return {through_candidate * gates.candidate_slope,
          state_gradient * gates.update * (gates.candidate - previous),
          through_output * (1.0f - gates.output) * mingru_next_state(gates, previous)};
}

}  // namespace pt
