// A native game's whole rollout. A block takes its worlds through every step without waiting for
// any other: a team of warps runs the network, and one more warp samples and plays.
//
// A game's step would have to wait for the network. So where the actions are few, further warps,
// the scouts, try them all meanwhile, and the players' warp takes the outcome of the one it draws.
//   PT_TILES        of 16 agents in a block: 1 or 2
//   PT_WORLDS       in a block
//   PT_AGENTS       of a world
//   PT_SCOUTS       whether there are scouts
//   PT_TIME_LIMIT   whether episodes can be truncated
//   PT_OPPONENTS    whether past policies have seats
//   PT_HELD         whether the weights fit in the team's registers
//   PT_BLOCKS       how many blocks a multiprocessor should hold
// Example constants: PT_HIDDEN=64 PT_LAYERS=2 PT_FEATURES=118 PT_MINGRU=1
//   PT_ACTIONS=0,3 PT_MASKED=0 PT_GAME_HEADER="breakout.h" PT_AGENTS=1 PT_TIME_LIMIT=1
//   PT_SCOUTS=1 PT_TILES=1 PT_WORLDS=16 PT_HELD=1 PT_BLOCKS=1 PT_SHARED_BYTES=57344 PT_OPPONENTS=0
// Example constants: PT_HIDDEN=48 PT_LAYERS=2 PT_FEATURES=118 PT_MINGRU=0 PT_STREAMED=8 PT_DELTA=1
//   PT_ACTIONS=0,3 PT_MASKED=0 PT_GAME_HEADER="breakout.h" PT_AGENTS=1 PT_TIME_LIMIT=1
//   PT_SCOUTS=0 PT_TILES=1 PT_WORLDS=2 PT_HELD=0 PT_BLOCKS=1 PT_SHARED_BYTES=101376 PT_OPPONENTS=0
// Example constants: PT_HIDDEN=32 PT_LAYERS=2 PT_FEATURES=9 PT_MINGRU=1 PT_OPPONENTS=1
//   PT_ACTIONS=0,3 PT_MASKED=0 PT_GAME_HEADER="pong_selfplay.h" PT_AGENTS=2 PT_TIME_LIMIT=1
//   PT_SCOUTS=0 PT_TILES=1 PT_WORLDS=8 PT_HELD=1 PT_BLOCKS=1 PT_SHARED_BYTES=32768
#include "advantages.h"
#if PT_STREAMED
#include "cuda/fused/streaming_actor.h"
#else
#include "cuda/fused/actor.h"
#endif
#include "cuda/fused/opponents.h"
#include "cuda/kernel.h"
#include "game/device_game.h"
#include "game/interface.h"
#include "sampling.h"

namespace pt {

constexpr int kAgents = PT_AGENTS, kTiles = PT_TILES, kSlots = kTiles * kSide;
constexpr bool kScouted = PT_SCOUTS, kTimeLimit = PT_TIME_LIMIT;
constexpr int kWorlds = PT_WORLDS, kTrials = kScouted ? kWorlds * kLogits : 0;
constexpr int kScouts = (kTrials + kWarp - 1) / kWarp * kWarp, kThreads = kTeam + kWarp + kScouts;
static_assert(!kScouted || (kAgents == 1 && Actions::heads == 1 && kContinuous == 0));
// Four more than a multiple of eight: a game can store 16 bytes at a time, and neither that nor
// reading a tile meets a bank conflict.
constexpr int kStride = (kFeatures + 3) / 8 * 8 + 4;
constexpr int kMaskStride = kLogits + 1;

#if PT_STREAMED
using CollectingActor = StreamingActor<kTiles, kWorlds * kAgents>;
using AnsweringActor = CollectingActor;
#else
using CollectingActor = Actor<kTiles, PT_HELD>;
using AnsweringActor = Actor<kTiles, false>;
#endif

struct CollectArguments {
  i64 worlds, horizon;
  float* state;
  bool* resets;
  const i64* step;
  u64 seed;
  i64 first_agent, greedy;
  i64 episode_quota;  // 0 is off
#if PT_OPPONENTS
  Opponents opponents;
#endif
};

// What a game's step reads or changes. It is never larger than a world.
struct Trial {
  puffer::Random random;
  ::Game game;
  Outcome<GameWorld::kAgents> outcome;
};

template <bool kUsed>
struct Trials {
  Trial before[kWorlds], after[kTrials + !kTrials];
};
template <>
struct Trials<false> {};

struct alignas(16) Shared {
  // The game writes one step's features while the team copies the last step's to the rollout.
  float features[2][kSlots][kStride];
  float final_features[kTimeLimit ? kSlots : 1][kStride];
  CollectingActor::Shared actor;
#if PT_OPPONENTS
  AnsweringActor::Shared opponent;
#endif
  HeadBoard board, final_board;
  float actions[kSlots][kActionSize], rewards[kSlots];
  Endings<GameWorld::kAgents> endings[kWorlds];
  u64 alive[kWorlds], first_age;
  u32 resets, truncated;  // a bit for each agent
  bool masks[kSlots][kMaskStride];
  Trials<kScouted> trials;
};
static_assert(sizeof(Shared) <= PT_SHARED_BYTES);

// What all roles know of the block.
struct Block {
  const PolicyView& policy;
  const GameBatch& game;
  const RolloutView& rollout;
  const CollectArguments& a;
  Shared& shared;
  i64 first_world, first;  // `first` is an agent
  int worlds, agents, horizon;

  // The players take turns with the team, and with the scouts, at these points of each step.
  PT_INLINE static void observations_ready() { sync_some(2, kTeam + kWarp); }
  PT_INLINE static void heads_ready() { sync_some(2, kTeam + kWarp); }
  PT_INLINE static void worlds_ready() { sync_some(3, kWarp + kScouts); }
  PT_INLINE static void trials_ready() { sync_some(3, kWarp + kScouts); }

  PT_INLINE auto runner() const {
    return device_runner(static_cast<const GameSetup*>(game.setup), game.fault);
  }
};

// The team's columns of the features: a thread has one in every kTeam.
class FeatureColumns {
 public:
  // Copies the agents' rows to `to`, if that is not null, and records a number that is not finite.
  PT_INLINE void pass(const Block& block, const float (*rows)[kStride], Rows<float> to, int step,
                      bool in_rollout) {
    const int copied = to.data ? block.agents : 0;
    PT_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      const int column = i * kTeam + threadIdx.x;
      if (column >= kFeatures) break;
      u32 largest = 0;  // as bits, so that NaN beats everything
      float* place = to.data + column;
      PT_UNROLL
      for (int agent = 0; agent < kWorlds * kAgents; ++agent, place += to.stride) {
        const float x = rows[agent][column];
        if (agent < copied) *place = x;
        largest = max(largest, float_bits(x) & 0x7FFFFFFFu);
      }
      if (is_fault(bits_float(largest))) {
        record_fault(block.game.fault, Fault::kObservation, block.shared.first_age + step, column);
      }
      if (in_rollout) largest_[i] = max(largest_[i], largest);
    }
  }

  PT_INLINE void report(u32* magnitudes) const {
    PT_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      const int column = i * kTeam + threadIdx.x;
      if (column < kFeatures) atomicMax(magnitudes + column, largest_[i]);
    }
  }

 private:
  static constexpr int kColumns = (kFeatures + kTeam - 1) / kTeam;
  u32 largest_[kColumns] = {};
};

// What opponents add to a step, for the team and then for the players.
#if PT_OPPONENTS
struct BlockOpponents : Answerer<AnsweringActor> {
  PT_INLINE explicit BlockOpponents(const Block& block)
      : Answerer(block.a.opponents, block.shared.opponent, block.first, block.agents) {}

  // It leaves their actions in `shared.actions`, and has done with the board before the learner.
  PT_INLINE void play(const Block& block, int step) {
    Shared& shared = block.shared;
    const int own = min(lane(), block.agents - 1);
    answer(
        shared.board, [&](int agent) { return shared.features[step % 2][agent]; },
        shared.alive[own / kAgents] >> own % kAgents & 1, shared.masks[own], shared.actions[own],
        block.a.first_agent, *block.a.step + step);
  }
};

PT_INLINE bool is_opponent(const Block& block, i64 agent) {
  return block.a.opponents.theirs[agent];
}

// Of the world in that lane. `ended` has a bit for each of the block's agents.
PT_INLINE void tell_opponents(const Block& block, int own, u32 ended) {
  const Opponents& opponents = block.a.opponents;
  if (block.first_world + own < opponents.first_world) return;
  opponents.take_outcome(
      block.first_world + own, [&](int i) { return block.shared.rewards[own * kAgents + i]; },
      [&](int i) { return bool(ended >> (own * kAgents + i) & 1); });
}
#else
struct BlockOpponents {
  PT_INLINE explicit BlockOpponents(const Block&) {}
  PT_INLINE void play(const Block&, int) {}
  PT_INLINE void put_back() {}
};
PT_INLINE bool is_opponent(const Block&, i64) { return false; }
PT_INLINE void tell_opponents(const Block&, int, u32) {}
#endif

PT_INLINE void run_network(const Block& block) {
  Shared& shared = block.shared;
  CollectingActor actor(block.policy, shared.actor);
  actor.for_each_state([&](int agent, int i, float& x) {
    if (agent < block.agents) x = block.a.state[(block.first + agent) * kStateSize + i];
  });
  // Apart, as no load may pass a store.
  actor.for_each_state([&](int agent, int i, float x) {
    if (agent < block.agents)
      block.rollout.initial_state[(block.first + agent) * kStateSize + i] = x;
  });
  FeatureColumns columns;
  BlockOpponents opponents(block);
  for (int step = 0; step <= block.horizon; ++step) {
    const bool played = step < block.horizon;  // else only its value is wanted
    const auto features = shared.features[step % 2];
    Block::observations_ready();
    if (played) opponents.play(block, step);
    if (kTimeLimit && shared.truncated) {
      const auto finals = shared.final_features;
      actor.forward([&](int agent) { return finals[agent]; }, 0, false, shared.final_board);
      columns.pass(block, finals, {}, step, false);
    }
    actor.forward([&](int agent) { return features[agent]; }, shared.resets, played, shared.board);
    Block::heads_ready();
    const Rows<float> recorded{block.rollout.features + i64(step) * kFeatures,
                               i64(block.horizon) * kFeatures};
    columns.pass(block, features, (played ? recorded : block.game.features).from(block.first), step,
                 played);
  }
  opponents.put_back();
  columns.report(reinterpret_cast<u32*>(block.rollout.magnitudes));
  actor.for_each_state([&](int agent, int i, float x) {
    if (agent < block.agents) block.a.state[(block.first + agent) * kStateSize + i] = x;
  });
}

// A row's random numbers, drawn while the network is still at work.
class DrawnUniforms {
 public:
  PT_INLINE explicit DrawnUniforms(RowUniforms source) {
    PT_UNROLL
    for (float& number : numbers_) pin_register(number = source.next());
  }
  PT_INLINE float next() { return numbers_[used_++]; }

 private:
  float numbers_[Actions::heads + 2 * kContinuous];
  int used_ = 0;
};

// A lane tries one action in one world. A game may count on never being given an illegal one.
template <class Trials>
PT_INLINE void run_scouts(const Block& block, Trials& trials) {
  if constexpr (kScouted) {
    const int trial = threadIdx.x - kTeam - kWarp, own = trial / kLogits, choice = trial % kLogits;
    const auto runner = block.runner();
    const float action = float(choice);
    for (int step = 0; step < block.horizon; ++step) {
      Block::worlds_ready();
      if (own < block.worlds && legal_actions(block.shared.masks[own], 0)[choice]) {
        GameWorld world{};
        world.random = trials.before[own].random, world.game = trials.before[own].game;
        world.alive = {{1}};
        const auto outcome = runner.play(world, {&action, 1});
        trials.after[trial] = {world.random, world.game, outcome};
      }
      Block::trials_ready();
    }
  }
}

// A lane has two jobs: the agent of its number, and the world of its number.
template <class Trials>
PT_INLINE void run_games(const Block& block, Trials& trials) {
  Shared& shared = block.shared;
  const RolloutView& rollout = block.rollout;
  const int own = lane(), first_slot = own * kAgents;
  const bool is_agent = own < block.agents, is_world = own < block.worlds;
  const i64 agent = block.first + own, first_step = *block.a.step;
  const auto runner = block.runner();
  GameWorld* const stored = static_cast<GameWorld*>(block.game.worlds) + block.first_world;
  HeldWorld::Type world = stored[is_world ? own : 0];
  if (own == 0) shared.first_age = world.age;
  const bool answered = is_agent && is_opponent(block, agent);
  const auto flag_of = [&](u64 bits) { return bool(bits >> own % kAgents & 1); };

  bool ended = is_agent && block.a.resets[agent], truncated = false;
  for (int step = 0;; ++step) {
    const bool played = step < block.horizon;
    for (int i = 0; is_world && i < kAgents; ++i) {
      runner.mask(world, i, runner.acts(world, i), {shared.masks[first_slot], kMaskStride});
    }
    if constexpr (kScouted) {
      if (is_world) trials.before[own].random = world.random, trials.before[own].game = world.game;
      if (played) Block::worlds_ready();
    }
    if (is_world) {
      const Rows<float> rows{shared.features[step % 2][first_slot], kStride};
      for (int i = 0; i < kAgents; ++i) runner.observe(world, i, runner.acts(world, i), rows);
      if (kAgents > 1) shared.alive[own] = world.alive.words[0];
    }
    const u32 resets = __ballot_sync(kWholeWarp, ended), cut = __ballot_sync(kWholeWarp, truncated);
    if (own == 0) shared.resets = resets, shared.truncated = cut;
    Block::observations_ready();

    const i64 row = agent * block.horizon + step;
    const bool valid = is_agent && (kAgents == 1 || flag_of(shared.alive[own / kAgents]));
    const DrawnUniforms uniforms(
        RowUniforms(block.a.seed, block.a.first_agent + agent, first_step + step));
    if (is_agent) {
      bool* const masks = played ? rollout.masks + row * kLogits : block.game.masks[agent];
      for (int i = 0; kMasked && i < kLogits; ++i) masks[i] = shared.masks[own][i];
      *(played ? rollout.resets + row : block.a.resets + agent) = ended;
      *(played ? rollout.valid + row : block.game.valid[agent]) = valid;
    }
    Block::heads_ready();

    const float value = valid ? shared.board.value(own) : 0.0f;
    if (is_agent && step > 0) {
      const float final_value = truncated ? shared.final_board.value(own) : 0.0f;
      rollout.next_values[row - 1] = bootstrap(ended, truncated, final_value, value);
    }
    if (!played) break;
    if (is_agent) {
      float head[kHeadSize], actions[kActionSize];
      shared.board.read(own, head);
      rollout.logprobs[row] = sample_row(Actions{}, head, legal_actions(shared.masks[own], 0),
                                         block.policy.log_std, uniforms, block.a.greedy, actions);
      rollout.values[row] = value;
      PT_UNROLL
      for (int i = 0; i < kActionSize; ++i) {
        const float action = answered && valid ? shared.actions[own][i] : actions[i];
        rollout.actions[row * kActionSize + i] = shared.actions[own][i] = action;
      }
    }
    kScouted ? Block::trials_ready() : __syncwarp();
    if (is_world) {
      Outcome<GameWorld::kAgents> outcome;
      if constexpr (kScouted) {
        const Trial& after = trials.after[own * kLogits + int(shared.actions[own][0])];
        world.random = after.random, world.game = after.game, outcome = after.outcome;
      } else {
        outcome = runner.play(world, {shared.actions[first_slot], kActionSize});
      }
      const Rows<float> finals{kTimeLimit ? shared.final_features[first_slot] : nullptr, kStride};
      shared.endings[own] = runner.step(world, outcome, {shared.rewards + first_slot, 1}, finals,
                                        block.game.totals.from(block.first + first_slot));
    }
    __syncwarp();
    if (is_agent) {
      const auto endings = shared.endings[own / kAgents];
      truncated = kTimeLimit && flag_of(endings.truncated.words[0]);
      rollout.ended[row] = ended = truncated || flag_of(endings.terminated.words[0]) || !valid;
      rollout.rewards[row] = shared.rewards[own];
    }
    if (PT_OPPONENTS) {
      const u32 endings = __ballot_sync(kWholeWarp, ended);
      if (is_world) tell_opponents(block, own, endings);
    }
  }
  if (is_world) HeldWorld::put_back(stored[own], world);
}

}  // namespace pt

PT_RUN_KERNEL_WITH(__launch_bounds__(pt::kThreads, PT_BLOCKS), fused_collect, pt::PolicyView policy,
                   pt::GameBatch game, pt::RolloutView rollout, pt::CollectArguments a) {
  using namespace pt;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const i64 first_world = i64(blockIdx.x) * kWorlds;
  const int worlds = int(min(i64(kWorlds), a.worlds - first_world));
  if (a.episode_quota) {  // a block whose agents have all had their episodes makes way for others
    const bool plays = int(threadIdx.x) < worlds * kAgents &&
                       *game.totals[first_world * kAgents + threadIdx.x] < a.episode_quota;
    if (!__syncthreads_or(plays)) return;
  }
  // The slots that no agent fills are computed like the others, so they must hold numbers.
  u32* const words = reinterpret_cast<u32*>(&shared);
  for (int i = threadIdx.x; i < int(sizeof(Shared) / 4); i += kThreads) words[i] = 0;
  __syncthreads();

  const Block block{policy,
                    game,
                    rollout,
                    a,
                    shared,
                    first_world,
                    first_world * kAgents,
                    worlds,
                    worlds * kAgents,
                    int(a.horizon)};
  if (warp() < kWarps) {
    run_network(block);
  } else if (warp() == kWarps) {
    run_games(block, shared.trials);
  } else {
    run_scouts(block, shared.trials);
  }
}
