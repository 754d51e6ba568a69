// The fused engine's parallel loops.
#pragma once

#include <algorithm>

#include "cpu/threads.h"
#include "matrix.h"

namespace pt::PT_ISA {

// Intel's processors take a hundred cycles over a subnormal number, and saturated gates make many.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(before_ | 0x8040); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(before_); }

 private:
  unsigned before_ = __builtin_ia32_stmxcsr();
#endif
};

// As `parallel_for`, over tiles [first, last).
template <class Body>
PT_INLINE void for_each_tile(i64 first, i64 last, const Body& body) {
  parallel_for(last - first, [&](i64 tile, int worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    body(first + tile, worker);
  });
}

// Calls body(part, first, last) for blocks of `size` among each part's `length(part)` items.
template <class Length, class Body>
PT_INLINE void for_each_block(i64 parts, const Length& length, i64 size, const Body& body) {
  i64 blocks = 0;
  for (i64 part = 0; part < parts; ++part) blocks += divide_up(length(part), size);
  for_each_tile(0, blocks, [&](i64 block, int) {
    i64 part = 0;
    for (; block * size >= length(part); ++part) block -= divide_up(length(part), size);
    body(part, block * size, std::min((block + 1) * size, length(part)));
  });
}

}  // namespace pt::PT_ISA
