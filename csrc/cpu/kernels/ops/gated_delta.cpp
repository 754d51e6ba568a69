// The gated delta rule, on a copy of a tile of the state that stays in the first-level cache.
#include <memory>

#include "cpu/kernels/ops/vectors.h"
#include "ops/gated_delta.h"

namespace pt::PT_ISA {
namespace {

// As CPU_COLUMNS in gated_delta.py.
constexpr int kColumns = 32, kVectors = kColumns / kLanes;

struct Tile {
  using Row = Columns<Vec, kVectors>;
  int keys;
  i64 values, number;

  PT_INLINE int rows() const { return keys; }
  PT_INLINE int key(int row) const { return row; }
  PT_INLINE bool holds(int) const { return true; }
  PT_INLINE bool has_first_key() const { return true; }
  PT_INLINE bool has_first_column() const { return true; }
  PT_INLINE float sum_columns(Vec x) const { return sum_lanes(x); }

  template <class T>
  PT_INLINE T sum_keys(T x) const {
    return x;
  }

  PT_INLINE Row load(const Array& array, i64 start) const {
    Row row;
    for (i64 i = 0, c = number * kColumns; i < kVectors; ++i, c += kLanes) {
      row.part[i] = read(array, start + c, values - c);
    }
    return row;
  }

  PT_INLINE void store(const Array& array, i64 start, const Row& row) const {
    for (i64 i = 0, c = number * kColumns; i < kVectors; ++i, c += kLanes) {
      write(array, start + c, row.part[i], values - c);
    }
  }

  // Vectors along K are padded with zeros to whole registers.
  PT_INLINE void load_keys(const Array& array, i64 start, float* to) const {
    for (int i = 0; i < keys; i += kLanes) pt::store(to + i, read(array, start + i, keys - i));
  }

  PT_INLINE float dot_keys(const float* x, const float* y) const {
    Vec sum = {};
    for (int i = 0; i < keys; i += kLanes) sum += pt::load(x + i) * pt::load(y + i);
    return sum_lanes(sum);
  }
};

template <bool kBackward>
void gated_delta(const DeltaArguments* arguments) {
  const DeltaArguments& a = *arguments;
  const i64 keys = a.keys, padded = parts_of(keys, kLanes) * kLanes;
  const i64 length = a.starts ? parts_of(a.steps, a.sequences) : a.steps;
  const i64 grain = rows_per_tile(length * keys * a.values / 4);
  parallel_ranges(a.sequences * a.value_heads, grain, [&](i64 begin, i64 end) {
    const std::unique_ptr<Tile::Row[]> states(
        new Tile::Row[keys * (kBackward ? 2 + kDeltaChunk : 1)]);
    const std::unique_ptr<float[]> vectors(new float[4 * padded]());
    Tile::Row* state = states.get();
    float* q = vectors.get();
    for (i64 item = begin; item < end; ++item) {
      for (i64 number = 0; number * kColumns < a.values; ++number) {
        const Tile tile{int(keys), a.values, number};
        DeltaRule<Tile> rule(a, tile, item / a.value_heads, item % a.value_heads, q, q + padded);
        if (kBackward) {
          rule.backward(state, state + keys, state + 2 * keys, q + 2 * padded, q + 3 * padded);
        } else {
          rule.forward(state);
        }
      }
    }
  });
}

}  // namespace

PT_KERNEL("gated_delta_forward", gated_delta<false>);
PT_KERNEL("gated_delta_backward", gated_delta<true>);

}  // namespace pt::PT_ISA
