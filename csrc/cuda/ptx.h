// The instructions that C++ cannot say. tests/emulator/cuda/ptx.h does the same on a CPU.
#pragma once

#include "portable.h"

namespace pt {

// The block's dynamic shared memory.
PT_INLINE u8* dynamic_shared() {
  extern __shared__ __align__(128) u8 dynamic_bytes[];
  return dynamic_bytes;
}

// A kernel that is launched `early` may start while the last one runs. It awaits that one before it
// touches what that one does, and in any case before it ends. It may then admit the next.
PT_INLINE void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

PT_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

PT_INLINE void follow_last_kernel() {
  await_last_kernel();
  admit_next_kernel();
}

// Two floats rounded to nearest, the first in the low half.
PT_INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

PT_INLINE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

PT_INLINE float widen_f16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

PT_INLINE u32 square_bf16_pair(u32 pair) {
  asm("fma.rn.bf16x2 %0, %0, %0, %1;" : "+r"(pair) : "r"(0x80008000u));
  return pair;
}

// Barrier `number` (1 to 15), for that many of the block's threads.
PT_INLINE void sync_some(int number, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

PT_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts a copy of 4 or 16 bytes from global to shared memory. It holds no register meanwhile.
template <int kBytes>
PT_INLINE void start_copy(void* to, const void* from) {
  const u32 address = u32(__cvta_generic_to_shared(to));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
  }
}

PT_INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest kPending of this thread's groups.
template <int kPending>
PT_INLINE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Of memory that the kernel does not write. Volatile, so that the load stays inside its loop
// instead of holding registers throughout.
PT_INLINE uint4 load_through_l1(const uint4* address) {
  uint4 x;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(address));
  return x;
}

// The same, for more than L1 can hold.
PT_INLINE uint4 load_past_l1(const uint4* address) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(address));
  return x;
}

// The warp's matrix instructions. Of an 8 x 8 bfloat16 matrix, lane i holds row i / 4, columns
// 2 (i % 4) and the next.

// sums (16 x 8) += a (16 x 16) times the transpose of b (8 x 16).
PT_INLINE void mma_16x8x16(float* sums, uint4 a, u32 b_left, u32 b_right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_left), "r"(b_right));
}

PT_INLINE u32 transpose_8x8(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four matrices from shared memory. Lane i names row i % 8 of matrix i / 8.
template <bool kTransposed>
PT_INLINE uint4 load_8x8s(const void* row) {
  const u32 address = u32(__cvta_generic_to_shared(row));
  uint4 x;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address)
                 : "memory");
  }
  return x;
}

// Its inverse, on Hopper.
PT_INLINE void store_8x8s(void* row, uint4 x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   u32(__cvta_generic_to_shared(row))),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}

// Hopper's matrix instructions, which four warps issue together and which run while they go on.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasGroupMma = true;
#else
constexpr bool kHasGroupMma = false;
#endif

// Names the 8 x 8 blocks that start `offset` bytes after `first`, in shared memory.
PT_INLINE u64 describe_blocks(const void* first, u32 line_bytes, u32 depth_bytes, u32 offset) {
  const u32 start = u32(__cvta_generic_to_shared(first)) / 16 % (1 << 14);
  u64 descriptor;  // volatile, or a loop would hold every one of its descriptors in registers
  asm volatile("mov.b64 %0, {%1, %2};"
               : "=l"(descriptor)
               : "r"(start + (depth_bytes / 16 << 16) + offset / 16), "r"(line_bytes / 16));
  return descriptor;
}

// The same for panels of 64 x 64 that lie one after another: see layered/panels.h.
PT_INLINE u64 describe_panels(u32 first, u32 offset) {
  constexpr u32 kPanelBytes = 8192, kEightRowBytes = 1024, kSwizzled = 1u << 30;
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(first / 16 % (1 << 14) + (kPanelBytes / 16 << 16) + offset / 16),
        "r"(kEightRowBytes / 16 | kSwizzled));
  return descriptor;
}

// After writing shared memory that `group_mma` will read, and before the barrier.
PT_INLINE void show_to_group_mma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
PT_INLINE void open_mma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
PT_INLINE void close_mma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
PT_INLINE void await_mma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler moves no use of x past this point, either way.
PT_INLINE void pin_register(float& x) { asm volatile("" : "+f"(x)::"memory"); }

PT_INLINE void pin_registers(uint4& x) {
  asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory");
}

// Starts sums (64 x 16 kTiles, a warp having 16 rows) = left (64 x 16) times the transpose of
// right, plus the old sums if it `adds`. kAcross says that a factor's blocks are transposed.
template <int kTiles, bool kLeftAcross, bool kRightAcross, class Sums>
PT_INLINE void group_mma(Sums* sums, u64 left, u64 right, bool adds) {
#define PT_TILE(i)                                                                          \
  "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3]), "+f"(sums[i][4]), \
      "+f"(sums[i][5]), "+f"(sums[i][6]), "+f"(sums[i][7])
#define PT_GROUP_MMA(columns, operands, flag, ...)                                             \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " flag                                     \
               ", 0; "                                                                         \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 " operands ";}" \
               : __VA_ARGS__                                                                   \
               : "l"(left), "l"(right), "n"(int(kLeftAcross)), "n"(int(kRightAcross)),         \
                 "r"(int(adds)))
#define PT_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PT_FIRST_16 PT_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PT_FIRST_32 \
  PT_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PT_FIRST_64                                                                         \
  PT_FIRST_32                                                                               \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PT_FIRST_128                                                                         \
  PT_FIRST_64                                                                                \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "  \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, "    \
  "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PT_FOUR_TILES(i) PT_TILE(i), PT_TILE(i + 1), PT_TILE(i + 2), PT_TILE(i + 3)
  if constexpr (kTiles == 1) {
    PT_GROUP_MMA(16, "{" PT_FIRST_8 "}, %8, %9, adds, 1, 1, %10, %11", "%12", PT_TILE(0));
  } else if constexpr (kTiles == 2) {
    PT_GROUP_MMA(32, "{" PT_FIRST_16 "}, %16, %17, adds, 1, 1, %18, %19", "%20", PT_TILE(0),
                 PT_TILE(1));
  } else if constexpr (kTiles == 4) {
    PT_GROUP_MMA(64, "{" PT_FIRST_32 "}, %32, %33, adds, 1, 1, %34, %35", "%36", PT_FOUR_TILES(0));
  } else if constexpr (kTiles == 8) {
    PT_GROUP_MMA(128, "{" PT_FIRST_64 "}, %64, %65, adds, 1, 1, %66, %67", "%68", PT_FOUR_TILES(0),
                 PT_FOUR_TILES(4));
  } else {
    static_assert(kTiles == 16);
    PT_GROUP_MMA(256, "{" PT_FIRST_128 "}, %128, %129, adds, 1, 1, %130, %131", "%132",
                 PT_FOUR_TILES(0), PT_FOUR_TILES(4), PT_FOUR_TILES(8), PT_FOUR_TILES(12));
  }
}

}  // namespace pt
