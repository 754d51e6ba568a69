// The gradient of the PPO loss. A tile takes whole sequences forward, through the loss and back.
#include <stdexcept>

#include "engine.h"
#include "ppo_loss.h"

namespace pt::PT_ISA {
namespace {

// Its `ratios` are (sequences, horizon), not by agent: an agent may be in two tiles at once.
struct Minibatch : MinibatchView {
  i64 sequences;
};

// Short sequences go through the network together. Each block of them reads all the weights and
// their gradients, which a fast product of wide ones would wait for.
i64 sequences_at_once(const Network& network, i64 horizon) {
  const bool waits = network.arithmetic != Arithmetic::float32 && network.hidden > 128;
  return std::max<i64>((waits ? 128 : 64) / horizon, 1);
}

// Depends on sizes alone, never on the threads. A tile costs a gradient's worth of memory and of
// traffic, and more tiles feed more threads.
i64 count_tiles(const Network& network, i64 sequences, i64 horizon) {
  const i64 affordable = (i64(16) << 20) / network.log_std_offset();
  const i64 wanted = std::clamp<i64>(std::min(sequences * horizon / 256, affordable), 8, 64);
  return std::min(wanted, divide_up(sequences, sequences_at_once(network, horizon)));
}

// Makes room for the minibatch, and gives the number of its tiles.
i64 prepare(Engine* engine, const Rollout* rollout, const Minibatch* minibatch) {
  const i64 sequences = minibatch->sequences, horizon = rollout->horizon;
  const auto inside = [&](i64 agent) { return agent >= 0 && agent < rollout->agents; };
  if (!sequences || !std::all_of(minibatch->rows, minibatch->rows + sequences, inside)) {
    throw std::invalid_argument("a minibatch's rows must be one or more of the rollout's agents");
  }
  const Network& network = engine->network;
  engine->training.reserve(network, sequences_at_once(network, horizon) * horizon, true);
  const i64 tiles = count_tiles(network, sequences, horizon);
  while (i64(engine->tiles.size()) < tiles) {
    WeightGradients gradients;
    for (const Weight& weight : network.weights) {
      const i64 rows = gradients.empty() ? weight.columns : weight.rows;
      gradients.push_back(Matrix::dense(rows, network.hidden));
    }
    engine->tiles.push_back({std::move(gradients), Lanes(kStatistics), Lanes(network.continuous)});
  }
  return tiles;
}

struct Pass {
  const Network& network;
  const Rollout& rollout;
  const Minibatch& minibatch;
  const LossCoefficients& coefficients;
  Workspace& space;
  const TileSums& sums;

  void set_rows(i64 first, i64 last) const {
    Activations& a = space.activations;
    for (i64 sequence = first, row = 0; sequence < last; ++sequence) {
      const i64 agent = minibatch.rows[sequence];
      const float* state = rollout.initial_state + agent * network.state_size();
      const i64 later = std::min(sequence + last - first, minibatch.sequences - 1);
      const i64 ahead = (minibatch.rows[later] - agent) * rollout.horizon;
      for (i64 at = agent * rollout.horizon; at < (agent + 1) * rollout.horizon; ++at, ++row) {
        a.set_row(network, row, rollout.features + at * network.features,
                  rollout.resets[at] ? nullptr : state, a.states[row]);
        state = a.states[row];
        a.upcoming[row] = rollout.features + (at + ahead) * network.features;
      }
    }
  }

  // Replaces the head of `count` rows by its gradient. `first_step` is counted over the minibatch.
  void loss(i64 first_row, i64 count, i64 first_step) const {
    i64 at[kLanes];
    PpoTargets<Vec> targets{};
    Vec priority{};
    const float share = 1.f / *minibatch.valid_count;
    i64 sequence = first_step / rollout.horizon, step = first_step % rollout.horizon;
    for (int lane = 0; lane < count; ++lane) {
      const i64 i = at[lane] = minibatch.rows[sequence] * rollout.horizon + step;
      priority[lane] = minibatch.weights[sequence];
      targets.old_logprob[lane] = rollout.logprobs[i];
      targets.advantage[lane] = minibatch.advantages[i];
      targets.old_value[lane] = rollout.values[i];
      targets.value_target[lane] = minibatch.returns[i];
      targets.share[lane] = rollout.valid[i] ? share : 0.f;
      if (++step == rollout.horizon) step = 0, ++sequence;
    }
    const float* moments = minibatch.advantage_moments;
    targets.advantage = weighted_advantage(targets.advantage, priority, moments[0], moments[1]);

    const i64 value = network.head_size(), actions = network.action_size();
    const i64 masks = network.mask_size();
    const auto head_row = [&](i64 lane) { return space.activations.head[first_row + lane]; };
    space.head.gather(count, value + 1, head_row);
    space.actions.gather(count, actions, [&](i64 i) { return rollout.actions + at[i] * actions; });
    space.legal.gather(count, masks, [&](i64 i) { return rollout.masks + at[i] * masks; });

    Vec* head = space.head.columns();
    const PpoRow<Vec> row = ppo_row(
        network.actions, head, head[value], LegalLanes{space.legal.columns()}, network.log_std(),
        space.actions.columns(), targets, coefficients, head, sums.log_std.columns());
    head[value] = row.value_gradient;
    space.head.scatter(count, value + 1, head_row);
    for (int i = 0; i < kStatistics; ++i) sums.statistics.columns()[i] += row.statistics[i];
    if (minibatch.ratios) store(minibatch.ratios + first_step, row.ratio, count);
  }

  void run(i64 first, i64 last) const {
    std::fill_n(sums.statistics.columns(), kStatistics, Vec{});
    std::fill_n(sums.log_std.columns(), network.continuous, Vec{});
    const i64 horizon = rollout.horizon, at_once = sequences_at_once(network, horizon);
    for (i64 begin = first; begin < last; begin += at_once) {
      const i64 end = std::min(begin + at_once, last), rows = (end - begin) * horizon;
      set_rows(begin, end);
      forward(network, space.activations, rows);
      for (i64 row = 0; row < rows; row += kLanes) {
        loss(row, std::min<i64>(rows - row, kLanes), begin * horizon + row);
      }
      backward(network, space.activations, rows, sums.weights, begin > first);
    }
  }
};

void run_tiles_of_minibatch(Engine* engine, const Rollout* rollout, const Minibatch* minibatch,
                            const Settings* settings, i64 first, i64 last) {
  const i64 sequences = minibatch->sequences;
  const i64 tiles = count_tiles(engine->network, sequences, rollout->horizon);
  for_each_tile(first, last, [&](i64 tile, int worker) {
    const Pass pass{engine->network,          *rollout,           *minibatch, settings->loss,
                    engine->training[worker], engine->tiles[tile]};
    pass.run(sequences * tile / tiles, sequences * (tile + 1) / tiles);
  });
}

// Sums rows [first, last) of a weight's gradient into the first tile's, then writes them out.
void sum_rows(const Engine& engine, i64 tiles, i64 number, i64 first, i64 last, float* gradient) {
  const i64 hidden = engine.network.hidden, count = (last - first) * hidden;
  float* sum = engine.tiles[0].weights[number][first];
  for (i64 tile = 1; tile < tiles; ++tile) {
    const float* part = engine.tiles[tile].weights[number][first];
    for (i64 i = 0; i < count; i += kLanes) store(sum + i, load(sum + i) + load(part + i));
  }
  const Weight& weight = engine.network.weights[number];
  if (number == 0) {
    transpose(last - first, hidden, sum, hidden, gradient + first, weight.columns);
  } else {
    std::copy_n(sum, count, gradient + weight.offset + first * hidden);
  }
}

// In tile order, so that the sums have the same bits on any number of threads.
void sum_tiles(Engine* engine, const Minibatch* minibatch, i64 tiles, float* gradient) {
  const Network& network = engine->network;
  const auto rows = [&](i64 number) { return engine->tiles[0].weights[number].rows(); };
  for_each_block(network.weights.size(), rows, kLine, [&](i64 number, i64 first, i64 last) {
    sum_rows(*engine, tiles, number, first, last, gradient);
  });
  const auto total = [&](Lanes TileSums::* lanes, i64 column) {
    Vec sum{};
    for (i64 tile = 0; tile < tiles; ++tile) sum += (engine->tiles[tile].*lanes).columns()[column];
    return sum_lanes(sum);
  };
  for (int i = 0; i < kStatistics; ++i) minibatch->statistics[i] = total(&TileSums::statistics, i);
  for (i64 i = 0; i < network.continuous; ++i) {
    gradient[network.log_std_offset() + i] = total(&TileSums::log_std, i);
  }
}

}  // namespace

PT_KERNEL("fused_gradient_prepare", prepare);
PT_KERNEL("fused_gradient_tiles", run_tiles_of_minibatch);
PT_KERNEL("fused_gradient_sum", sum_tiles);

}  // namespace pt::PT_ISA
