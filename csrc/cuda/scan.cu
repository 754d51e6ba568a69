// The loop along time for the cells of ops/scan.h. A thread takes PT_VECTOR channels of one
// sequence. That makes few threads, so each loads a whole chunk ahead of the one it works on.
//
// Example constants: PT_CELL=MinGruCell PT_BACKWARD=0 PT_FLOAT=bf16 PT_VECTOR=2
//   PT_SINGLE_STEP=0 PT_WHOLE_CHUNKS=1 PT_WIDTH=0
// Example constants: PT_CELL=LogSumCell PT_BACKWARD=1 PT_FLOAT=float PT_VECTOR=1
//   PT_SINGLE_STEP=0 PT_WHOLE_CHUNKS=0 PT_WIDTH=0
// Example constants: PT_CELL=MinGruCell PT_BACKWARD=0 PT_FLOAT=bf16 PT_VECTOR=4
//   PT_SINGLE_STEP=1 PT_WHOLE_CHUNKS=1 PT_WIDTH=128
#include "ops/scan.h"

#include "cuda/operators.h"

using namespace pt;

using Element = PT_FLOAT;
using Cell = PT_CELL<float, /*kRough=*/sizeof(Element) == 2>;
constexpr int kVector = PT_VECTOR, kSteps = PT_SINGLE_STEP ? 1 : kScanChunk;
using Stream = Pack<Element, kVector>;
using Floats = Pack<float, kVector>;

struct Chunk {
  Stream in[kSteps][Cell::kInputs], out_gradient[kSteps][Cell::kOutputs];
  Floats start[Cell::kStates];  // backward: the saved states
  u32 reset[kSteps];
};

class Channels {
 public:
  PT_INLINE Channels(const ScanArguments& arguments, i64 row, i64 channel)
      : a_(arguments), row_(row), channel_(channel), steps_(PT_SINGLE_STEP ? 1 : a_.steps) {}

  PT_INLINE void forward() const {
    Chunk next;
    if (steps_ > 0) load(0, next);
    float state[Cell::kStates][kVector];
    start(state);
    for (i64 first = 0; first < steps_; first += kSteps) {
      const Chunk chunk = next;
      if (first + kSteps < steps_) load(first + kSteps, next);
      PT_UNROLL
      for (int i = 0; i < Cell::kStates; ++i) {
        if (first > 0) Floats::of(state[i]).store(saved(first, i));
      }
      PT_UNROLL
      for (int s = 0; s < kSteps; ++s) {
        if (!exists(first + s)) continue;
        float out[Cell::kOutputs][kVector];
        Cell::Step unused[kVector];
        advance(chunk, s, state, out, unused);
        PT_UNROLL
        for (int i = 0; i < Cell::kOutputs; ++i) {
          Stream::of(out[i]).store(part(a_.outputs, i, first + s));
        }
      }
    }
    if (a_.final_state) Floats::of(state[0]).store(state_in(a_.final_state));
  }

  PT_INLINE void backward() const {
    const i64 last = (parts_of(steps_, kSteps) - 1) * kSteps;
    Chunk next;
    if (last >= 0) load(last, next);
    float gradient[kVector] = {}, initial[Cell::kStates][kVector];
    if (a_.final_state) unpack(Floats::load(state_in(a_.final_state)), gradient);
    start(initial);
    for (i64 first = last; first >= 0; first -= kSteps) {
      const Chunk chunk = next;
      if (first > 0) load(first - kSteps, next);
      float state[Cell::kStates][kVector], out[Cell::kOutputs][kVector];
      PT_UNROLL
      for (int i = 0; i < Cell::kStates; ++i) {
        unpack(first > 0 ? chunk.start[i] : Floats::of(initial[i]), state[i]);
      }
      Cell::Step steps[kSteps][kVector];
      PT_UNROLL
      for (int s = 0; s < kSteps; ++s) advance(chunk, s, state, out, steps[s]);
      PT_UNROLL
      for (int s = kSteps - 1; s >= 0; --s) {
        if (exists(first + s)) step_back(chunk, s, first + s, steps[s], gradient);
      }
    }
    if (a_.state_gradient) Floats::of(gradient).store(state_in(a_.state_gradient));
  }

 private:
  // Constant where it can be, so that the steps of a chunk overlap.
  PT_INLINE bool exists(i64 step) const { return PT_WHOLE_CHUNKS || step < steps_; }

  PT_INLINE Element* part(const Array* parts, int i, i64 step) const {
    const i64 offset = offset_of<Cell>(parts, i, row_, step, a_.width);
    return array_of<Cell>(parts, i).as<Element>(offset + channel_);
  }
  PT_INLINE float* state_in(const Array& array) const {
    return array.as<float>(array.at(row_) + channel_);
  }
  PT_INLINE float* saved(i64 first, int i) const {
    return a_.saved.as<float>(a_.saved.at(row_, first / kSteps - 1, i) + channel_);
  }

  static PT_INLINE void unpack(const Floats& pack, float* to) {
    PT_UNROLL
    for (int v = 0; v < kVector; ++v) to[v] = pack[v];
  }

  PT_INLINE void start(float (&state)[Cell::kStates][kVector]) const {
    float empty[Cell::kStates] = {};
    Cell::start(empty);
    PT_UNROLL
    for (int i = 0; i < Cell::kStates * kVector; ++i) {
      state[i / kVector][i % kVector] = empty[i / kVector];
    }
    if (a_.state) unpack(Floats::load(state_in(a_.state)), state[0]);
  }

  PT_INLINE void load(i64 first, Chunk& chunk) const {
    PT_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      const i64 step = exists(first + s) ? first + s : first;
      PT_UNROLL
      for (int i = 0; i < Cell::kInputs; ++i)
        chunk.in[s][i] = Stream::load(part(a_.inputs, i, step));
      PT_UNROLL
      for (int i = 0; i < Cell::kOutputs * PT_BACKWARD; ++i) {
        chunk.out_gradient[s][i] = Stream::load(part(a_.outputs, i, step));
      }
      chunk.reset[s] = a_.reset ? *a_.reset.as<u8>(a_.reset.at(row_, step)) : 0;
    }
    PT_UNROLL
    for (int i = 0; i < Cell::kStates * PT_BACKWARD; ++i) {
      chunk.start[i] = first > 0 ? Floats::load(saved(first, i)) : Floats{};
    }
  }

  static PT_INLINE void advance(const Chunk& chunk, int s, float (&state)[Cell::kStates][kVector],
                                float (&out)[Cell::kOutputs][kVector], Cell::Step* steps) {
    PT_UNROLL
    for (int v = 0; v < kVector; ++v) {
      float in[Cell::kInputs], own[Cell::kStates], result[Cell::kOutputs];
      PT_UNROLL
      for (int i = 0; i < Cell::kInputs; ++i) in[i] = chunk.in[s][i][v];
      PT_UNROLL
      for (int i = 0; i < Cell::kStates; ++i) own[i] = chunk.reset[s] ? 0.0f : state[i][v];
      steps[v] = Cell::forward(in, own, result);
      PT_UNROLL
      for (int i = 0; i < Cell::kStates; ++i) state[i][v] = own[i];
      PT_UNROLL
      for (int i = 0; i < Cell::kOutputs; ++i) out[i][v] = result[i];
    }
  }

  PT_INLINE void step_back(const Chunk& chunk, int s, i64 step, const Cell::Step* steps,
                           float* gradient) const {
    float in[Cell::kInputs][kVector];
    PT_UNROLL
    for (int v = 0; v < kVector; ++v) {
      float out[Cell::kOutputs], result[Cell::kInputs];
      PT_UNROLL
      for (int i = 0; i < Cell::kOutputs; ++i) out[i] = chunk.out_gradient[s][i][v];
      Cell::backward(steps[v], out, gradient[v], result);
      gradient[v] = chunk.reset[s] ? 0.0f : gradient[v];
      PT_UNROLL
      for (int i = 0; i < Cell::kInputs; ++i) in[i][v] = result[i];
    }
    PT_UNROLL
    for (int i = 0; i < Cell::kInputs; ++i)
      Stream::of(in[i]).store(part(a_.input_gradients, i, step));
  }

  const ScanArguments& a_;
  i64 row_, channel_, steps_;
};

extern "C" __global__ void scan(ScanArguments a) {
  if (PT_WIDTH) a.width = PT_WIDTH;
  const i64 vectors = a.width / kVector, row = u64(thread_in_grid()) / u64(vectors);
  follow_last_kernel();
  if (row >= a.batch) return;
  const Channels channels(a, row, (thread_in_grid() - row * vectors) * kVector);
  if (PT_BACKWARD) {
    channels.backward();
  } else {
    channels.forward();
  }
}
