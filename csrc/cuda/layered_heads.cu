// What comes after the decoder, which has left a float32 row for each token: its head, then its
// value. A thread takes a token, or with PT_BATCH a warp does: see action_layout.h.
//   PT_MASKED   whether actions have masks
// Example constants: PT_LAYOUT=0,3 PT_BATCH=0 PT_MASKED=0
// Example constants: PT_LAYOUT=2,100,3 PT_BATCH=4 PT_MASKED=1
#include "cuda/action_layout.h"
#include "cuda/kernel.h"
#include "cuda/layered/tokens.h"
#include "game/contract.h"

using namespace pt;

constexpr int kOutputs = kHeadSize + 1, kNumbers = kStatistics + Layout::continuous;
constexpr int kTokenThreads = PT_BATCH ? kWarp : 1;

// One row, as the operators' functions take it.
PT_INLINE Array floats(const float* row) {
  return {const_cast<float*>(row), Type::float32, {1, 1, 1}};
}

PT_INLINE Array flags([[maybe_unused]] const bool* row) {
  return {const_cast<bool*>(row), PT_MASKED ? Type::flag : Type::absent, {1, 1, 1}};
}

PT_INLINE NarrowRow narrow_row(const float* head, const bool* masks) {
  NarrowRow row;
  row.read({floats(head), 0, 1}, {flags(masks), 0, 1});
  return row;
}

struct Decisions {
  Tokens tokens;
  const float *heads, *log_std;
  Rows<float> values;
  // With null `actions`, only `values` is written.
  Rows<float> actions, logprobs;
  Rows<const bool> masks;
  const i64* step;  // already advanced
  u64 seed;
  i64 first_agent, greedy;
};

PT_RUN_KERNEL(layered_sample, Decisions a) {
  follow_last_kernel();
  const i64 token = thread_in_grid() / kTokenThreads;
  if (token >= a.tokens.count()) return;
  const i64 agent = a.tokens.agent_of(int(token));
  const float* const head = a.heads + token * kOutputs;
  if (!a.actions.data) {
    if (threadIdx.x % kTokenThreads == 0) *a.values[agent] = head[kHeadSize];
    return;
  }
#if PT_BATCH
  SampleArguments row{floats(head),           floats(head + kHeadSize), floats(a.log_std),
                      flags(a.masks[agent]),  floats(a.actions[agent]), floats(a.logprobs[agent]),
                      floats(a.values[agent])};
  row.seed = a.seed, row.first_row = a.first_agent + agent, row.greedy = a.greedy;
  sample_wide_row<Warp>(row, looped_layout(), 0, *a.step - 1);
#else
  const NarrowRow row = narrow_row(head, a.masks[agent]);
  const RowUniforms uniforms(a.seed, a.first_agent + agent, *a.step - 1);
  *a.values[agent] = head[kHeadSize];
  *a.logprobs[agent] = sample_row(narrow_layout(), row.head, row.legal, a.log_std, uniforms,
                                  a.greedy, a.actions[agent]);
#endif
}

struct Loss {
  Tokens tokens;
  RolloutView rollout;
  MinibatchView batch;
  const Settings* settings;
  const float* log_std;
  float* heads;
  Panels gradient;            // of the heads, with a row for each token
  float* numbers;             // (kNumbers, warps): the statistics, then the gradient of log_std
  Softmax<float>* softmaxes;  // (tokens, heads), with PT_BATCH
};

// The gradient replaces the head, once every lane has read what it needs.
struct OverwritingWarp : Warp {
  static PT_INLINE void store(const Array& array, i64 offset, float x, int count) {
    __syncwarp();
    Warp::store(array, offset, x, count);
  }
};

// From `first` on, every `step` columns.
template <class Row>
PT_INLINE void store_octets(const Loss& a, u32 token, const Row& row, int first, int step) {
  PT_UNROLL
  for (int column = first; column < kOutputs; column += step) {
    const auto pair = [&](int i) {
      const auto at = [&](int place) { return place < kOutputs ? row[place] : 0.0f; };
      return pack_bf16(at(column + i), at(column + i + 1));
    };
    a.gradient.octet(token, column) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// The grid has a whole number of panels of tokens.
PT_RUN_KERNEL(layered_loss, Loss a) {
  follow_last_kernel();
  const u32 token = u32(thread_in_grid() / kTokenThreads);
  const i64 row = a.tokens.row(token), warps = i64(gridDim.x) * blockDim.x / kWarp;
  const bool real = a.tokens.is_real(token), counts = real & a.rollout.valid[row];
  const float* const weight = a.batch.weights + min(a.tokens.sequence(token), a.tokens.count() - 1);
  const float* const actions = a.rollout.actions + row * kActionSize;
  const bool* const masks = a.rollout.masks + row * Layout::logits;
  float* const head = a.heads + i64(token) * kOutputs;
  float* const numbers = a.numbers + thread_in_grid() / kWarp;
  float ratio;
#if PT_BATCH
  PpoArguments one{floats(head),
                   floats(head + kHeadSize),
                   floats(actions),
                   floats(a.rollout.logprobs + row),
                   floats(a.batch.advantages + row),
                   floats(weight),
                   floats(a.rollout.values + row),
                   floats(a.batch.returns + row),
                   floats(a.batch.advantage_moments),
                   floats(a.batch.advantage_moments + 1),
                   floats(&a.settings->loss.clip_coef),
                   floats(a.log_std),
                   flags(masks),
                   {const_cast<bool*>(&counts), Type::flag, {}},
                   floats(a.batch.valid_count)};
  float own[kNumbers], value_gradient;
  const float upstream = 1.0f;
  one.softmaxes = floats(&a.softmaxes[i64(token) * Layout::heads].top);
  one.ratios = floats(&ratio), one.loss = floats(&upstream), one.partials = floats(own);
  one.head_gradient = floats(head), one.value_gradient = floats(&value_gradient);
  one.rows = one.steps = 1;
  ppo_wide_row<Warp, false>(one, looped_layout(), 0);
  __syncwarp();
  one.partials = floats(own + kStatistics);
  ppo_wide_row<OverwritingWarp, true>(one, looped_layout(), 0);
  __syncwarp();
  if (Warp::leads()) {
    head[kHeadSize] = value_gradient;
    for (int i = 0; i < kNumbers; ++i) numbers[i * warps] = own[i];
    if (a.batch.ratios && real) a.batch.ratios[row] = ratio;
  }
  __syncwarp();
  store_octets(a, token, head, 8 * lane(), 8 * kWarp);
#else
  const PpoTargets<float> targets{
      a.rollout.logprobs[row],
      weighted_advantage(a.batch.advantages[row], *weight, a.batch.advantage_moments[0],
                         a.batch.advantage_moments[1]),
      a.rollout.values[row], a.batch.returns[row],
      counts ? reciprocal(*a.batch.valid_count) : 0.0f};
  const NarrowRow loaded = narrow_row(head, masks);
  float gradient[kOutputs], own[kNumbers + 1] = {};
  const PpoRow<float> result =
      ppo_row(narrow_layout(), loaded.head, head[kHeadSize], loaded.legal, a.log_std, actions,
              targets, a.settings->loss, gradient, own + kStatistics);
  gradient[kHeadSize] = result.value_gradient, ratio = result.ratio;
  store_octets(a, token, gradient, 0, 8);
  if (a.batch.ratios && real) a.batch.ratios[row] = ratio;
  PT_UNROLL
  for (int i = 0; i < kNumbers; ++i) {
    const float total = warp_sum(i < kStatistics ? result.statistics[i % kStatistics] : own[i]);
    if (lane() == 0) numbers[i * warps] = total;
  }
#endif
}
