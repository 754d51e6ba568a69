#include "act.h"

#include "sampling.h"

namespace pt::PT_ISA {
namespace {

struct DrawnUniforms {
  const Vec* drawn;
  PT_INLINE Vec next() { return *drawn++; }
};

}  // namespace

void look(const Network& network, Activations& a, const Situation& situation, i64 first, i64 last,
          bool advance_state) {
  [[maybe_unused]] const FlushSubnormals flush;
  for (i64 agent = first, row = 0; agent < last; ++agent, ++row) {
    float* state = situation.state[agent];
    a.set_row(network, row, situation.features[agent], *situation.resets[agent] ? nullptr : state,
              advance_state ? state : a.states[row]);
  }
  forward(network, a, last - first);
}

void act(const Network& network, Workspace& space, const Situation& situation, const RngKey& rng,
         const Decision& out, i64 first, i64 last) {
  look(network, space.activations, situation, first, last, true);
  const i64 value = network.head_size(), draws_per_row = network.heads + 2 * network.continuous;
  for (i64 agent = first; agent < last; agent += kLanes) {
    const i64 count = std::min<i64>(last - agent, kLanes);
    Vec *head = space.head.columns(), *uniforms = space.uniforms.columns();
    for (int lane = 0; lane < count; ++lane) {
      RowUniforms stream(rng.seed, rng.first_agent + agent + lane, rng.step);
      for (i64 i = 0; i < draws_per_row; ++i) uniforms[i][lane] = stream.next();
    }
    space.head.gather(count, value + 1,
                      [&](i64 lane) { return space.activations.head[agent - first + lane]; });
    space.legal.gather(count, network.mask_size(),
                       [&](i64 lane) { return situation.masks[agent + lane]; });
    const Vec logprobs =
        sample_row<Vec>(network.actions, head, LegalLanes{space.legal.columns()}, network.log_std(),
                        DrawnUniforms{uniforms}, rng.greedy, space.actions.columns());
    space.actions.scatter(count, network.action_size(),
                          [&](i64 lane) { return out.actions[agent + lane]; });
    for (int lane = 0; lane < count; ++lane) {
      *out.logprobs[agent + lane] = logprobs[lane];
      *out.values[agent + lane] = head[value][lane];
    }
  }
}

namespace {

template <class Body>
void for_tiles_of_agents(Engine& engine, i64 agents, const Body& body) {
  const i64 size = groups_per_tile(agents, 1), tiles = divide_up(agents, size);
  engine.acting.reserve(engine.network, size, false);
  const auto run = [&](i64 tile, int worker) {
    body(engine.acting[worker], tile * size, std::min((tile + 1) * size, agents));
  };
  // Below some 100 µs, waking threads gains little and takes cores from an environment's workers.
  constexpr i64 kWorthThreads = 4'000'000;  // multiply-adds
  if (agents * engine.network.log_std_offset() >= kWorthThreads) return parallel_for(tiles, run);
  for (i64 tile = 0; tile < tiles; ++tile) run(tile, 0);
}

void act_all(Engine* engine, i64 agents, const Situation* situation, const RngKey* rng,
             const Decision* out) {
  for_tiles_of_agents(*engine, agents, [&](Workspace& space, i64 first, i64 last) {
    act(engine->network, space, *situation, *rng, *out, first, last);
  });
}

void evaluate_all(Engine* engine, i64 agents, const Situation* situation,
                  const Rows<float>* values) {
  for_tiles_of_agents(*engine, agents, [&](Workspace& space, i64 first, i64 last) {
    look(engine->network, space.activations, *situation, first, last, false);
    for (i64 agent = first; agent < last; ++agent) {
      *(*values)[agent] = space.activations.head[agent - first][engine->network.head_size()];
    }
  });
}

// Advances the state and draws nothing. A row of `out` gets the logits, the means and the value.
void outputs_of_all(Engine* engine, i64 agents, const Situation* situation,
                    const Rows<float>* out) {
  for_tiles_of_agents(*engine, agents, [&](Workspace& space, i64 first, i64 last) {
    look(engine->network, space.activations, *situation, first, last, true);
    for (i64 agent = first; agent < last; ++agent) {
      std::copy_n(space.activations.head[agent - first], engine->network.head_size() + 1,
                  (*out)[agent]);
    }
  });
}

}  // namespace

PT_KERNEL("fused_act", act_all);
PT_KERNEL("fused_outputs", outputs_of_all);
PT_KERNEL("fused_value", evaluate_all);

}  // namespace pt::PT_ISA
