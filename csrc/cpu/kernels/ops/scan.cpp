// The loop along time for the cells of ops/scan.h.
#include "ops/scan.h"

#include "cpu/kernels/ops/vectors.h"

namespace pt::PT_ISA {
namespace {

// A band of channels goes through time together, so that memory is read nearly in order.
constexpr i64 kBand = 256;

// Calls body(row, first channel, end channel).
template <class Body>
void for_each_band(const ScanArguments& a, const Body& body) {
  const i64 bands = parts_of(a.width, kBand);
  const i64 grain = rows_per_tile(a.steps * smaller(a.width, kBand));
  parallel_ranges(a.batch * bands, grain, [&](i64 begin, i64 end) {
    for (i64 item = begin; item < end; ++item) {
      const i64 first = item % bands * kBand;
      body(item / bands, first, smaller(first + kBand, a.width));
    }
  });
}

template <class Cell>
PT_INLINE void load_state(const ScanArguments& a, i64 row, i64 chunk, i64 channel, Vec* state) {
  const i64 count = a.width - channel;
  for (int i = 0; i < Cell::kStates; ++i) {
    state[i] = chunk ? read(a.saved, a.saved.at(row, chunk - 1, i) + channel, count) : Vec{};
  }
  if (chunk) return;
  Cell::start(state);
  if (a.state) state[0] = read(a.state, a.state.at(row) + channel, count);
}

PT_INLINE bool resets(const ScanArguments& a, i64 row, i64 step) {
  return a.reset && a.reset.flag(a.reset.at(row, step));
}

// Where each part of one step begins.
template <class Cell, int kCount>
struct Parts {
  const Array* arrays;
  i64 offsets[kCount];

  PT_INLINE void locate(const Array* parts, i64 row, i64 step, i64 width) {
    arrays = parts;
    for (int i = 0; i < kCount; ++i) offsets[i] = offset_of<Cell>(parts, i, row, step, width);
  }

  PT_INLINE void load(i64 channel, i64 count, Vec* to) const {
#pragma GCC unroll 3
    for (int i = 0; i < kCount; ++i) {
      to[i] = read(array_of<Cell>(arrays, i), offsets[i] + channel, count);
    }
  }

  PT_INLINE void store(i64 channel, i64 count, const Vec* from) const {
#pragma GCC unroll 3
    for (int i = 0; i < kCount; ++i) {
      write(array_of<Cell>(arrays, i), offsets[i] + channel, from[i], count);
    }
  }
};

template <class Cell>
void scan_forward(const ScanArguments* arguments) {
  const ScanArguments& a = *arguments;
  for (const Array& out : a.outputs) prefer_huge_pages(out, a.batch * a.steps * a.width);
  for_each_band(a, [&](i64 row, i64 first, i64 end) {
    Vec states[kBand / kLanes][Cell::kStates];
    const auto state_of = [&](i64 channel) { return states[u64(channel - first) / kLanes]; };
    for (i64 c = first; c < end; c += kLanes) load_state<Cell>(a, row, 0, c, state_of(c));
    for (i64 step = 0; step < a.steps; ++step) {
      for (int i = 0; i < Cell::kStates && step > 0 && step % kScanChunk == 0; ++i) {
        const i64 start = a.saved.at(row, step / kScanChunk - 1, i);
        for (i64 c = first; c < end; c += kLanes)
          write(a.saved, start + c, state_of(c)[i], end - c);
      }
      if (resets(a, row, step)) {
        for (i64 c = first; c < end; c += kLanes) state_of(c)[0] = Vec{};
      }
      Parts<Cell, Cell::kInputs> inputs;
      Parts<Cell, Cell::kOutputs> outputs;
      inputs.locate(a.inputs, row, step, a.width);
      outputs.locate(a.outputs, row, step, a.width);
      for (i64 c = first; c < end; c += kLanes) {
        Vec in[Cell::kInputs], out[Cell::kOutputs];
        inputs.load(c, end - c, in);
        Cell::forward(in, state_of(c), out);
        outputs.store(c, end - c, out);
      }
    }
    for (i64 c = first; c < end && a.final_state; c += kLanes) {
      write(a.final_state, a.final_state.at(row) + c, state_of(c)[0], end - c);
    }
  });
}

template <class Cell>
void scan_backward(const ScanArguments* arguments) {
  const ScanArguments& a = *arguments;
  for (const Array& out : a.input_gradients) {
    prefer_huge_pages(out, a.batch * a.steps * a.width * (Cell::kPacked ? Cell::kInputs : 1));
  }
  for_each_band(a, [&](i64 row, i64 first, i64 end) {
    constexpr int kVectors = kBand / kLanes;
    Vec states[kVectors][Cell::kStates], gradients[kVectors];
    typename Cell::Step steps[kScanChunk][kVectors];
    Parts<Cell, Cell::kInputs> inputs;
    Parts<Cell, Cell::kOutputs> outputs;
    Vec in[Cell::kInputs], out[Cell::kOutputs];
    for (i64 c = first, v = 0; c < end; c += kLanes, ++v) {
      gradients[v] =
          a.final_state ? read(a.final_state, a.final_state.at(row) + c, end - c) : Vec{};
    }
    for (i64 chunk = parts_of(a.steps, kScanChunk) - 1; chunk >= 0; --chunk) {
      const i64 begin = chunk * kScanChunk, count = smaller(kScanChunk, a.steps - begin);
      for (i64 c = first, v = 0; c < end; c += kLanes, ++v) {
        load_state<Cell>(a, row, chunk, c, states[v]);
      }
      for (i64 i = 0; i < count; ++i) {
        const bool cleared = resets(a, row, begin + i);
        inputs.locate(a.inputs, row, begin + i, a.width);
        for (i64 c = first, v = 0; c < end; c += kLanes, ++v) {
          if (cleared) states[v][0] = Vec{};
          inputs.load(c, end - c, in);
          steps[i][v] = Cell::forward(in, states[v], out);
        }
      }
      for (i64 i = count - 1; i >= 0; --i) {
        const bool cleared = resets(a, row, begin + i);
        inputs.locate(a.input_gradients, row, begin + i, a.width);
        outputs.locate(a.outputs, row, begin + i, a.width);
        for (i64 c = first, v = 0; c < end; c += kLanes, ++v) {
          outputs.load(c, end - c, out);
          Cell::backward(steps[i][v], out, gradients[v], in);
          inputs.store(c, end - c, in);
          if (cleared) gradients[v] = Vec{};
        }
      }
    }
    for (i64 c = first, v = 0; c < end && a.state_gradient; c += kLanes, ++v) {
      write(a.state_gradient, a.state_gradient.at(row) + c, gradients[v], end - c);
    }
  });
}

}  // namespace

#define PT_SCAN_KERNELS(Cell)                                  \
  PT_KERNEL(#Cell "_forward", scan_forward<Cell<Vec, false>>); \
  PT_KERNEL(#Cell "_backward", scan_backward<Cell<Vec, false>>)

PT_SCAN_KERNELS(MinGruCell);
PT_SCAN_KERNELS(LinearCell);
PT_SCAN_KERNELS(LogSumCell);
PT_SCAN_KERNELS(LogGatesCell);

}  // namespace pt::PT_ISA
