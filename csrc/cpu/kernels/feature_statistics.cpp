// What the observation scaler needs of a rollout's features, each in one pass over them.
#include <algorithm>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pt::PT_ISA {
namespace {

constexpr i64 kMostTiles = 32, kTileNumbers = 1 << 15;
constexpr i64 kBlockRows = 32;  // are read column by column, so they should fit the first cache

// Calls `add(first, last, sums)` for blocks of rows, and gives each tile's `size` sums.
template <class T, class Add>
std::vector<std::vector<T>> sum_in_tiles(i64 rows, i64 columns, i64 size, Add add) {
  const i64 tiles = std::clamp<i64>(rows * columns / kTileNumbers, 1, kMostTiles);
  std::vector<std::vector<T>> sums(tiles, std::vector<T>(size));
  parallel_for(tiles, [&](i64 tile, int) {
    const i64 end = rows * (tile + 1) / tiles;
    for (i64 row = rows * tile / tiles; row < end; row += kBlockRows) {
      add(row, std::min(row + kBlockRows, end), sums[tile].data());
    }
  });
  return sums;
}

void largest_magnitudes(const float* x, i64 rows, i64 columns, float* out) {
  // Compared as integers, which orders magnitudes as floats would and keeps a NaN.
  const auto add = [=](i64 first, i64 last, u32* largest) {
    for (i64 row = first; row < last; ++row) {
      for (i64 i = 0; i < columns; ++i) {
        largest[i] = std::max(largest[i], float_bits(x[row * columns + i]) & 0x7fffffffu);
      }
    }
  };
  const auto tiles = sum_in_tiles<u32>(rows, columns, columns, add);
  for (i64 i = 0; i < columns; ++i) {
    u32 largest = 0;
    for (const auto& tile : tiles) largest = std::max(largest, tile[i]);
    out[i] = bits_float(largest);
  }
}

constexpr int kWideLanes = kLanes / 2, kZones = 3, kPowers = 3;
using Wide = double __attribute__((vector_size(sizeof(Vec))));

// Spare lanes repeat the last column.
template <class T>
PT_INLINE Wide widened(const T* from, i64 count) {
  Wide wide = {};
  if (count >= kWideLanes) {
    for (int lane = 0; lane < kWideLanes; ++lane) wide[lane] = from[lane];
  } else {
    for (int lane = 0; lane < kWideLanes; ++lane) wide[lane] = from[std::min<i64>(lane, count - 1)];
  }
  return wide;
}

// `out` is (zone, power, column): the count, sum and sum of squares of the valid values that lie
// below `low`, between the two, and above `high`.
void zone_moments(const float* x, const bool* valid, i64 rows, i64 columns, const double* low,
                  const double* high, double* out) {
  const auto add = [=](i64 first, i64 last, double* totals) {
    for (i64 column = 0; column < columns; column += kWideLanes) {
      const i64 count = std::min<i64>(columns - column, kWideLanes);
      const Wide from = widened(low + column, count), to = widened(high + column, count);
      Wide sums[kZones * kPowers] = {};
      for (i64 row = first; row < last; ++row) {
        if (valid && !valid[row]) continue;
        const Wide value = widened(x + row * columns + column, count);
        const Wide powers[] = {Wide{} + 1, value, value * value};
        const auto below = value<from, above = value> to;
        for (int power = 0; power < kPowers; ++power) {
          sums[power] += below ? powers[power] : Wide{};
          sums[kPowers + power] += below | above ? Wide{} : powers[power];
          sums[2 * kPowers + power] += above ? powers[power] : Wide{};
        }
      }
      for (int i = 0; i < kZones * kPowers; ++i) {
        for (int lane = 0; lane < count; ++lane)
          totals[i * columns + column + lane] += sums[i][lane];
      }
    }
  };
  const i64 size = kZones * kPowers * columns;
  std::fill_n(out, size, 0.0);
  for (const auto& tile : sum_in_tiles<double>(rows, columns, size, add)) {
    for (i64 i = 0; i < size; ++i) out[i] += tile[i];
  }
}

}  // namespace

PT_KERNEL("largest_magnitudes", largest_magnitudes);
PT_KERNEL("zone_moments", zone_moments);

}  // namespace pt::PT_ISA
