// The gated delta rule: a warp keeps a tile of the state in its registers, so the state is read and
// written once however many steps there are. PT_KEY_LANES of its threads share each column.
//
// Example constants: PT_BACKWARD=0 PT_TYPES=t11222221126000000 PT_KEYS=128
//   PT_KEY_LANES=8 PT_VECTOR=4 PT_THREADS=128
// Example constants: PT_BACKWARD=1 PT_TYPES=t11111111110071111 PT_KEYS=13 PT_KEY_LANES=4
//   PT_VECTOR=1 PT_THREADS=128
#include "cuda/operators.h"
#include "ops/gated_delta.h"

using namespace pt;

constexpr int kColumnLanes = 32 / PT_KEY_LANES, kColumns = kColumnLanes * PT_VECTOR;
constexpr int kRows = (PT_KEYS + PT_KEY_LANES - 1) / PT_KEY_LANES;

struct Tile {
  using Row = Columns<float, PT_VECTOR>;
  i64 values, number;

  static PT_INLINE int key_lane() { return threadIdx.x % 32 / kColumnLanes; }
  PT_INLINE i64 column() const {
    return number * kColumns + threadIdx.x % kColumnLanes * PT_VECTOR;
  }

  PT_INLINE constexpr int rows() const { return kRows; }
  PT_INLINE int key(int row) const { return row * PT_KEY_LANES + key_lane(); }
  PT_INLINE bool holds(int row) const { return PT_KEYS % PT_KEY_LANES == 0 || key(row) < PT_KEYS; }
  PT_INLINE bool has_first_key() const { return key_lane() == 0; }
  PT_INLINE bool has_first_column() const { return threadIdx.x % kColumnLanes == 0; }
  PT_INLINE float sum_columns(float x) const { return across_lanes<1, kColumnLanes>(x, Add{}); }
  PT_INLINE float sum_keys(float x) const { return across_lanes<kColumnLanes, 32>(x, Add{}); }

  PT_INLINE Row sum_keys(Row row) const {
    PT_UNROLL
    for (int i = 0; i < PT_VECTOR; ++i) row.part[i] = sum_keys(row.part[i]);
    return row;
  }

  template <class Element>
  static PT_INLINE Row unpacked(const Element* from) {
    const auto pack = Pack<Element, PT_VECTOR>::load(from);
    Row row;
    PT_UNROLL
    for (int i = 0; i < PT_VECTOR; ++i) row.part[i] = pack[i];
    return row;
  }

  PT_INLINE Row load(const Array& array, i64 start) const {
    if (column() >= values) return {};
    if (array.type == Type::bfloat16) return unpacked(array.as<bf16>(start + column()));
    return unpacked(array.as<float>(start + column()));
  }

  PT_INLINE void store(const Array& array, i64 start, const Row& row) const {
    if (column() >= values) return;
    if (array.type == Type::bfloat16) {
      Pack<bf16, PT_VECTOR>::of(row.part).store(array.as<bf16>(start + column()));
    } else {
      Pack<float, PT_VECTOR>::of(row.part).store(array.as<float>(start + column()));
    }
  }

  PT_INLINE void load_keys(const Array& array, i64 start, float* to) const {
    PT_UNROLL
    for (int r = 0; r < kRows; ++r) to[r] = holds(r) ? array.get(start + key(r)) : 0.0f;
  }

  PT_INLINE float dot_keys(const float* x, const float* y) const {
    float sum = 0.0f;
    PT_UNROLL
    for (int r = 0; r < kRows; ++r) sum += x[r] * y[r];
    return sum_keys(sum);
  }
};

extern "C" __global__ void __launch_bounds__(PT_THREADS) gated_delta(DeltaArguments a) {
  fix_types(a);
  const i64 tiles = parts_of(a.values, kColumns), warp = thread_in_grid() / 32, item = warp / tiles;
  const i64 sequence = item / a.value_heads;
  if (sequence >= a.sequences) return;
  const Tile tile{a.values, warp - item * tiles};
  float q[kRows], k[kRows];
  Tile::Row state[kRows];
  DeltaRule<Tile> rule(a, tile, sequence, item - sequence * a.value_heads, q, k);
#if PT_BACKWARD
  float q_gradient[kRows], k_gradient[kRows];
  Tile::Row gradient[kRows], history[kDeltaChunk * kRows];
  rule.backward(state, gradient, history, q_gradient, k_gradient);
#else
  rule.forward(state);
#endif
}
