#include "opponents.h"

namespace pt::PT_ISA {

void answer(const Opponents& o, Workspace& space, const Moves& moves, RngKey rng, i64 first,
            i64 last) {
  const i64 size = o.agents_per_world;
  first = std::max(first, o.first_agent());
  rng.seed = o.seed;
  std::vector<i64>& waiting = space.listed;
  waiting.clear();
  for (i64 agent = first; agent < last; ++agent) {
    if (o.theirs[agent] && *moves.acting[agent]) waiting.push_back(agent);
  }
  const Situation situation{moves.features,
                            moves.masks,
                            {o.state, o.policies[0]->network.state_size()},
                            {o.between_episodes, 1}};
  float unused;
  const Decision decision{moves.actions, {&unused, 0}, {&unused, 0}};
  for (auto begin = waiting.begin(); begin != waiting.end();) {
    const i64 slot = o.opponent[*begin / size];
    const auto end = std::partition(begin, waiting.end(),
                                    [&](i64 agent) { return o.opponent[agent / size] == slot; });
    act(o.policies[slot]->network, space, situation, rng, decision, &*begin, end - begin);
    begin = end;
  }
  for (i64 agent = first; agent < last; ++agent) o.between_episodes[agent] &= !*moves.acting[agent];
}

void take_outcome(const Opponents& o, const Outcomes& outcomes, i64 first, i64 last) {
  const i64 size = o.agents_per_world;
  for (i64 world = std::max(first / size, o.first_world); world < last / size; ++world) {
    outcomes.tell(o, world);
  }
}

namespace {

// The rows begin with those of agent `first`.
void answer_all(const Opponents* o, const Moves* given, i64 first, i64 agents, u64 step,
                i64 first_agent) {
  const Moves moves{given->features.from(-first), given->masks.from(-first),
                    given->acting.from(-first), given->actions.from(-first)};
  const i64 per_world = o->agents_per_world, last = first + agents;
  first = std::max(first, o->first_agent());
  if (first >= last) return;
  // At most half of a world's agents are an opponent's, on average.
  const i64 size = 2 * groups_per_tile((last - first) / per_world, per_world) * per_world;
  Engine& engine = *o->policies[0];
  engine.acting.reserve(engine.network, size, false);
  const auto run = [&](i64 tile, int worker) {
    const i64 begin = first + tile * size;
    answer(*o, engine.acting[worker], moves, {0, step, first_agent, false}, begin,
           std::min(begin + size, last));
  };
  run_tiles(engine.network, (last - first) / 2, divide_up(last - first, size), run);
}

void take_all_outcomes(const Opponents* o, const Outcomes* given, i64 first, i64 agents) {
  take_outcome(*o, given->from(-first), first, first + agents);
}

}  // namespace

PT_KERNEL("fused_answer", answer_all);
PT_KERNEL("fused_take_outcome", take_all_outcomes);

}  // namespace pt::PT_ISA
