// What the layered kernels do to each weight: sum its gradient's shares, move it, and pack it.
// Muon's products, which come between `look_ahead` and `move_weights`, are layered_product.cu's.
#include "cuda/kernel.h"
#include "cuda/layered/panels.h"
#include "cuda/operators.h"
#include "optimizer.h"
#include "schema.h"

using namespace pt;

constexpr int kThreads = 256, kOwnRows = kPanel * kPanel / kThreads;

// A panel of a packed matrix, or 64 numbers of a vector. puffer_train/engines/layered/packing.py
// lists them, the matrices' first and in the order in which they are packed.
struct Patch {
  i64 offset, stride;  // in the flat parameters
  i64 rows, columns;   // that are no padding
  i64 is_matrix, matrix_rows, matrix_columns;
  i64 tall_panel, turned;  // its place in Muon's copy, which is transposed if the matrix is wide
  i64 first_tile, tile_stride;  // in `Step::tiles`
};

// A thread has one column of a patch, in every fourth row.
struct Element {
  int row, column;
  i64 place;
  bool real;

  PT_INLINE Element(const Patch& patch, int i)
      : row(threadIdx.x / kPanel + i * (kThreads / kPanel)), column(threadIdx.x % kPanel) {
    real = row < patch.rows && column < patch.columns;
    place = patch.offset + row * patch.stride + column;
  }

  PT_INLINE float read(const float* flat) const { return real ? flat[place] : 0.0f; }

  PT_INLINE bf16* in_tall(const Patch& patch, u8* tall) const {
    const Panels own{tall + patch.tall_panel * kPanelBytes, 1};
    return patch.turned ? own.element(column, row) : own.element(row, column);
  }
};

// Where a patch's shares lie.
struct Shares {
  const u8* first;
  i64 count, bytes_apart;
};

// Where one number's parts lie, and its place in the gradient or, if negative, in the statistics.
struct Parts {
  const float* first;
  i64 count, place;
};

constexpr int kSummedRows = 8, kOctets = kSummedRows * kPanel / 8, kSummers = kThreads / kOctets;

// A block for each number, and then one for every eight rows of a patch.
PT_RUN_KERNEL_WITH(__launch_bounds__(kThreads), sum_gradient, const Patch* patches,
                   const Shares* shares, const Parts* numbers, i64 number_count, float* gradient,
                   float* statistics) {
  if (blockIdx.x < number_count) {
    const Parts own = numbers[blockIdx.x];
    follow_last_kernel();
    const float part = sum_column<8>(own.first, 1, threadIdx.x, kThreads, own.count);
    const float total = Team<kThreads>::sum(part);
    if (threadIdx.x == 0) *(own.place < 0 ? statistics + ~own.place : gradient + own.place) = total;
    return;
  }
  const int block = blockIdx.x - int(number_count), top = block % 8 * kSummedRows;
  const Patch patch = patches[block / 8];
  const Shares own = shares[block / 8];
  follow_last_kernel();
  if (top >= patch.rows) return;
  const int octet = threadIdx.x % kOctets, summer = threadIdx.x / kOctets;
  const u8* const first = own.first + octet_offset(top + octet / 8, octet % 8);
  constexpr int kInFlight = 8;
  Sums sums;
  for (int begin = summer; begin < own.count; begin += kInFlight * kSummers) {
    Tile loaded[kInFlight] = {};
    PT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int share = begin + i * kSummers;
      if (share < own.count) {
        loaded[i] = __ldcg(reinterpret_cast<const Tile*>(first + share * own.bytes_apart));
      }
    }
    PT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Sums x = widened(loaded[i]);
      PT_UNROLL
      for (int e = 0; e < kOwn; ++e) sums[e] += x[e];
    }
  }
  __shared__ Sums totals[kSummers][kOctets];
  totals[summer][octet] = sums;
  __syncthreads();
  for (int i = threadIdx.x; i < kSummedRows * kPanel; i += kThreads) {
    float total = 0;
    PT_UNROLL
    for (int from = 0; from < kSummers; ++from) total += totals[from][i / 8][i % 8];
    const int row = top + i / kPanel, column = i % kPanel;
    if (row < patch.rows && column < patch.columns) {
      gradient[patch.offset + row * patch.stride + column] = total;
    }
  }
}

enum Method { kMuon, kAdam, kPackOnly };

struct Step {
  const Patch* patches;
  i64 method;
  float* parameters;
  u8* packed;
  StoredTile* tiles;  // null, or a copy for fused/streaming_actor.h
  const float* gradient;
  float *first_moment, *second_moment;
  i64* updates;
  const Settings* settings;
  i64 count;       // of parameters
  float* squares;  // of the gradient, in parts
  i64 parts;
  u8* tall;  // Muon's copy, before or after its products
  float* tall_squares;
};

PT_RUN_KERNEL_WITH(__launch_bounds__(kThreads), measure_gradient, Step a) {
  follow_last_kernel();
  constexpr int kInFlight = 16;
  const i64 apart = i64(gridDim.x) * kThreads;
  float squares = 0;
  for (i64 first = thread_in_grid(); first < a.count; first += kInFlight * apart) {
    float x[kInFlight];
    PT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      x[i] = first + i * apart < a.count ? a.gradient[first + i * apart] : 0.0f;
    }
    PT_UNROLL
    for (float one : x) squares += one * one;
  }
  squares = Team<kThreads>::sum(squares);
  if (threadIdx.x == 0) a.squares[blockIdx.x] = squares;
  if (thread_in_grid() == 0) ++*a.updates;
}

PT_INLINE float gradient_clip(const Step& a) {
  const float squares =
      Team<kThreads>::sum(sum_column<4>(a.squares, 1, threadIdx.x, kThreads, a.parts));
  return clip_factor(squares, a.settings->max_grad_norm);
}

// A block for each patch of a matrix.
PT_RUN_KERNEL_WITH(__launch_bounds__(kThreads), look_ahead, Step a) {
  const Patch patch = a.patches[blockIdx.x];
  follow_last_kernel();
  float gradient[kOwnRows], moment[kOwnRows], squares = 0;
  PT_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    const Element e(patch, i);
    gradient[i] = e.read(a.gradient), moment[i] = e.read(a.first_moment);
  }
  const float clip = gradient_clip(a), momentum = a.settings->momentum;
  PT_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    const Element e(patch, i);
    const float ahead = muon_lookahead(clip * gradient[i], momentum, moment[i]);
    squares += ahead * ahead;
    if (e.real) a.first_moment[e.place] = moment[i];
    store_one(e.in_tall(patch, a.tall), ahead);
  }
  squares = Team<kThreads>::sum(squares);
  if (threadIdx.x == 0) a.tall_squares[blockIdx.x] = squares;
}

PT_INLINE void move_by_adam(const Step& a, const Patch& patch, float (&weights)[kOwnRows]) {
  float gradient[kOwnRows], first[kOwnRows], second[kOwnRows];
  PT_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    const Element e(patch, i);
    gradient[i] = e.read(a.gradient);
    first[i] = e.read(a.first_moment), second[i] = e.read(a.second_moment);
  }
  const float clip = gradient_clip(a);
  const float rate = patch.is_matrix ? a.settings->learning_rate : a.settings->vector_learning_rate;
  const Adam adam(a.settings->momentum, *a.updates);
  PT_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    const Element e(patch, i);
    if (!e.real) continue;
    weights[i] -= rate * adam.direction(clip * gradient[i], first[i], second[i]);
    a.first_moment[e.place] = first[i], a.second_moment[e.place] = second[i];
  }
}

// In the order of `StoredTile`.
PT_INLINE bf16* in_tiles(const Patch& patch, const Element& e, StoredTile* tiles) {
  StoredTile& tile = tiles[patch.first_tile + e.row / kSide * patch.tile_stride + e.column / kSide];
  const int element = element_at(e.row / 8 % 2, e.column / 8 % 2 * 2 + e.column % 2);
  return reinterpret_cast<bf16*>(tile.lanes + e.row % 8 * 4 + e.column % 8 / 2) + element;
}

// A block for each patch.
PT_RUN_KERNEL_WITH(__launch_bounds__(kThreads), move_weights, Step a) {
  const Patch patch = a.patches[blockIdx.x];
  follow_last_kernel();
  float weights[kOwnRows];
  PT_UNROLL
  for (int i = 0; i < kOwnRows; ++i) weights[i] = Element(patch, i).read(a.parameters);
  if (a.method == kMuon && patch.is_matrix) {
    const float rate =
        a.settings->learning_rate * muon_gain(patch.matrix_rows, patch.matrix_columns);
    PT_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      weights[i] -= rate * load_one(Element(patch, i).in_tall(patch, a.tall));
    }
  } else if (a.method != kPackOnly) {
    move_by_adam(a, patch, weights);
  }
  const Panels packed{a.packed + i64(blockIdx.x) * kPanelBytes, 1};
  PT_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    const Element e(patch, i);
    if (!e.real) continue;
    if (a.method != kPackOnly) a.parameters[e.place] = weights[i];
    if (patch.is_matrix) store_one(packed.element(e.row, e.column), weights[i]);
    if (patch.is_matrix && a.tiles) store_one(in_tiles(patch, e, a.tiles), weights[i]);
  }
}
