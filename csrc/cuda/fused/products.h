// Matrices in shared memory, and their products. Hopper's tensor cores read them there, for four
// warps at a time and while those go on; on other GPUs each warp loads tiles and multiplies them.
#pragma once

#include "cuda/fused/tiles.h"

namespace pt {

// A matrix as one side of a product: lines of kDepth tiles, which the product sums along. It is
// made of 8 x 8 blocks, so many bytes apart. kAcross says that a line is a column of its blocks.
template <int kDepthTiles, int kLineBytes, int kDepthBytes, bool kAcrossBlocks>
struct Factor {
  static constexpr int kDepth = kDepthTiles;
  static constexpr bool kAcross = kAcrossBlocks;
  const u8* first;

  PT_INLINE Factor from(int line) const { return {first + offset(line, 0)}; }

  // The same tile, but each side of `multiply_add` wants its registers in another order.
  PT_INLINE Tile left(int line, int k) const { return load(line, k, lane() / 8 % 2, lane() / 16); }
  PT_INLINE Tile right(int line, int k) const {
    const Tile x = load(line, k, lane() / 16, lane() / 8 % 2);
    return {x.x, x.z, x.y, x.w};
  }

  PT_INLINE u64 descriptor(int line, int k) const {
    return describe_blocks(first, kLineBytes, kDepthBytes, offset(line, k));
  }

 private:
  PT_INLINE static int offset(int line, int k) { return 2 * (line * kLineBytes + k * kDepthBytes); }
  PT_INLINE Tile load(int line, int k, int line_block, int depth_block) const {
    const int own = line_block * kLineBytes + depth_block * kDepthBytes + lane() % 8 * 16;
    return load_8x8s<kAcross>(first + own + offset(line, k));
  }
};

// In shared memory, or on its way there: only there can it be loaded from. No access to a tile
// finds a bank conflict, and with kPadded nor does one along a row of elements.
template <int kRows, int kColumns, bool kPadded = false>
struct alignas(16) SharedMatrix {
  static constexpr int kBlockBytes = 128, kColumnBytes = 2 * kRows * kBlockBytes + 16 * kPadded;
  u32 pairs[2 * kColumns][kColumnBytes / 4];

  PT_INLINE auto rows() const {
    return Factor<kColumns, kBlockBytes, kColumnBytes, false>{bytes()};
  }
  PT_INLINE auto columns() const { return Factor<kRows, kColumnBytes, kBlockBytes, true>{bytes()}; }

  PT_INLINE Tile load(int row, int column) const { return rows().left(row, column); }
  PT_INLINE void store(int row, int column, Tile x) {
    const u32 own[] = {x.x, x.y, x.z, x.w};
    PT_UNROLL
    for (int i = 0; i < 4; ++i) {
      pairs[2 * column + i / 2][(2 * row + i % 2) * kWarp + lane()] = own[i];
    }
  }

  PT_INLINE bf16* element(u32 row, u32 column) {
    return reinterpret_cast<bf16*>(pairs[column / 8]) + row * 8 + column % 8;
  }

 private:
  PT_INLINE const u8* bytes() const { return reinterpret_cast<const u8*>(pairs); }
};

// A factor that is 1 throughout. A team fills it and synchronises.
struct alignas(16) SharedOnes {
  u32 pairs[kWarp];

  PT_INLINE void fill() {
    if (warp() == 0) pairs[lane()] = kPairOfOnes;
  }
  template <int kDepth>
  PT_INLINE auto rows() const {
    return Factor<kDepth, 0, 0, false>{reinterpret_cast<const u8*>(pairs)};
  }
};

// The block's barrier between writing matrices and multiplying them.
PT_INLINE void sync_for_products() {
  if constexpr (kHasGroupMma) show_to_group_mma();
  __syncthreads();
}

// A warp's tiles of `left` times the transpose of `right`. The rows are dealt out to kTeamWarps
// warps, which all make the same calls. Nothing touches the sums between `start` and `finish`.
template <int kRows, int kColumns, int kTeamWarps>
struct Product {
  Sums at[kRows][kColumns];

  // `row` is the warp's first. Without kAdds, the sums must be 0.
  template <bool kAdds = false, class Left, class Right>
  PT_INLINE void start(Left left, int row, Right right) {
    static_assert(Left::kDepth == Right::kDepth);
    if constexpr (kGrouped) {
      if (kAdds) pin();
      open_mma_group();
      PT_UNROLL
      for (int k = 0; k < Left::kDepth; ++k) {
        PT_UNROLL
        for (int i = 0; i < kRows; ++i) {
          start_row<0>(at[i], left.from(row / 4 * 4), i * kTeamWarps, right, k, kAdds || k > 0);
        }
      }
      close_mma_group();
    } else {
      PT_UNROLL
      for (int k = 0; k < Left::kDepth; ++k) {
        Tile lefts[kRows];
        PT_UNROLL
        for (int i = 0; i < kRows; ++i) lefts[i] = left.from(row).left(i * kTeamWarps, k);
        PT_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          const Tile tile = right.right(column, k);
          PT_UNROLL
          for (int i = 0; i < kRows; ++i) multiply_add(at[i][column], lefts[i], tile);
        }
      }
    }
  }

  // kLater products have been started since, and may go on.
  template <int kLater = 0>
  PT_INLINE void finish() {
    if constexpr (kGrouped) {
      await_mma_groups<kLater>();
      pin();
    }
  }

 private:
  static constexpr bool kGrouped = kHasGroupMma && kTeamWarps % 4 == 0;

  template <int kFirst, class Left, class Right>
  PT_INLINE static void start_row(Sums* sums, Left left, int row, Right right, int k, bool adds) {
    constexpr int kRest = kColumns - kFirst, kSpan = kRest >= 4 ? 4 : kRest >= 2 ? 2 : 1;
    group_mma<kSpan, Left::kAcross, Right::kAcross>(sums + kFirst, left.descriptor(row, k),
                                                    right.descriptor(kFirst, k), adds);
    if constexpr (kSpan < kRest) start_row<kFirst + kSpan>(sums, left, row, right, k, adds);
  }

  PT_INLINE void pin() {
    PT_UNROLL
    for (int i = 0; i < kRows * kColumns * kOwn; ++i) {
      pin_register(at[i / kOwn / kColumns][i / kOwn % kColumns][i % kOwn]);
    }
  }
};

}  // namespace pt
