#include "act.h"

#include "sampling.h"

namespace pt::PT_ISA {
namespace {

struct DrawnUniforms {
  const Vec* drawn;
  PT_INLINE Vec next() { return *drawn++; }
};

// `agent_in(row)` is the agent of each of so many rows.
template <class AgentIn>
void look_at(const Network& network, Activations& a, const Situation& situation, i64 rows,
             AgentIn agent_in, bool advance_state) {
  [[maybe_unused]] const FlushSubnormals flush;
  for (i64 row = 0; row < rows; ++row) {
    const i64 agent = agent_in(row);
    float* state = situation.state[agent];
    a.set_row(network, row, situation.features[agent], *situation.resets[agent] ? nullptr : state,
              advance_state ? state : a.states[row]);
  }
  forward(network, a, rows);
}

template <class AgentIn>
void act_for(const Network& network, Workspace& space, const Situation& situation,
             const RngKey& rng, const Decision& out, i64 rows, AgentIn agent_in) {
  look_at(network, space.activations, situation, rows, agent_in, true);
  const i64 value = network.head_size(), draws_per_row = network.heads + 2 * network.continuous;
  for (i64 row = 0; row < rows; row += kLanes) {
    const i64 count = std::min<i64>(rows - row, kLanes);
    Vec *head = space.head.columns(), *uniforms = space.uniforms.columns();
    for (int lane = 0; lane < count; ++lane) {
      RowUniforms stream(rng.seed, rng.first_agent + agent_in(row + lane), rng.step);
      for (i64 i = 0; i < draws_per_row; ++i) uniforms[i][lane] = stream.next();
    }
    space.head.gather(count, value + 1,
                      [&](i64 lane) { return space.activations.head[row + lane]; });
    space.legal.gather(count, network.mask_size(),
                       [&](i64 lane) { return situation.masks[agent_in(row + lane)]; });
    const Vec logprobs =
        sample_row<Vec>(network.actions, head, LegalLanes{space.legal.columns()}, network.log_std(),
                        DrawnUniforms{uniforms}, rng.greedy, space.actions.columns());
    space.actions.scatter(count, network.action_size(),
                          [&](i64 lane) { return out.actions[agent_in(row + lane)]; });
    for (int lane = 0; lane < count; ++lane) {
      *out.logprobs[agent_in(row + lane)] = logprobs[lane];
      *out.values[agent_in(row + lane)] = head[value][lane];
    }
  }
}

}  // namespace

void look(const Network& network, Activations& a, const Situation& situation, i64 first, i64 last,
          bool advance_state) {
  look_at(network, a, situation, last - first, [=](i64 row) { return first + row; }, advance_state);
}

void act(const Network& network, Workspace& space, const Situation& situation, const RngKey& rng,
         const Decision& out, i64 first, i64 last) {
  act_for(network, space, situation, rng, out, last - first, [=](i64 row) { return first + row; });
}

void act(const Network& network, Workspace& space, const Situation& situation, const RngKey& rng,
         const Decision& out, const i64* agents, i64 count) {
  act_for(network, space, situation, rng, out, count, [=](i64 row) { return agents[row]; });
}

namespace {

template <class Body>
void for_tiles_of_agents(Engine& engine, i64 agents, const Body& body) {
  const i64 size = groups_per_tile(agents, 1), tiles = divide_up(agents, size);
  engine.acting.reserve(engine.network, size, false);
  const auto run = [&](i64 tile, int worker) {
    body(engine.acting[worker], tile * size, std::min((tile + 1) * size, agents));
  };
  run_tiles(engine.network, agents, tiles, run);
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
