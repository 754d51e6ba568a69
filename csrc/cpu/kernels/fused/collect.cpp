// A native game's rollout. A tile takes its worlds through every step, and the game writes straight
// into the rollout.
#include "advantages.h"
#include "game/interface.h"
#include "opponents.h"

namespace pt::PT_ISA {
namespace {

struct Playing {
  GameRange step;
  const GameBatch* batch;  // the environment's own rows: they hold the present, before and after
  i64 agents_per_world;
  float* state;
  bool* resets;
  const Opponents* opponents;  // or null
};

template <class T>
Rows<const T> readable(Rows<T> rows) {
  return {rows.data, rows.stride};
}

struct Tile {
  const Network& network;
  const Playing& playing;
  const Rollout& rollout;
  Workspace& space;
  i64 first, last;  // agents

  // Every agent's part of a rollout's array at one step.
  template <class T>
  Rows<T> column(T* array, i64 step, i64 width = 1) const {
    return {array + step * width, rollout.horizon * width};
  }

  Rows<float> state() const { return {playing.state, network.state_size()}; }

  Situation situation(const GameBatch& batch) const {
    return {readable(batch.features), readable(batch.masks), state(), {playing.resets, 1}};
  }

  // Where the observation that `step` acts on goes.
  void point_at(GameBatch& batch, i64 step) const {
    const bool inside = step < rollout.horizon;
    const GameBatch& own = *playing.batch;
    batch.features = inside ? column(rollout.features, step, network.features) : own.features;
    batch.masks = inside ? column(rollout.masks, step, network.mask_size()) : own.masks;
    batch.valid = inside ? column(rollout.valid, step) : own.valid;
  }

  void begin(const GameBatch& batch) const {
    const GameBatch& own = *playing.batch;
    const i64 size = network.state_size();
    std::copy(state()[first], state()[last], rollout.initial_state + first * size);
    for (i64 agent = first; agent < last; ++agent) {
      std::copy_n(own.features[agent], network.features, batch.features[agent]);
      if (network.masked) std::copy_n(own.masks[agent], network.mask_size(), batch.masks[agent]);
      *batch.valid[agent] = *own.valid[agent];
    }
  }

  // Notes who ended, and leaves the value of a truncated episode's final observation in
  // `next_values`.
  void end_step(const GameBatch& batch, i64 step) const {
    Activations& a = space.activations;
    i64 truncated = 0;
    for (i64 agent = first; agent < last; ++agent) {
      const i64 at = agent * rollout.horizon + step;
      rollout.resets[at] = playing.resets[agent];
      playing.resets[agent] = rollout.ended[at] =
          *batch.terminated[agent] || *batch.truncated[agent] || !rollout.valid[at];
      if (!*batch.truncated[agent]) continue;
      a.set_row(network, truncated, batch.final_features[agent], state()[agent],
                a.states[truncated]);
      ++truncated;
    }
    if (!truncated) return;
    forward(network, a, truncated);
    for (i64 agent = first, row = 0; agent < last; ++agent) {
      if (!*batch.truncated[agent]) continue;
      rollout.next_values[agent * rollout.horizon + step] = a.head[row++][network.head_size()];
    }
  }

  // Completes the last step's `next_values`, now that the values that followed it are known.
  template <class Following>
  void complete(const GameBatch& batch, i64 step, Following following) const {
    for (i64 agent = first; agent < last; ++agent) {
      const i64 at = agent * rollout.horizon + step;
      rollout.next_values[at] = bootstrap(rollout.ended[at], *batch.truncated[agent],
                                          rollout.next_values[at], following(agent));
      if (!rollout.valid[at]) rollout.values[at] = 0;
    }
  }

  void play(RngKey rng) const {
    GameBatch batch = *playing.batch;
    point_at(batch, 0);
    begin(batch);
    for (i64 step = 0; step < rollout.horizon; ++step, ++rng.step) {
      const Decision decision{column(rollout.actions, step, network.action_size()),
                              column(rollout.logprobs, step), column(rollout.values, step)};
      const Situation now = situation(batch);
      point_at(batch, step + 1);
      for (i64 agent = first; agent < last; ++agent) {
        space.activations.upcoming[agent - first] = batch.features[agent];
      }
      act(network, space, now, rng, decision, first, last);
      if (step) complete(batch, step - 1, [&](i64 agent) { return *decision.values[agent]; });
      if (playing.opponents) {
        const Moves moves{now.features, now.masks, readable(column(rollout.valid, step)),
                          decision.actions};
        answer(*playing.opponents, space, moves, rng, first, last);
      }
      batch.actions = readable(decision.actions);
      batch.rewards = column(rollout.rewards, step);
      playing.step(&batch, first / playing.agents_per_world, last / playing.agents_per_world);
      end_step(batch, step);
      if (playing.opponents) {
        const Rows<const bool> ended{playing.resets, 1};
        take_outcome(*playing.opponents, {readable(batch.rewards), ended, ended}, first, last);
      }
    }
    look(network, space.activations, situation(batch), first, last, false);
    complete(batch, rollout.horizon - 1,
             [&](i64 agent) { return space.activations.head[agent - first][network.head_size()]; });
  }
};

void collect(Engine* engine, const Playing* playing, const Rollout* rollout, const RngKey* rng,
             i64 first_world, i64 last_world) {
  const i64 per_world = playing->agents_per_world;
  const i64 size = groups_per_tile(last_world - first_world, per_world);
  engine->acting.reserve(engine->network, size * per_world, false);
  parallel_for(divide_up(last_world - first_world, size), [&](i64 tile, int worker) {
    const i64 first = first_world + tile * size, last = std::min(first + size, last_world);
    Tile{engine->network,        *playing,          *rollout,
         engine->acting[worker], first * per_world, last * per_world}
        .play(*rng);
  });
}

}  // namespace

PT_KERNEL("fused_collect", collect);

}  // namespace pt::PT_ISA
