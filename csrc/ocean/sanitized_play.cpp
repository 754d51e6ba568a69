// Plays one world of an Ocean game at random, as a program of its own that sanitisers can watch.
// Arguments: the root, the seed, the most steps and seconds, the agents to ask for, and for each
// [env] key its name, its text and its numbers, parted by spaces.
#include <chrono>
#include <cstdio>
#include <deque>
#include <optional>
#include <sstream>

#include "worlds.h"

extern "C" void pt_ocean_set_root(const char* folder);
extern "C" const char* pt_ocean_missing_file();

int main(int count, char** words) {
  using namespace pt;
  const PtOceanGame& game = *pt_ocean_game();
  pt_ocean_set_root(words[1]);
  const u64 seed = std::strtoull(words[2], nullptr, 10);
  const i64 steps = std::atoll(words[3]), agents = std::atoll(words[5]);
  const auto until = std::chrono::steady_clock::now() + std::chrono::seconds(std::atoi(words[4]));
  Dict vec{}, keys{};
  std::deque<std::vector<double>> lists;
  for (int i = 6; i + 2 < count; i += 3) {
    auto& numbers = lists.emplace_back();
    std::istringstream text(words[i + 2]);
    for (double number; text >> number;) numbers.push_back(number);
    dict_set(&keys, words[i], numbers.empty() ? 0 : numbers[0]);
    DictItem* const item = dict_set_str(&keys, words[i], words[i + 1]);
    if (numbers.size() > 1) item->values = numbers.data(), item->len = int(numbers.size());
  }

  const int width = game.pt_action_size;
  int logits = 0;
  for (int head = 0; head < width; ++head) logits += game.pt_sizes[head];
  std::optional<OceanWorlds> opened;  // a game that makes all worlds itself may need more agents
  for (i64 asked = agents; asked <= 1 << 14 && !(opened && (opened->count() || *opened->failure()));
       asked *= 2) {
    dict_set(&vec, "total_agents", double(asked)), dict_set(&vec, "num_buffers", 1);
    opened.emplace(OceanOptions{&game, words[0], &vec, &keys, seed, asked, 0, logits, 1, 0, 0, 0});
    opened->open();
    if (!game.pt_open_all || *pt_ocean_missing_file()) break;
  }
  OceanWorlds& worlds = *opened;
  const i64 rows = worlds.count() * worlds.rows;
  std::vector<float> actions(rows * width), features(game.pt_features), reward(1);
  std::vector<double> totals(kFirstMetric + game.pt_log_numbers);
  const auto masks = std::make_unique<bool[]>(rows * logits);
  u64 fault = kNoFault;
  bool ignored;
  GameBatch batch{};
  batch.worlds = &worlds, batch.fault = &fault, batch.totals = {totals.data(), 0};
  batch.actions = {actions.data(), width}, batch.masks = {masks.get(), logits};
  batch.features = {features.data(), 0}, batch.rewards = {reward.data(), 0};
  batch.terminated = batch.truncated = batch.valid = {&ignored, 0};

  puffer::Random random{seed};
  OceanWorlds::start(&batch, 0, worlds.count());
  for (i64 step = 0; step < steps && std::chrono::steady_clock::now() < until; ++step) {
    const bool* legal = masks.get();
    for (i64 i = 0; i < rows * width; ++i) {
      const int choices = game.pt_sizes[i % width];
      for (int choice = 0, seen = 0; choice < choices; ++choice) {
        if (*legal++ && !random.below(++seen)) actions[i] = float(choice);
      }
      if (choices == 1) actions[i] = random.normal();
    }
    OceanWorlds::step(&batch, 0, worlds.count());
  }
  worlds.close();
  if (*worlds.failure()) std::fprintf(stderr, "It %s.\n", worlds.failure());
  std::_Exit(*worlds.failure() != 0);
}
