// Rows with small heads, turned so that each lane of a vector holds one of them.
#pragma once

#include <vector>

#include "cpu/kernels/ops/vectors.h"
#include "ops/action_rows.h"

namespace pt::PT_ISA {

// Up to kLanes rows that follow one another along one of the leading dimensions.
struct Strip {
  int dimensions;  // leading ones: 1 or 2
  int along;
  i64 first[2], count;

  PT_INLINE i64 at(const Array& array, i64 column) const {
    return array.at(first[0], first[1]) + column * array.stride[dimensions];
  }

  // Spare lanes are 0.
  PT_INLINE Vec get(const Array& array, i64 column = 0) const {
    const i64 start = at(array, column), step = array.stride[along];
    return step == 1 ? read(array, start, count) : gather(array, start, step, count);
  }

  PT_INLINE void set(const Array& array, Vec x, i64 column = 0) const {
    const i64 start = at(array, column), step = array.stride[along];
    step == 1 ? write(array, start, x, count) : scatter(array, start, step, x, count);
  }

  // True in spare lanes, and without an array.
  PT_INLINE Mask flags(const Array& array, i64 column = 0) const {
    Mask result = Mask{} == 0;
    for (int lane = 0; array && lane < count; ++lane) {
      result[lane] = -array.flag(at(array, column) + lane * array.stride[along]);
    }
    return result;
  }
};

struct ActionLanes {
  explicit ActionLanes(const RuntimeActions& layout)
      : head(layout.logits + layout.continuous),
        actions(layout.heads + layout.continuous),
        legal(layout.logits) {}

  PT_INLINE void read(const Strip& strip, const Array& heads, const Array& masks) {
    for (u64 i = 0; i < head.size(); ++i) head[i] = strip.get(heads, i);
    for (u64 i = 0; i < legal.size(); ++i) legal[i] = strip.flags(masks, i);
  }

  std::vector<Vec> head, actions;
  std::vector<Mask> legal;
};

}  // namespace pt::PT_ISA
