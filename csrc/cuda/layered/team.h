// Four warps that hold panels of a product, each 16 rows of every panel, and what they do to them
// afterwards: read and write them whole, and share numbers that belong to columns.
//   PT_HOPPER   whether Hopper's own instructions are used
#pragma once

#include "cuda/layered/norm.h"

namespace pt {

constexpr bool kHopper = PT_HOPPER;
constexpr int kTeamWarps = 4, kTeamThreads = kTeamWarps * kWarp;
constexpr int kBandBytes = kSide * kRowBytes;

// A warp's rows of a panel, as they lie in memory: on their way from there, or to there.
struct Band {
  uint4 parts[4];

  PT_INLINE static Band load(const u8* panel) {
    Band band;
    PT_UNROLL
    for (int i = 0; i < 4; ++i) band.parts[i] = __ldcg(own(panel) + i * kWarp);
    return band;
  }

  PT_INLINE void store(u8* panel) const {
    PT_UNROLL
    for (int i = 0; i < 4; ++i) __stwb(const_cast<uint4*>(own(panel)) + i * kWarp, parts[i]);
  }

 private:
  PT_INLINE static const uint4* own(const u8* panel) {
    return reinterpret_cast<const uint4*>(panel) + warp() % kTeamWarps * 4 * kWarp + lane();
  }
};

// In shared memory: where a warp turns a band into tiles, and tiles into a band.
class Desk {
 public:
  PT_INLINE void put(const Band& band) {
    __syncwarp();
    PT_UNROLL
    for (int i = 0; i < 4; ++i) parts_[i][lane()] = band.parts[i];
    __syncwarp();
  }

  PT_INLINE Tile get(int tile) { return load_8x8s<false>(bytes() + tile_offset<false>(0, tile)); }

  PT_INLINE void set(int tile, Tile x) {
    if constexpr (kHopper) {
      store_8x8s(bytes() + tile_offset<false>(0, tile), x);
    } else {
      const u32 pairs[] = {x.x, x.y, x.z, x.w};
      __syncwarp();
      PT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int offset = octet_offset(lane() / 4 + i % 2 * 8, 2 * tile + i / 2);
        reinterpret_cast<u32*>(bytes() + offset)[lane() % 4] = pairs[i];
      }
    }
  }

  PT_INLINE void send(u8* panel) {
    Band band;
    __syncwarp();
    PT_UNROLL
    for (int i = 0; i < 4; ++i) band.parts[i] = parts_[i][lane()];
    band.store(panel);
    __syncwarp();
  }

  PT_INLINE float* floats() { return reinterpret_cast<float*>(parts_); }

 private:
  PT_INLINE u8* bytes() { return reinterpret_cast<u8*>(parts_); }

  uint4 parts_[4][kWarp];
};

struct TeamShared {
  Desk desks[kTeamWarps][2];
  Slots notes[4 * kPanel / 4];  // a number for each column
};

class ProductTeam {
 public:
  PT_INLINE ProductTeam(TeamShared& shared, int number) : shared_(shared), number_(number) {}

  PT_INLINE static int thread() { return threadIdx.x % kTeamThreads; }
  PT_INLINE static int first_row() { return warp() % kTeamWarps * kSide; }
  PT_INLINE void sync() const { sync_some(1 + number_, kTeamThreads); }
  PT_INLINE Desk& desk(int which = 0) const { return shared_.desks[warp() % kTeamWarps][which]; }

  // Between two `sync`s.
  PT_INLINE void note(int column, float x) const {
    shared_.notes[column / kSide * 4 + column % 8 / 2].at[column % kSide / 8 * 2 + column % 2] = x;
  }
  PT_INLINE Slots notes(int tile) const { return shared_.notes[4 * tile + lane() % 4]; }

  // Calls take(i, the sum) for column thread() + i * kTeamThreads. It uses the desks.
  template <int kPanels, class Take>
  PT_INLINE void finish(const ColumnAdder<kPanels>& adder, const Take& take) const {
    adder.write(desk().floats());
    sync();
    PT_UNROLL
    for (int i = 0; i < (kPanels + 1) / 2; ++i) {
      const int column = thread() + i * kTeamThreads;
      const auto of = [&](int warp) { return shared_.desks[warp][0].floats()[column]; };
      if (column < kPanels * kPanel) take(i, (of(0) + of(1)) + (of(2) + of(3)));
    }
    sync();
  }

 private:
  TeamShared& shared_;
  int number_;
};

}  // namespace pt
