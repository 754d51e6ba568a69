// Plays the game in PT_GAME_HEADER at random, as a program of its own that sanitisers can watch.
// Every buffer that the game is given has exactly its size, so that one element too many is caught.
//
// Standard input is blocks, each an i64 length and then its bytes: the setup; the seed; the
// most steps and seconds to play; and for each array, its offset in the setup, then its table.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "runner.h"

#include PT_GAME_HEADER

namespace pt {

static std::vector<char> read_block() {
  i64 length = 0;
  if (std::fread(&length, sizeof length, 1, stdin) != 1) return {};
  std::vector<char> block(length);
  if (length) block.resize(std::fread(block.data(), 1, length, stdin));
  return block;
}

static i64 number_in(const std::vector<char>& block) {
  i64 number;
  std::memcpy(&number, block.data(), sizeof number);
  return number;
}

template <class Played>
static void play(const Setup<Played>& setup, u64 seed, i64 steps, i64 seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  u64 fault = kNoFault;
  const Runner<Played> runner(setup, &fault);
  const puffer::Spec spec = Played::spec(setup.parameters);
  const int width = spec.head_count + spec.continuous, agents = runner.agents();
  int logits = 0;
  for (int head = 0; head < spec.head_count; ++head) logits += spec.heads[head];

  std::vector<u64> words(sizeof(World<Played>) / 8);
  const auto legal = std::make_unique<bool[]>(logits);
  std::vector<float> features(spec.features), actions(agents * width), rewards(agents);
  std::vector<u8> bytes(spec.bytes);
  std::vector<double> totals(kFirstMetric + 2 * spec.team_count);
  puffer::Random random{seed};
  const auto world = [&]() -> World<Played>& {
    return *reinterpret_cast<World<Played>*>(words.data());
  };
  runner.start(world(), seed, 0);
  Endings<World<Played>::kAgents> ended{};
  for (i64 step = 0; step < steps && std::chrono::steady_clock::now() < deadline; ++step) {
    // Now and then the world moves, as it does in a resume, and any address kept in it goes stale.
    if (!is_host_only<Played>() && (step & (step - 1)) == 0) words = std::vector<u64>(words);
    const Played& game = world().game;
    for (int agent = 0; agent < agents; ++agent) {
      const bool acts = world().alive[agent] && runner.acts(world(), agent);
      const bool sees = acts || ended.terminated[agent] || ended.truncated[agent];
      if constexpr (HasObserve<Played>::value || !HasBytes<Played>::value) {
        if (sees) game.observe(setup.parameters, agent, features.data());
      }
      if constexpr (HasBytes<Played>::value) {
        if (sees) game.observe_bytes(setup.parameters, agent, bytes.data());
      }
      std::memset(legal.get(), 1, logits);
      if constexpr (HasMask<Played>::value) {
        if (acts) game.mask(setup.parameters, agent, legal.get());
      }
      float* action = &actions[agent * width];
      for (int head = 0, first = 0; head < spec.head_count; first += spec.heads[head++]) {
        for (int choice = 0, seen = 0; choice < spec.heads[head]; ++choice) {
          if (legal[first + choice] && !random.below(++seen)) action[head] = float(choice);
        }
      }
      for (int i = spec.head_count; i < width; ++i) action[i] = random.uniform(-1.5f, 1.5f);
    }
    const bool goes_on = world().alive.any();
    if constexpr (HasDraw<Played>::value) {
      puffer::Canvas canvas(nullptr, 0);
      if (step % 64 == 0 || !goes_on) game.draw(setup.parameters, canvas);
    }
    ended = {};
    if (goes_on) {
      ended =
          runner.advance(world(), {actions.data(), width}, {rewards.data(), 1}, {totals.data(), 0});
    } else {
      runner.restart(world());
    }
  }
  runner.close(world());
}

}  // namespace pt

int main() {
  std::vector<char> bytes = pt::read_block();
  const pt::u64 seed = pt::number_in(pt::read_block());
  const pt::i64 steps = pt::number_in(pt::read_block());
  const pt::i64 seconds = pt::number_in(pt::read_block());
  std::deque<std::vector<char>> tables;
  for (auto offset = pt::read_block(); !offset.empty(); offset = pt::read_block()) {
    const char* table = tables.emplace_back(pt::read_block()).data();
    std::memcpy(&bytes[pt::number_in(offset)], &table, sizeof table);
  }
  pt::play(*reinterpret_cast<const pt::Setup<Game>*>(bytes.data()), seed, steps, seconds);
}
