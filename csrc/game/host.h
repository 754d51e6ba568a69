// Fills the C interface for one game, on the CPU.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "interface.h"
#include "runner.h"

namespace pt {

// `kSlots` is a value of __COUNTER__ from after the game's header.
template <class Game, int kSlots, class Guard = Unguarded>
class Host {
  static_assert(is_host_only<Game>() || std::is_move_assignable_v<Game>,
                "struct Game cannot hold a reference or a const member, as worlds are copied. "
                "Keep an index, or make the constant `static constexpr`");
  static_assert(sizeof(World<Game>) < 1ull << 31, "a game's state must be under 2 GiB");

 public:
  static const GameInterface* interface() {
    static const GameInterface table{step,
                                     observe,
                                     start,
                                     restart,
                                     step_then_wait,
                                     close,
                                     declare,
                                     name_metrics,
                                     draw,
                                     specify,
                                     sizeof(World<Game>),
                                     sizeof(Setup<Game>),
                                     offsetof(Setup<Game>, parameters),
                                     World<Game>::kAgents,
                                     HasMask<Game>::value,
                                     HasDraw<Game>::value,
                                     Game::version,
                                     is_host_only<Game>(),
                                     HasObserve<Game>::value,
                                     HasBytes<Game>::value,
                                     HasMover<Game>::value};
    return &table;
  }

  // The table's `step` alone, which spares compiling the rest.
  static GameRange stepper() { return step; }

 private:
  using Parameters = typename Game::Parameters;
  using GameRunner = Runner<Game, Guard>;
  using Ends = Endings<GameRunner::kAgents>;

  static const Setup<Game>& setup_at(const void* setup) {
    return *static_cast<const Setup<Game>*>(setup);
  }

  static World<Game>& world_at(const GameBatch& batch, i64 index) {
    return static_cast<World<Game>*>(batch.worlds)[index];
  }

  // Those that have `ended` see their last observation.
  static void show(const GameRunner& runner, const GameBatch& batch, i64 index,
                   const Ends& ended = {}) {
    const World<Game>& world = world_at(batch, index);
    const i64 first = index * runner.agents();
    for (int agent = 0; agent < runner.agents(); ++agent) {
      const bool acts = world.alive[agent] && runner.acts(world, agent);
      const bool sees = acts || ended.terminated[agent] || ended.truncated[agent];
      runner.observe(world, agent, sees, batch.features.from(first), batch.pixels.from(first));
      runner.mask(world, agent, acts, batch.masks.from(first));
      check_features(batch.fault, batch.features[first + agent], runner.features(), world.age);
      if (batch.valid.data) *batch.valid[first + agent] = acts;
    }
    runner.beat();
  }

  static void write_endings(const GameBatch& batch, i64 first, int agents, const Ends& endings) {
    for (int agent = 0; agent < agents; ++agent) {
      *batch.terminated[first + agent] = endings.terminated[agent];
      *batch.truncated[first + agent] = endings.truncated[agent];
    }
  }

  __attribute__((flatten)) static void step(const GameBatch* shared, i64 begin, i64 end) {
    const GameBatch batch = *shared;  // a copy, which the writes to rows cannot alias
    const GameRunner runner(setup_at(batch.setup), batch.fault);
    for (i64 index = begin; index < end; ++index) {
      World<Game>& world = world_at(batch, index);
      const i64 first = index * runner.agents();
      const Rows<float> finals = batch.final_features.from(first);
      const Ends endings =
          runner.step(world, batch.actions.from(first), batch.rewards.from(first), finals,
                      batch.totals.from(first), batch.final_pixels.from(first));
      write_endings(batch, first, runner.agents(), endings);
      for (int agent = 0; finals.data && endings.truncated.any() && agent < runner.agents();
           ++agent) {
        check_features(batch.fault, finals[agent], runner.features(), world.age);
      }
      show(runner, batch, index);
    }
  }

  static void step_then_wait(const GameBatch* batch, i64 begin, i64 end) {
    const GameRunner runner(setup_at(batch->setup), batch->fault);
    for (i64 index = begin; index < end; ++index) {
      World<Game>& world = world_at(*batch, index);
      const i64 first = index * runner.agents();
      Ends endings{};
      if (world.alive.any()) {
        endings = runner.advance(world, batch->actions.from(first), batch->rewards.from(first),
                                 batch->totals.from(first));
      } else {
        runner.restart(world);
        for (int agent = 0; agent < runner.agents(); ++agent) *batch->rewards[first + agent] = 0;
      }
      write_endings(*batch, first, runner.agents(), endings);
      show(runner, *batch, index, endings);
    }
  }

  static void observe(const GameBatch* batch, i64 begin, i64 end) {
    const GameRunner runner(setup_at(batch->setup), batch->fault);
    for (i64 index = begin; index < end; ++index) show(runner, *batch, index);
  }

  static void start(const GameBatch* batch, i64 begin, i64 end) {
    const GameRunner runner(setup_at(batch->setup), batch->fault);
    for (i64 index = begin; index < end; ++index) {
      runner.start(world_at(*batch, index), batch->seed, u64(batch->first_world + index));
      runner.beat();
    }
    observe(batch, begin, end);
  }

  static void restart(const GameBatch* batch, i64 begin, i64 end) {
    const GameRunner runner(setup_at(batch->setup), batch->fault);
    for (i64 index = begin; index < end; ++index) {
      runner.restart(world_at(*batch, index));
      runner.beat();
    }
    observe(batch, begin, end);
  }

  static void close(const GameBatch* batch, i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) GameRunner::close(world_at(*batch, index));
  }

  // The overload for a slot that holds one of this game's declarations, and that for any other.
  template <class Declaring, int kIndex>
  static auto declared(const Declaring& p, Slot<kIndex> slot, int)
      -> decltype(p.pt_declaration(slot)) {
    return p.pt_declaration(slot);
  }
  template <class Declaring, int kIndex>
  static Declaration declared(const Declaring&, Slot<kIndex>, long) {
    return {};
  }

  template <int... kIndex>
  static int list(const Parameters& p, Declaration* out, int capacity,
                  std::integer_sequence<int, kIndex...>) {
    int count = 0;
    for (const Declaration& found : {declared(p, Slot<kIndex>{}, 0)...}) {
      if (found.name && count++ < capacity) out[count - 1] = found;
    }
    return count;
  }

  static int declare(void* default_setup, Declaration* declarations, int capacity) {
    const Parameters& p = (new (default_setup) Setup<Game>{})->parameters;
    return list(p, declarations, capacity, std::make_integer_sequence<int, kSlots + 1>{});
  }

  static int name_metrics([[maybe_unused]] const void* setup, const char** names, int capacity) {
    double ignored[kMaxMetrics] = {};
    puffer::Report report(ignored, puffer::min(capacity, kMaxMetrics), names);
    if constexpr (HasReport<Game>::value) {
      // <memory> would add a quarter to a game's compile.
      u64* const words = new u64[sizeof(World<Game>) / 8]();
      World<Game>& world = *reinterpret_cast<World<Game>*>(words);
      GameRunner(setup_at(setup), nullptr).start(world, 0, 0);
      world.game.report(setup_at(setup).parameters, 0, report);
      GameRunner::close(world);
      delete[] words;
    }
    return report.count();
  }

  static int draw([[maybe_unused]] const void* setup, [[maybe_unused]] const void* world,
                  Shape* shapes, int capacity) {
    puffer::Canvas canvas(shapes, capacity);
    if constexpr (HasDraw<Game>::value) {
      static_cast<const World<Game>*>(world)->game.draw(setup_at(setup).parameters, canvas);
    }
    return canvas.count();
  }

  static void specify(const void* setup, puffer::Spec* spec) {
    *spec = Game::spec(setup_at(setup).parameters);
  }
};

}  // namespace pt
