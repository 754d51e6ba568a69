// The conversions of simd.h over whole arrays, for tests to reach on each instruction set.
#include "cpu/kernel.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pt::PT_ISA {
namespace {

template <class From, class To>
void convert(const From* from, To* to, i64 count) {
  parallel_ranges(count, 1000, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; i += kLanes) {
      store(to + i, load(from + i, end - i), end - i);
    }
  });
}

int lanes() { return kLanes; }

}  // namespace

PT_KERNEL("simd_lanes", lanes);
PT_KERNEL("simd_from_bfloat16", convert<bf16, float>);
PT_KERNEL("simd_to_bfloat16", convert<float, bf16>);
PT_KERNEL("simd_from_float16", convert<f16, float>);
PT_KERNEL("simd_to_float16", convert<float, f16>);

}  // namespace pt::PT_ISA
