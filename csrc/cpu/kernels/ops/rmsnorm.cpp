// RMSNorm. A part is a fixed range of rows, so the thread count does not change a sum.
#include <vector>

#include "cpu/kernels/ops/vectors.h"
#include "ops/rmsnorm.h"

namespace pt::PT_ISA {
namespace {

constexpr int kAhead = 512;  // elements

PT_INLINE Vec weighted(const NormArguments& a, Vec x, i64 column) {
  return a.weight ? x * read(a.weight, column, a.width - column) : x;
}

// So little arithmetic is done that the types are worth fixing when compiling.
template <class Element>
void normalize(const NormArguments& a, const float* weight, i64 begin, i64 end) {
  const i64 width = a.width, whole = width / (2 * kLanes) * (2 * kLanes);
  const float per_element = 1.0f / float(width), eps = a.eps;
  for (i64 row = begin; row < end; ++row) {
    const Element* x = a.x.as<Element>(a.x.at(row));
    Element* out = a.out.as<Element>(a.out.at(row));
    Vec even = {}, odd = {};
    for (i64 c = 0; c < whole; c += 2 * kLanes) {
      // The sum and the root would otherwise hold up the next rows' loads.
      __builtin_prefetch(x + c + kAhead);
      __builtin_prefetch(out + c + kAhead);
      const Vec first = load(x + c), second = load(x + c + kLanes);
      even += first * first;
      odd += second * second;
    }
    for (i64 c = whole; c < width; c += kLanes) {
      const Vec rest = load(x + c, width - c);
      even += rest * rest;
    }
    const float scale = rms_scale(sum_lanes(even + odd), per_element, eps);
    for (i64 c = 0; c < whole; c += kLanes) {
      const Vec normed = load(x + c) * scale;
      store(out + c, weight ? normed * load(weight + c) : normed);
    }
    for (i64 c = whole; c < width; c += kLanes) {
      const Vec normed = load(x + c, width - c) * scale;
      store(out + c, weight ? normed * load(weight + c, width - c) : normed, width - c);
    }
  }
}

void rmsnorm_forward(const NormArguments* arguments) {
  const NormArguments& a = *arguments;
  prefer_huge_pages(a.out, a.rows * a.width);
  std::vector<float> weights(a.weight ? a.width : 0);
  for (u64 c = 0; c < weights.size(); ++c) weights[c] = a.weight.get(c);
  const auto body = a.x.type == Type::float32 ? normalize<float> : normalize<bf16>;
  parallel_ranges(a.rows, rows_per_tile(a.width), [&](i64 begin, i64 end) {
    body(a, a.weight ? weights.data() : nullptr, begin, end);
  });
}

void rmsnorm_backward(const NormArguments* arguments) {
  prefer_huge_pages(arguments->x_gradient, arguments->rows * arguments->width);
  const i64 grain = parts_of(arguments->rows, arguments->parts);
  parallel_for(arguments->parts, [&](i64 part, int) {
    const NormArguments& a = *arguments;
    const i64 width = a.width, partial = a.weight_partials.at(part);
    for (i64 c = 0; c < width && a.weight_partials; ++c) a.weight_partials.set(partial + c, 0.0f);
    for (i64 row = part * grain; row < smaller((part + 1) * grain, a.rows); ++row) {
      const i64 from = a.x.at(row), upstream = a.out.at(row), to = a.x_gradient.at(row);
      Vec squares = {}, products = {};
      for (i64 c = 0; c < width; c += kLanes) {
        const Vec x = read(a.x, from + c, width - c);
        squares += x * x;
        products += x * weighted(a, read(a.out, upstream + c, width - c), c);
      }
      const float scale = rms_scale(sum_lanes(squares), 1.0f / float(width), a.eps);
      const float mean_product = sum_lanes(products) / float(width);
      for (i64 c = 0; c < width; c += kLanes) {
        const i64 count = width - c;
        const Vec x = read(a.x, from + c, count), out = read(a.out, upstream + c, count);
        write(a.x_gradient, to + c, rmsnorm_gradient(x, weighted(a, out, c), scale, mean_product),
              count);
        if (!a.weight_partials) continue;
        const Vec sum = read(a.weight_partials, partial + c, count) + out * x * scale;
        write(a.weight_partials, partial + c, sum, count);
      }
    }
  });
}

}  // namespace

PT_KERNEL("rmsnorm_forward", rmsnorm_forward);
PT_KERNEL("rmsnorm_backward", rmsnorm_backward);

}  // namespace pt::PT_ISA
