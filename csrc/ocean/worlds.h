// The worlds of an Ocean game, stepped as a `GameRange` steps those of our own contract.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "game/interface.h"
#include "game/runner.h"
#include "game/watch.h"
#include "library.h"

namespace pt {

// Mirrored in puffer_train/games/ocean/worlds.py.
struct OceanOptions {
  const PtOceanGame* game;
  const char* name;
  Dict *vec, *keys;
  u64 seed;
  i64 agents, first_agent;
  i64 logits, masked;
  i64 max_episode_steps, episode_quota;  // 0 is off
  i64 margin;  // bytes around the rows: some games write a little past them, and come to no harm
};

// Every world has `rows` rows. One with fewer agents leaves the last ones not valid.
class OceanWorlds {
 public:
  int rows = 0;

  explicit OceanWorlds(const OceanOptions& options) : o_(options), game_(*options.game) {}

  i64 count() const { return i64(worlds_.size()); }

  // Empty, or why the game gave up. It is not called again after that.
  const char* failure() const { return failure_.c_str(); }

  void open() {
    attempt([&] {
      game_.pt_open_all ? open_together() : open_each();
      if (!worlds_.empty()) attach();
    });
  }

  void close() {
    attempt([&] {
      for (World& world : worlds_) game_.pt_close(entered(world));
      if (together_ && count()) game_.pt_close_all(together_);
    });
    std::free(together_);
  }

  void render(i64 index) {
    attempt([&] {
      unsigned apart = unsigned(index);  // so that watching changes no episode
      game_.pt_draw_from(&apart);
      game_.pt_render(worlds_[index].env);
    });
  }

  void report(float* log, Dict* out) {
    attempt([&] { game_.pt_report(log, out); });
  }

  static void start(const GameBatch* batch, i64 begin, i64 end) {
    of(batch).for_each(begin, end, [&](OceanWorlds& self, i64 index) {
      self.reset(self.worlds_[index]);
      self.show(*batch, index);
    });
  }

  static void step(const GameBatch* shared, i64 begin, i64 end) {
    const GameBatch batch = *shared;
    of(shared).for_each(begin, end, [&](OceanWorlds& self, i64 index) {
      self.play(batch, index);
      self.show(batch, index);
    });
  }

 private:
  struct World {
    void* env;
    unsigned random;  // behind `rand`
    int agents;
    i64 first;  // of the game's own rows, which leave no gaps
    u64 age;
  };

  struct Episode {
    double total;
    i64 steps, finished;
  };

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  static OceanWorlds& of(const GameBatch* batch) {
    return *static_cast<OceanWorlds*>(batch->worlds);
  }

  // The game may leave by `longjmp`, so `body` holds nothing that has a destructor.
  template <class Body>
  void attempt(Body body) {
    if (failed_) return;
    const InGame mark(o_.name);
    const char* const reason = game_.pt_try([](void* own) { (*static_cast<Body*>(own))(); }, &body);
    game_.pt_draw_from(nullptr);
    if (reason && !failed_.exchange(true)) failure_ = reason;
  }

  template <class Body>
  void for_each(i64 begin, i64 end, Body body) {
    ThreadWatch& watch = watching::self;
    attempt([&] {
      for (i64 index = begin; index < end; ++index, watch.beat()) body(*this, index);
    });
  }

  void* entered(World& world) {
    game_.pt_draw_from(&world.random);
    return world.env;
  }

  // By the global index of a world's first agent. Never 0, at which a xorshift would stay.
  unsigned seed_of(i64 first, int use) const {
    const u64 kStream = 0x6f6365616eull << 24;
    return std::max(philox(o_.seed, u64(o_.first_agent + first) | kStream, kStream).word[use] >> 1,
                    1u);
  }

  World& add(void* env) {
    const i64 first = worlds_.empty() ? 0 : worlds_.back().first + worlds_.back().agents;
    game_.pt_seed(env, seed_of(first, 0));
    watching::self.beat();
    return worlds_.emplace_back(World{env, seed_of(first, 1), 0, first, 0});
  }

  void open_each() {
    for (i64 agents = 0; agents < o_.agents;) {
      World& world = add(zeroed<char>(game_.pt_env_bytes, 0));
      game_.pt_init(entered(world), o_.keys);
      agents += world.agents = game_.pt_agents(world.env);
      if (world.agents < 1) return worlds_.clear();
    }
  }

  void open_together() {
    unsigned random = seed_of(0, 2);
    int count = 0, start = 0, in_buffer = 0;
    game_.pt_draw_from(&random);
    together_ = static_cast<char*>(game_.pt_open_all(&count, &start, &in_buffer, o_.vec, o_.keys));
    for (i64 i = 0; together_ && i < count; ++i) {
      World& world = add(together_ + i * game_.pt_env_bytes);
      world.agents = std::max(game_.pt_agents(world.env), 0);
    }
  }

  template <class T>
  T* zeroed(i64 count, i64 margin) {
    void* memory = nullptr;
    const size_t bytes = count * sizeof(T) + 2 * margin;
    if (posix_memalign(&memory, 64, bytes)) throw std::bad_alloc();
    owned_.emplace_back(std::memset(memory, 0, bytes));
    return reinterpret_cast<T*>(static_cast<char*>(memory) + margin);
  }

  i64 row_bytes() const { return i64(game_.pt_features) * game_.pt_element_bytes; }

  PtOceanRows own_rows(i64 first) const {
    return {static_cast<char*>(own_.pt_observations) + first * row_bytes(),
            own_.pt_actions + first * game_.pt_action_size, own_.pt_rewards + first,
            own_.pt_terminals + first, own_.pt_masks + first * o_.logits};
  }

  void attach() {
    const i64 agents = worlds_.back().first + worlds_.back().agents;
    own_ = {zeroed<char>(agents * row_bytes(), o_.margin),
            zeroed<float>(agents * game_.pt_action_size, o_.margin),
            zeroed<float>(agents, o_.margin), zeroed<float>(agents, o_.margin),
            zeroed<u8>(agents * o_.logits, o_.margin)};
    std::memset(own_.pt_masks, 1, agents * o_.logits);
    episodes_.resize(agents);
    for (const World& world : worlds_) {
      game_.pt_attach(world.env, own_rows(world.first), int(o_.logits));
      rows = std::max(rows, world.agents);
    }
  }

  void reset(World& world) {
    game_.pt_reset(entered(world));
    for (int i = 0; i < world.agents; ++i) {
      episodes_[world.first + i].total = 0, episodes_[world.first + i].steps = 0;
    }
  }

  bool counts(const Episode& episode) const {
    return !o_.episode_quota || episode.finished < o_.episode_quota;
  }

  void play(const GameBatch& batch, i64 index) {
    World& world = worlds_[index];
    const PtOceanRows own = own_rows(world.first);
    const i64 first = index * rows, width = game_.pt_action_size;
    Episode* const episodes = &episodes_[world.first];
    for (int agent = 0; agent < world.agents; ++agent) {
      for (i64 i = 0; i < width; ++i) {
        const float action = batch.actions[first + agent][i];
        own.pt_actions[agent * width + i] = is_fault(action) ? 0 : action;
      }
      own.pt_rewards[agent] = own.pt_terminals[agent] = 0;
    }
    game_.pt_step(entered(world));
    ++world.age;
    take_log(world, counts(episodes[0]) ? batch.totals[first] + kFirstMetric : nullptr);

    bool cut = false;  // only a whole world can be reset
    for (int agent = 0; agent < world.agents; ++agent) {
      cut |= ++episodes[agent].steps == o_.max_episode_steps && !own.pt_terminals[agent];
    }
    for (int agent = 0; agent < rows; ++agent) {
      const i64 row = first + agent;
      const bool present = agent < world.agents, terminated = present && own.pt_terminals[agent];
      float reward = present ? own.pt_rewards[agent] : 0;
      if (is_fault(reward)) record_fault(batch.fault, Fault::kReward, world.age, 0), reward = 0;
      *batch.rewards[row] = reward, *batch.terminated[row] = terminated;
      *batch.truncated[row] = present && cut && !terminated;
      if (!present) continue;
      episodes[agent].total += reward;
      if (terminated || cut) count(episodes[agent], !terminated, batch.totals[row]);
      if (cut) observe(batch, world, agent, batch.final_features, batch.final_pixels, row);
    }
    if (cut) reset(world);
  }

  void take_log(const World& world, double* totals) const {
    float* const log = game_.pt_log_of(world.env);
    if (log[game_.pt_log_count] == 0) return;
    for (int i = 0; i < game_.pt_log_numbers; ++i) {
      if (totals) totals[i] += log[i];
      log[i] = 0;
    }
  }

  void count(Episode& episode, bool unfinished, double* totals) const {
    if (counts(episode)) add_episode(totals, episode.total, episode.steps, unfinished);
    episode = {0, 0, episode.finished + 1};
  }

  // Bytes stay bytes where the batch has rows for them.
  void observe(const GameBatch& batch, const World& world, int agent, Rows<float> features,
               Rows<u8> bytes, i64 row) const {
    const void* const from = own_rows(world.first + agent).pt_observations;
    if (bytes.data) return void(std::memcpy(bytes[row], from, game_.pt_features));
    game_.pt_widen(from, features[row]);
    if (game_.pt_element_bytes > 1)
      check_features(batch.fault, features[row], game_.pt_features, world.age);
  }

  void show(const GameBatch& batch, i64 index) const {
    const World& world = worlds_[index];
    for (int agent = 0; agent < rows; ++agent) {
      const i64 row = index * rows + agent;
      if (!(*batch.valid[row] = agent < world.agents)) continue;
      observe(batch, world, agent, batch.features, batch.pixels, row);
      if (o_.masked) copy_mask(own_rows(world.first + agent).pt_masks, batch.masks[row]);
    }
  }

  // A head that allows nothing is one whose choice the game ignores.
  void copy_mask(const u8* from, bool* to) const {
    for (int head = 0; head < game_.pt_action_size; ++head) {
      const int choices = game_.pt_sizes[head];
      const bool none = std::none_of(from, from + choices, [](u8 flag) { return flag; });
      for (int i = 0; i < choices; ++i) *to++ = *from++ || none;
    }
  }

  const OceanOptions o_;
  const PtOceanGame& game_;
  std::vector<World> worlds_;
  std::vector<Episode> episodes_;
  std::vector<std::unique_ptr<void, Free>> owned_;
  char* together_ = nullptr;
  PtOceanRows own_{};
  std::atomic<bool> failed_{false};
  std::string failure_;
};

}  // namespace pt
