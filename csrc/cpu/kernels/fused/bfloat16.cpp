#include "bfloat16.h"

// A compiler with either header has an assembler that knows the instructions.
#if defined(__AVX512F__) && (__has_include(<amxintrin.h>) || __has_include(<amxtileintrin.h>))

#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace pt::PT_ISA {
namespace {

constexpr int kTile = 16;  // rows, columns, and pairs in depth

struct alignas(64) Line {
  Vec pairs;
};

Line* scratch(std::vector<Line>& lines, i64 count) {
  if (i64(lines.size()) < count) lines.resize(count);
  return lines.data();
}

// The first `count` floats, and zeros.
PT_INLINE Vec load_some(const float* from, i64 count) {
  return _mm512_maskz_loadu_ps(__mmask16((1u << std::clamp<i64>(count, 0, kLanes)) - 1), from);
}

PT_INLINE Vec joined(Vec first, Vec second) {
  Vec both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

PT_INLINE Vec plus_pair_products(Vec sums, Vec left, Vec right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}

PT_INLINE Vec interleaved(Vec low, Vec high) {
  const __m512i order = __m512i(Bits(lane_numbers()) * 0x10001u + (u32(kLanes) << 16));
  return Vec(_mm512_permutexvar_epi16(order, __m512i(joined(low, high))));
}

PT_INLINE void transpose_tile(Vec (&rows)[kTile]) {
  const __m512i lower = __m512i(lane_numbers() / 2 + lane_numbers() % 2 * kLanes);
  const __m512i upper = __m512i(Mask(lower) + kLanes / 2);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Vec zipped[kTile];
#pragma GCC unroll 16
    for (int i = 0; i < kTile; ++i) {
      zipped[i] = _mm512_permutex2var_ps(rows[i / 2], i % 2 ? upper : lower, rows[i / 2 + 8]);
    }
    std::copy_n(zipped, kTile, rows);
  }
}

// A factor's lines, as tiles of 16 lines by 16 pairs. A row of a tile is one line or, if
// `by_depth`, one pair of each line. One of the two strides is 1.
void pack_tiles(i64 lines, i64 depth, const float* from, i64 line_stride, i64 depth_stride,
                bool by_depth, Line* to) {
  const bool along = depth_stride == 1;
  for (i64 line = 0; line < lines; line += kTile) {
    for (i64 k = 0; k < depth; k += 2 * kTile, to += kTile) {
      const float* const corner = from + line * line_stride + k * depth_stride;
      Vec rows[kTile];
#pragma GCC unroll 16
      for (int i = 0; i < kTile; ++i) {
        if (along) {
          const float* const own = corner + i * line_stride;
          const i64 count = line + i < lines ? depth - k : 0;
          rows[i] = joined(load_some(own, count), load_some(own + kLanes, count - kLanes));
        } else {
          const auto at = [&](i64 step) {
            return load_some(corner + step * depth_stride, k + step < depth ? lines - line : 0);
          };
          rows[i] = interleaved(at(2 * i), at(2 * i + 1));
        }
      }
      if (along == by_depth) transpose_tile(rows);
      for (int i = 0; i < kTile; ++i) to[i].pairs = rows[i];
    }
  }
}

struct Factors {
  const Line *left, *right;
  i64 depth;  // in pairs, with the padding
};

// AVX-512 BF16: kRows rows of one tile of the left, times kVectors tiles of the right.
template <int kRows, int kVectors>
PT_INLINE void multiply_vectors(Factors f, i64 pairs, float* out, i64 stride, i64 rows, bool add) {
  Vec sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors, vector = i % kVectors;
    sums[row][vector] = add && row < rows ? load(out + row * stride + vector * kLanes) : Vec{};
  }
  for (i64 first = 0; first < pairs; first += kTile) {
    const float* left = reinterpret_cast<const float*>(f.left + first);
    for (i64 k = first; k < std::min(first + kTile, pairs); ++k, ++left) {
      Vec columns[kVectors];
#pragma GCC unroll 3
      for (int i = 0; i < kVectors; ++i) columns[i] = f.right[i * f.depth + k].pairs;
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Vec factor = _mm512_set1_ps(left[row * kTile]);
#pragma GCC unroll 3
        for (int i = 0; i < kVectors; ++i) {
          sums[row][i] = plus_pair_products(sums[row][i], factor, columns[i]);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors, vector = i % kVectors;
    if (row < rows) store(out + row * stride + vector * kLanes, sums[row][vector]);
  }
}

void multiply_by_vectors(Product size, Factors whole, float* out, i64 stride, bool add) {
  constexpr int kRows = 8;
  const i64 pairs = divide_up(size.depth, 2);
  for (i64 column = 0, rest; (rest = divide_up(size.columns - column, kLanes)) > 0;) {
    const i64 vectors = rest == 4 ? 2 : std::min<i64>(rest, 3);
    for (i64 row = 0; row < size.rows; row += kRows) {
      const Factors f{whole.left + row / kTile * whole.depth + row % kTile,
                      whole.right + column / kTile * whole.depth, whole.depth};
      float* const own = out + row * stride + column;
      if (vectors == 3) multiply_vectors<kRows, 3>(f, pairs, own, stride, size.rows - row, add);
      if (vectors == 2) multiply_vectors<kRows, 2>(f, pairs, own, stride, size.rows - row, add);
      if (vectors == 1) multiply_vectors<kRows, 1>(f, pairs, own, stride, size.rows - row, add);
    }
    column += vectors * kLanes;
  }
}

// AMX. Registers 0 to 3 are sums, 4 and 5 are of the left, and 6 and 7 of the right.
template <int kRegister>
PT_INLINE void load_tile(const void* from, i64 stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride_bytes), "n"(kRegister)
               : "memory");
}

// One tile of `out`, which may have fewer rows than the register.
template <int kRegister>
class SumTile {
 public:
  PT_INLINE SumTile(float* out, i64 stride, i64 rows, bool add)
      : out_(out), stride_(stride), rows_(rows) {
    if (!add || rows <= 0) {
      asm volatile("tilezero %%tmm%c0" ::"n"(kRegister));
    } else if (rows >= kTile) {
      load_tile<kRegister>(out, stride * sizeof(float));
    } else {
      Line whole[kTile] = {};
      for (i64 row = 0; row < rows; ++row) whole[row].pairs = load(out + row * stride);
      load_tile<kRegister>(whole, sizeof(Line));
    }
  }

  PT_INLINE void add_product() const {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kRegister), "n"(4 + kRegister / 2),
                 "n"(6 + kRegister % 2));
  }

  PT_INLINE void finish() const {
    if (rows_ >= kTile) return store_to(out_, stride_ * sizeof(float));
    if (rows_ <= 0) return;
    Line whole[kTile];
    store_to(whole, sizeof(Line));
    for (i64 row = 0; row < rows_; ++row) store(out_ + row * stride_, whole[row].pairs);
  }

 private:
  PT_INLINE static void store_to(void* to, i64 stride_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride_bytes), "n"(kRegister)
                 : "memory");
  }

  float* out_;
  i64 stride_, rows_;
};

PT_INLINE void multiply_tiles(Factors f, float* out, i64 stride, i64 rows, bool wide, bool add) {
  const bool tall = rows > kTile;
  float* const lower = out + kTile * stride;
  const SumTile<0> first(out, stride, rows, add);
  const SumTile<1> second(out + kTile, stride, wide ? rows : 0, add);
  const SumTile<2> third(lower, stride, rows - kTile, add);
  const SumTile<3> fourth(lower + kTile, stride, wide ? rows - kTile : 0, add);
  for (i64 k = 0; k < f.depth; k += kTile) {
    load_tile<4>(f.left + k, sizeof(Line));
    load_tile<6>(f.right + k, sizeof(Line));
    first.add_product();
    if (wide) load_tile<7>(f.right + f.depth + k, sizeof(Line)), second.add_product();
    if (tall) load_tile<5>(f.left + f.depth + k, sizeof(Line)), third.add_product();
    if (wide && tall) fourth.add_product();
  }
  first.finish(), second.finish(), third.finish(), fourth.finish();
}

void multiply_by_tiles(Product size, Factors whole, float* out, i64 stride, bool add) {
  // Each time, as another library may have given the registers other shapes.
  static constexpr struct alignas(64) {
    u8 palette = 1, unused[15] = {};
    u16 row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    u8 rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes{};
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
  const auto block = [&](i64 row, i64 column) {
    const Factors f{whole.left + row / kTile * whole.depth,
                    whole.right + column / kTile * whole.depth, whole.depth};
    multiply_tiles(f, out + row * stride + column, stride, size.rows - row,
                   size.columns - column > kTile, add);
  };
  // The larger factor passes through the cache once.
  const i64 outer = std::max(size.rows, size.columns), inner = std::min(size.rows, size.columns);
  for (i64 i = 0; i < outer; i += 2 * kTile) {
    for (i64 j = 0; j < inner; j += 2 * kTile) size.rows > size.columns ? block(i, j) : block(j, i);
  }
  asm volatile("tilerelease");
}

}  // namespace

Arithmetic fastest_arithmetic() {
  constexpr unsigned kAmx = 1u << 22 | 1u << 24, kDotProducts = 1u << 5;
  unsigned extended, later, unused[3];
  __cpuid_count(7, 0, unused[0], unused[1], unused[2], extended);
  __cpuid_count(7, 1, later, unused[0], unused[1], unused[2]);
  if (!(later & kDotProducts)) return Arithmetic::float32;
#ifdef __linux__
  constexpr int kAskPermission = 0x1023, kTileData = 18;
  if ((extended & kAmx) == kAmx && syscall(SYS_arch_prctl, kAskPermission, kTileData) == 0) {
    return Arithmetic::amx;
  }
#endif
  return Arithmetic::avx512_bf16;
}

void pack_pairs(i64 depth, i64 columns, const float* from, i64 depth_stride, i64 column_stride,
                float* pairs) {
  pack_tiles(columns, depth, from, column_stride, depth_stride, true,
             reinterpret_cast<Line*>(pairs));
}

void multiply_pairs(Arithmetic arithmetic, Product size, Left left, Right right, float* out,
                    i64 out_stride, bool add) {
  thread_local std::vector<Line> lefts, rights;
  const i64 depth = pair_depth(size.depth);
  Line* const packed = scratch(lefts, divide_up(size.rows, kTile) * depth);
  pack_tiles(size.rows, size.depth, left.data, left.row_stride, left.depth_stride, false, packed);
  Factors factors{packed, reinterpret_cast<const Line*>(right.data), depth};
  if (!right.in_pairs) {
    Line* const own = scratch(rights, divide_up(size.columns, kTile) * depth);
    pack_tiles(size.columns, size.depth, right.data, 1, right.depth_stride, true, own);
    factors.right = own;
  }
  (arithmetic == Arithmetic::amx ? multiply_by_tiles : multiply_by_vectors)(size, factors, out,
                                                                            out_stride, add);
}

}  // namespace pt::PT_ISA

#else

namespace pt::PT_ISA {

Arithmetic fastest_arithmetic() { return Arithmetic::float32; }
void pack_pairs(i64, i64, const float*, i64, i64, float*) { __builtin_trap(); }
void multiply_pairs(Arithmetic, Product, Left, Right, float*, i64, bool) { __builtin_trap(); }

}  // namespace pt::PT_ISA

#endif
