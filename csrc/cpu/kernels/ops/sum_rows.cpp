// The sum of a kernel's partial results, in order.
#include "ops/sum_rows.h"
#include "cpu/kernels/ops/vectors.h"

namespace pt::PT_ISA {
namespace {

void sum_rows(const SumArguments* a) {
  for (i64 column = 0; column < a->width; column += kLanes) {
    Vec sum = {};
    for (i64 part = 0; part < a->parts; ++part) {
      sum += read(a->partials, a->partials.at(part) + column, a->width - column);
    }
    write(a->total, column, sum, a->width - column);
  }
}

}  // namespace

PT_KERNEL("sum_rows", sum_rows);

}  // namespace pt::PT_ISA
