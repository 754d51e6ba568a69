// The gated delta rule along one sequence, for one value head and a tile of its state's columns.
//
// Columns do not interact, so tiles are independent. A `Tile` is one CPU thread, or a warp whose
// threads each hold some rows of some columns. It has:
//   Row                  this thread's columns of one row
//   rows(), key(r)       how many rows it has, and their indices; holds(r) is false beyond K
//   load, store          a Row, given where column 0 lies; load_keys: its part of q or k
//   sum_keys             over the threads that hold the other rows; sum_columns likewise
//   dot_keys             of two vectors along K
//   number               of the tile; has_first_key() and has_first_column() pick one writer
#pragma once

#include "action_distribution.h"
#include "ops/array.h"

namespace pt {

struct DeltaArguments {
  Array a_log, dt_bias, q, k, v, a, b;
  Array state;        // (slots or B, HV, K, V)
  Array final_state;  // the same as `state` for a pool; backward: its gradient
  Array out;          // backward: its gradient
  Array indices, starts, reset;
  Array saved;  // (B, chunks - 1, HV * K, V): the state before each chunk but the first
  Array state_gradient, v_gradient;
  Array partials;  // (B, T, HV, tiles * (2K + 3)): gradients of q, k, a, b and a_log, to be summed
  i64 sequences, steps, slots, key_heads, value_heads, keys, values, normalize;
  Real scale, softplus_beta, softplus_threshold;
};

// As CHUNK in gated_delta.py.
constexpr int kDeltaChunk = 8;

template <class T, int kCount>
struct Columns {
  T part[kCount];

  template <class Factor>
  PT_INLINE void add(const Columns& x, Factor factor) {
    PT_UNROLL
    for (int i = 0; i < kCount; ++i) part[i] += x.part[i] * factor;
  }

  PT_INLINE Columns operator*(float factor) const {
    Columns result;
    PT_UNROLL
    for (int i = 0; i < kCount; ++i) result.part[i] = part[i] * factor;
    return result;
  }

  PT_INLINE T dot(const Columns& x) const {
    T total = part[0] * x.part[0];
    PT_UNROLL
    for (int i = 1; i < kCount; ++i) total += part[i] * x.part[i];
    return total;
  }
};

// `q` and `k` point to room for `rows()` floats each.
template <class Tile>
class DeltaRule {
  using Row = typename Tile::Row;

 public:
  PT_INLINE DeltaRule(const DeltaArguments& arguments, const Tile& tile, i64 sequence, i64 head,
                      float* q, float* k)
      : a_(arguments), tile_(tile), sequence_(sequence), head_(head), q_(q), k_(k) {}

  PT_INLINE void forward(Row* state) {
    const i64 slot = a_.indices ? a_.indices.integer(a_.indices.at(sequence_)) : sequence_;
    const bool stored = slot >= 0 && slot < a_.slots;
    const float scale = slot < a_.slots ? a_.scale.value : not_a_number();
    load_state(state, stored, a_.state, a_.state.at(slot, head_));
    i64 begin = 0, end = a_.steps;
    if (a_.starts) {
      begin = a_.starts.integer(a_.starts.at(sequence_));
      end = begin < 0 ? begin : smaller(end, a_.starts.integer(a_.starts.at(sequence_ + 1)));
    }
    for (i64 step = begin; step < end; ++step) {
      if (a_.saved && step > 0 && step % kDeltaChunk == 0) {
        store_state(state, a_.saved, saved_at(step));
      }
      read(step);
      const Row out = write(state, recall(state, state, step));
      if (tile_.has_first_key()) tile_.store(a_.out, at(a_.out, step, head_), out * scale);
    }
    if (stored) store_state(state, a_.final_state, a_.final_state.at(slot, head_));
  }

  // `history` has room for kDeltaChunk states, and `q_gradient` and `k_gradient` as `q` has.
  PT_INLINE void backward(Row* state, Row* gradient, Row* history, float* q_gradient,
                          float* k_gradient) {
    load_state(gradient, bool(a_.final_state), a_.final_state, a_.final_state.at(sequence_, head_));
    for (i64 first = (a_.steps - 1) / kDeltaChunk * kDeltaChunk; first >= 0; first -= kDeltaChunk) {
      const int count = int(smaller(kDeltaChunk, a_.steps - first));
      if (first > 0) {
        load_state(state, true, a_.saved, saved_at(first));
      } else {
        load_state(state, true, a_.state, a_.state.at(sequence_, head_));
      }
      Row errors[kDeltaChunk];
      for (int i = 0; i < count; ++i) {
        read(first + i);
        errors[i] = recall(state, history + i * tile_.rows(), first + i);
        write(state, errors[i]);
      }
      for (int i = count - 1; i >= 0; --i) {
        read(first + i);
        step_back(gradient, history + i * tile_.rows(), errors[i], first + i, q_gradient,
                  k_gradient);
      }
    }
    store_state(gradient, a_.state_gradient, a_.state_gradient.at(sequence_, head_));
  }

 private:
  PT_INLINE i64 at(const Array& array, i64 step, i64 head) const {
    return array.at(a_.starts ? 0 : sequence_, step, head);
  }

  PT_INLINE i64 saved_at(i64 step) const {
    return a_.saved.at(sequence_, step / kDeltaChunk - 1, head_ * a_.keys);
  }

  PT_INLINE void load_state(Row* state, bool exists, const Array& array, i64 start) const {
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) {
      const bool inside = exists && tile_.holds(r);
      state[r] = inside ? tile_.load(array, start + tile_.key(r) * array.stride[2]) : Row{};
    }
  }

  PT_INLINE void store_state(const Row* state, const Array& array, i64 start) const {
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) {
      if (tile_.holds(r)) tile_.store(array, start + tile_.key(r) * array.stride[2], state[r]);
    }
  }

  // Gives the factor that normalised the vector.
  PT_INLINE float read_keys(const Array& array, i64 step, float* to) const {
    const int key_head = int(head_) / (int(a_.value_heads) / int(a_.key_heads));
    tile_.load_keys(array, at(array, step, key_head), to);
    const float factor = a_.normalize ? fast_rsqrt(tile_.dot_keys(to, to) + 1e-6f) : 1.0f;
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) to[r] *= factor;
    return factor;
  }

  PT_INLINE void read(i64 step) {
    q_factor_ = read_keys(a_.q, step, q_);
    k_factor_ = read_keys(a_.k, step, k_);
    const float rate = -fast_exp(a_.a_log.get(a_.a_log.at(head_)));
    const float x = a_.a.get(at(a_.a, step, head_)) + a_.dt_bias.get(a_.dt_bias.at(head_));
    const float sharp = x * a_.softplus_beta;
    const bool linear = sharp > a_.softplus_threshold;
    log_decay_ = rate * (linear ? x : softplus(sharp) * reciprocal(a_.softplus_beta.value));
    log_decay_slope_ = rate * (linear ? 1.0f : sigmoid(sharp));
    cleared_ = a_.reset && a_.reset.flag(at(a_.reset, step, 0));
    decay_ = cleared_ ? 0.0f : decay_factor(log_decay_);
    beta_ = sigmoid(a_.b.get(at(a_.b, step, head_)));
  }

  // Decays the state, copies it, and gives how far what it holds for k is from v.
  PT_INLINE Row recall(Row* state, Row* copy, i64 step) const {
    Row error = tile_.load(a_.v, at(a_.v, step, head_)), recalled{};
    const float decay = decay_;
    if (cleared_) load_state(state, false, a_.state, 0);
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) {
      const Row decayed = state[r] * decay;
      recalled.add(decayed, k_[r]);
      copy[r] = state[r] = decayed;
    }
    error.add(tile_.sum_keys(recalled), -1.0f);
    return error;
  }

  // Corrects the state, and gives what it holds for q.
  PT_INLINE Row write(Row* state, const Row& error) const {
    const Row correction = error * beta_;
    Row out{};
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) {
      Row row = state[r];
      row.add(correction, k_[r]);
      out.add(row, q_[r]);
      state[r] = row;
    }
    return tile_.sum_keys(out);
  }

  PT_INLINE void step_back(Row* gradient, const Row* decayed, const Row& error, i64 step,
                           float* q_gradient, float* k_gradient) const {
    const Row out = tile_.load(a_.out, at(a_.out, step, head_)) * a_.scale;
    Row through_correction{};
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) {
      Row row = gradient[r];
      row.add(out, q_[r]);
      through_correction.add(row, k_[r]);
      gradient[r] = row;
    }
    const Row v_gradient = tile_.sum_keys(through_correction) * beta_, correction = error * beta_;
    if (tile_.has_first_key()) {
      tile_.store(a_.v_gradient, at(a_.v_gradient, step, head_), v_gradient);
    }

    const float written = tile_.sum_columns(correction.dot(out)), decay = decay_;
    decltype(out.dot(out)) through_decay{};
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) {
      const Row before = decayed[r];
      Row row = gradient[r];
      q_gradient[r] = tile_.sum_columns(before.dot(out)) + k_[r] * written;
      k_gradient[r] = tile_.sum_columns(row.dot(correction) - before.dot(v_gradient));
      row.add(v_gradient, -k_[r]);
      through_decay += row.dot(before);
      gradient[r] = row * decay;
    }
    const float log_decay_gradient = tile_.sum_keys(tile_.sum_columns(through_decay));
    const float b_gradient = tile_.sum_columns(v_gradient.dot(error)) * (1.0f - beta_);

    float* to = a_.partials.template as<float>(at(a_.partials, step, head_) +
                                               tile_.number * (2 * a_.keys + 3));
    store_key_gradient(q_gradient, q_, q_factor_, to);
    store_key_gradient(k_gradient, k_, k_factor_, to + a_.keys);
    if (tile_.has_first_key() && tile_.has_first_column()) {
      to[2 * a_.keys] = log_decay_gradient * log_decay_slope_;
      to[2 * a_.keys + 1] = b_gradient;
      to[2 * a_.keys + 2] = log_decay_gradient * log_decay_;
    }
  }

  // Back through the normalisation, which is linear in the gradient, so it can act on a partial.
  PT_INLINE void store_key_gradient(const float* gradient, const float* unit, float factor,
                                    float* to) const {
    const float along = a_.normalize ? tile_.dot_keys(gradient, unit) : 0.0f;
    if (!tile_.has_first_column()) return;
    PT_UNROLL
    for (int r = 0; r < tile_.rows(); ++r) {
      if (tile_.holds(r)) to[tile_.key(r)] = factor * (gradient[r] - along * unit[r]);
    }
  }

  const DeltaArguments& a_;
  const Tile& tile_;
  i64 sequence_, head_;
  float *q_, *k_;
  float q_factor_ = 0, k_factor_ = 0, log_decay_ = 0, log_decay_slope_ = 0, decay_ = 0, beta_ = 0;
  bool cleared_ = false;
};

}  // namespace pt
