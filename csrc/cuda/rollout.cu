// What the collectors do to a rollout beside acting. puffer_train/collect/ defines each.
#include "advantages.h"
#include "cuda/kernel.h"
#include "cuda/operators.h"
#include "schema.h"

using namespace pt;

namespace {

template <class Unit>
PT_INLINE void copy_rows(Unit* to, i64 to_stride, const Unit* from, i64 from_stride,
                         const bool* only, i64 rows, i64 width) {
  const i64 row = thread_in_grid() / width, column = thread_in_grid() % width;
  if (row >= rows || (only && !only[row])) return;
  to[row * to_stride + column] = from[row * from_stride + column];
}

// Each of the `chosen` has `lines` lines. The first `width` units of each are taken.
template <class Unit>
PT_INLINE void take_rows(Unit* to, const Unit* from, i64 from_stride, const i64* chosen, i64 lines,
                         i64 width, i64 count) {
  const i64 i = thread_in_grid(), line = i / width;
  if (i < count)
    to[i] = from[(chosen[line / lines] * lines + line % lines) * from_stride + i % width];
}

// One flag for each agent, `stride` apart.
struct Flags {
  bool* data;
  i64 stride;
  PT_INLINE bool& operator[](i64 agent) const { return data[agent * stride]; }
};

}  // namespace

PT_RUN_KERNEL(copy_rows_of_1, u8* to, i64 to_stride, const u8* from, i64 from_stride,
              const bool* only, i64 rows, i64 width) {
  copy_rows(to, to_stride, from, from_stride, only, rows, width);
}

PT_RUN_KERNEL(copy_rows_of_4, u32* to, i64 to_stride, const u32* from, i64 from_stride,
              const bool* only, i64 rows, i64 width) {
  copy_rows(to, to_stride, from, from_stride, only, rows, width);
}

PT_RUN_KERNEL(take_rows_of_1, u8* to, const u8* from, i64 from_stride, const i64* chosen, i64 lines,
              i64 width, i64 count) {
  take_rows(to, from, from_stride, chosen, lines, width, count);
}

PT_RUN_KERNEL(take_rows_of_4, u32* to, const u32* from, i64 from_stride, const i64* chosen,
              i64 lines, i64 width, i64 count) {
  take_rows(to, from, from_stride, chosen, lines, width, count);
}

PT_RUN_KERNEL(fill_words, u32* to, i64 word, i64 count) {
  if (thread_in_grid() < count) to[thread_in_grid()] = u32(word);
}

PT_RUN_KERNEL(advance, i64* counter, i64 steps) { *counter += steps; }

PT_RUN_KERNEL(end_step, Flags ended, Flags was_truncated, Flags terminated, Flags truncated,
              Flags valid, i64 agents) {
  follow_last_kernel();
  const i64 agent = thread_in_grid();
  if (agent >= agents) return;
  was_truncated[agent] = truncated[agent];
  ended[agent] = terminated[agent] || truncated[agent] || !valid[agent];
}

PT_RUN_KERNEL(bootstrap_rollout, RolloutView rollout, const float* following, const bool* truncated,
              const bool* unseen, i64 rows) {
  const i64 i = thread_in_grid();
  if (i >= rows) return;
  if (!rollout.valid[i]) {
    rollout.ended[i] = true;
    rollout.rewards[i] = rollout.values[i] = rollout.next_values[i] = 0.0f;
    return;
  }
  const float final_value = unseen && unseen[i] ? rollout.values[i] : rollout.next_values[i];
  rollout.next_values[i] = bootstrap(rollout.ended[i], truncated[i], final_value, following[i]);
}
