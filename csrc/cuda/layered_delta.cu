// The recurrence of a gated delta layer, between its two products. A warp takes one head of one
// sequence. The matrices here have a row for each token.
//
// The backward pass keeps no state of the forward one. It runs backward with the state's gradient G
// alone, and then forward with the state S alone, from the errors that were kept. The gradient of a
// log decay is <G, S> at that step, which moves from step to step by dv · v - dq · q.
//   PT_WIDTH   the layer's channels
// Example constants: PT_WIDTH=48
#include "cuda/delta_head.h"
#include "cuda/kernel.h"
#include "cuda/layered/norm.h"
#include "cuda/layered/tokens.h"
#include "game/contract.h"

using namespace pt;

// Packed in puffer_train/engines/layered/cells.py.
struct DeltaLayer {
  Panels projected;  // W x, not yet normed: every head's q, then k, v, a and b
  Panels out;        // backward: its gradient
  Panels gradient;   // of `projected`
  const float* squares;
  float* pulls;  // a part for each head
  const bool* resets;
  Rows<float> state;  // the layer's part, by agent
  const float *a_log, *dt_bias;
  // (tokens, heads, 32): the errors, and what the backward run leaves for the forward one.
  float *errors, *v_gradients, *k_gradients;
  float* numbers;  // (2, heads, sequences with padding): the gradients of a_log and dt_bias
  Tokens tokens;
  i64 advances;
};

constexpr int kLayerWidth = PT_WIDTH, kHeads = (kLayerWidth + kHeadWidth - 1) / kHeadWidth;
constexpr int kDeltaWarps = 4, kDeltaThreads = kDeltaWarps * kWarp;
constexpr int kGroup = 8;  // steps: four lanes prepare each

struct Head {
  const DeltaLayer& layer;
  int sequence, number;

  // Neighbouring warps have the heads of one sequence, which share their rows.
  PT_INLINE explicit Head(const DeltaLayer& a) : layer(a) {
    const int own = blockIdx.x * kDeltaWarps + uniform_warp();
    sequence = own / kHeads, number = own % kHeads;
  }

  PT_INLINE int column(int part) const { return delta_column(part, kHeads, number); }
  PT_INLINE float* state() const {
    return layer.state[layer.tokens.agent_of(sequence)] + number * kHeadState;
  }
  PT_INLINE Keys& scratch(float* array, u32 token) const {
    return *reinterpret_cast<Keys*>(array + (i64(token) * kHeads + number) * kHeadWidth +
                                    first_key());
  }
};

// A token on its way from memory.
struct Raw {
  DeltaProjection projection;
  PendingSum<(kLayerWidth + kPanel - 1) / kPanel> squares;
  bool reset;

  PT_INLINE Raw(const Head& head, u32 token)
      : projection(kHeads, head.number,
                   [&](int column) { return head.layer.projected.element(token, column); }),
        reset(head.layer.resets[token]) {
    squares.start(head.layer.squares, token);
  }

  PT_INLINE DeltaToken prepared(const Head& head) const {
    return {projection, inverse_rms(squares.total(), 1.0f / kLayerWidth),
            head.layer.a_log[head.number], head.layer.dt_bias[head.number], reset};
  }
};

// A warp's vectors for a group of steps. The padding spreads the steps over the banks.
struct Vectors {
  alignas(16) float rows[kGroup][kHeadWidth + 4];

  PT_INLINE Keys& own() { return keys(lane() / 4); }
  PT_INLINE Keys& keys(int step) { return *reinterpret_cast<Keys*>(rows[step] + first_key()); }
  PT_INLINE Values& values(int step) {
    return *reinterpret_cast<Values*>(rows[step] + first_value());
  }
  // From every lane's `DeltaState::times`.
  PT_INLINE void set_sum(int step, Keys parts) {
    rows[step][first_key() + lane() / 4] = sum_over_quads(parts.at);
  }
};

struct Board {
  Vectors vectors[7];
  float2 gates[kGroup];  // decay and beta

  PT_INLINE void set_gates(const DeltaToken& token) {
    if (lane() % 4 == 0) gates[lane() / 4] = {token.gates.decay, token.gates.beta};
  }
};

PT_INLINE uint4 rounded(const Keys& x, float factor) {
  const auto pair = [&](int i) { return pack_bf16(x[i] * factor, x[i + 1] * factor); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

PT_INLINE Keys scaled(Keys x, float factor) {
  PT_UNROLL
  for (int i = 0; i < 8; ++i) x[i] *= factor;
  return x;
}

PT_RUN_KERNEL_WITH(__launch_bounds__(kDeltaThreads), delta_act, DeltaLayer a) {
  follow_last_kernel();
  const Head head(a);
  if (head.sequence >= a.tokens.count()) return;
  DeltaState state;
  state.load(head.state());
  const u32 own = head.sequence;
  const Values out = state.step(Raw(head, own).prepared(head));
  if (a.advances) state.store(head.state());
  if (lane() % 4 == 0) {
    *reinterpret_cast<uint2*>(a.out.element(own, head.column(0) + first_value())) = {
        pack_bf16(out[0], out[1]), pack_bf16(out[2], out[3])};
  }
}

PT_RUN_KERNEL_WITH(__launch_bounds__(kDeltaThreads, 4), delta_forward, DeltaLayer a) {
  follow_last_kernel();
  __shared__ Board boards[kDeltaWarps];
  Board& board = boards[warp()];
  Vectors &q = board.vectors[0], &k = board.vectors[1], &v = board.vectors[2];
  Vectors &outs = board.vectors[3], &errors = board.vectors[4];
  const Head head(a);
  const int steps = int(a.tokens.steps);
  const auto token_at = [&](int first) {
    return a.tokens.token(head.sequence, first + lane() / 4);
  };
  DeltaState state;
  state.load(head.state());
  Raw raw(head, token_at(0));
#pragma unroll 1
  for (int first = 0; first < steps; first += kGroup) {
    const DeltaToken token = raw.prepared(head);
    q.own() = token.q, k.own() = token.k, v.own() = token.v;
    board.set_gates(token);
    if (first + kGroup < steps) raw = Raw(head, token_at(first + kGroup));
    __syncwarp();
#pragma unroll 2
    for (int i = 0; i < kGroup; ++i) {
      Values error = v.values(i);
      const Values out =
          state.step(Keys(q.keys(i)), Keys(k.keys(i)), error, board.gates[i].x, board.gates[i].y);
      if (lane() % 4 == 0) outs.values(i) = out, errors.values(i) = error;
    }
    __syncwarp();
    a.out.octet(token_at(first), head.column(0) + first_key()) = rounded(outs.own(), 1.0f);
    head.scratch(a.errors, token_at(first)) = errors.own();
  }
}

// Leaves dv and the part of dk that comes through G. Gives the gradient of the first state.
PT_INLINE DeltaState run_backward(const Head& head, Board& board) {
  const DeltaLayer& a = head.layer;
  Vectors &q = board.vectors[0], &k = board.vectors[1], &outs = board.vectors[2];
  Vectors &corrections = board.vectors[3], &dv = board.vectors[4], &dk = board.vectors[5];
  DeltaState gradient;
#pragma unroll 1
  for (int first = int(a.tokens.steps) - kGroup; first >= 0; first -= kGroup) {
    const u32 own = a.tokens.token(head.sequence, first + lane() / 4);
    const uint4 out_gradient = a.out.octet(own, head.column(0) + first_key());
    const Keys error = head.scratch(a.errors, own);
    const DeltaToken token = Raw(head, own).prepared(head);
    q.own() = token.q, k.own() = token.k, outs.own() = widened_keys(out_gradient, 1.0f);
    corrections.own() = scaled(error, token.gates.beta);
    board.set_gates(token);
    __syncwarp();
#pragma unroll 2
    for (int i = kGroup - 1; i >= 0; --i) {
      const Keys key = k.keys(i);
      const float2 gates = board.gates[i];
      gradient.add_outer(Keys(q.keys(i)), Values(outs.values(i)));
      Values lost = gradient.under(key);
      dk.set_sum(i, gradient.times(Values(corrections.values(i))));
      PT_UNROLL
      for (int j = 0; j < 4; ++j) lost[j] *= -gates.y;
      if (lane() % 4 == 0) dv.values(i) = lost;
      gradient.add_outer(key, lost);
      gradient.scale(gates.x);
    }
    __syncwarp();
    head.scratch(a.v_gradients, own) = scaled(dv.own(), -1.0f);
    head.scratch(a.k_gradients, own) = dk.own();
  }
  return gradient;
}

// Back through `make_unit`, in place. Gives the result's dot product with the vector before it.
PT_INLINE float through_unit(Keys& gradient, const Keys& unit, float factor, float along) {
  PT_UNROLL
  for (int i = 0; i < 8; ++i) gradient[i] = factor * (gradient[i] - along * unit[i]);
  return along * (1e-6f * factor * factor);
}

PT_RUN_KERNEL_WITH(__launch_bounds__(kDeltaThreads, 4), delta_backward, DeltaLayer a) {
  follow_last_kernel();
  __shared__ Board boards[kDeltaWarps];
  Board& board = boards[warp()];
  const Head head(a);
  const DeltaState first_gradient = run_backward(head, board);
  DeltaState state;
  state.load(head.state());
  float shared_part = state.dot(first_gradient), a_log_gradient = 0, dt_bias_gradient = 0;

  Vectors &k = board.vectors[0], &outs = board.vectors[1], &corrections = board.vectors[2];
  Vectors &dv = board.vectors[3], &dq = board.vectors[4], &dk = board.vectors[5];
#pragma unroll 1
  for (int first = 0; first < a.tokens.steps; first += kGroup) {
    const u32 own = a.tokens.token(head.sequence, first + lane() / 4);
    const uint4 out_gradient = a.out.octet(own, head.column(0) + first_key());
    const Keys error = head.scratch(a.errors, own), v_gradient = head.scratch(a.v_gradients, own);
    const Raw raw(head, own);
    const DeltaToken token = raw.prepared(head);
    k.own() = token.k, outs.own() = widened_keys(out_gradient, 1.0f), dv.own() = v_gradient;
    corrections.own() = scaled(error, token.gates.beta);
    board.vectors[6].own() = token.q;
    board.set_gates(token);
    const float through_v = head_dot(v_gradient, token.v);
    const float b_gradient = head_dot(v_gradient, error) * (1.0f - token.gates.beta);
    a.gradient.octet(own, head.column(kV) + first_key()) = rounded(v_gradient, token.inverse);
    Keys k_gradient = head.scratch(a.k_gradients, own);
    __syncwarp();
#pragma unroll 2
    for (int i = 0; i < kGroup; ++i) {
      state.scale(board.gates[i].x);
      dk.set_sum(i, state.times(Values(dv.values(i))));
      state.add_outer(Keys(k.keys(i)), Values(corrections.values(i)));
      dq.set_sum(i, state.times(Values(outs.values(i))));
    }
    __syncwarp();

    Keys q_gradient = dq.own();
    const Keys q = board.vectors[6].own(), key = k.own(), through_state = dk.own();
    PT_UNROLL
    for (int i = 0; i < 8; ++i) k_gradient[i] -= through_state[i];
    const float through_q = head_dot(q_gradient, q);
    float log_decay_gradient = 0;
    PT_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      shared_part = board.gates[i].x == 0.0f ? 0.0f : shared_part;
      log_decay_gradient = i == lane() / 4 ? shared_part : log_decay_gradient;
      shared_part += __shfl_sync(kWholeWarp, through_v - through_q, 4 * i);
    }
    const float a_gradient = log_decay_gradient * token.gates.log_decay_slope;
    float dot = through_v + a_gradient * token.a + b_gradient * token.b;
    dot += through_unit(q_gradient, q, token.q_factor, through_q);
    dot += through_unit(k_gradient, key, token.k_factor, head_dot(k_gradient, key));
    a.gradient.octet(own, head.column(kQ) + first_key()) = rounded(q_gradient, token.inverse);
    a.gradient.octet(own, head.column(kK) + first_key()) = rounded(k_gradient, token.inverse);
    if (lane() % 4 == 0) {
      store_one(a.gradient.element(own, head.column(kA)), a_gradient * token.inverse);
      store_one(a.gradient.element(own, head.column(kB)), b_gradient * token.inverse);
      part_of(a.pulls, kHeads, own, head.number) =
          norm_pull(dot, token.inverse, 1.0f / kLayerWidth);
      a_log_gradient += log_decay_gradient * token.gates.log_decay, dt_bias_gradient += a_gradient;
    }
    __syncwarp();
  }
  const i64 sequences = gridDim.x * kDeltaWarps / kHeads;
  const float totals[] = {warp_sum(a_log_gradient), warp_sum(dt_bias_gradient)};
  if (lane() < 2) {
    a.numbers[(lane() * kHeads + head.number) * sequences + head.sequence] =
        lane() ? totals[1] : totals[0];
  }
}
