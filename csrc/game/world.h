// What a world of a game is, beside the game's own state.
#pragma once

#include "contract.h"

namespace pt {

// What a game may leave out. In a game of an earlier version, such a name means nothing.
#define PT_DETECT(trait, since, member)                                 \
  template <class Game, class = void>                                   \
  struct trait {                                                        \
    static constexpr bool value = false;                                \
  };                                                                    \
  template <class Game>                                                 \
  struct trait<Game, decltype(void(sizeof(decltype(&Game::member))))> { \
    static constexpr bool value = Game::version >= since;               \
  }
PT_DETECT(HasMask, 1, mask);
PT_DETECT(HasReport, 1, report);
PT_DETECT(HasDraw, 1, draw);
PT_DETECT(HasMaxAgents, 1, max_agents);
PT_DETECT(Raises, 1, pt_raises);
PT_DETECT(HasObserve, 1, observe);
PT_DETECT(HasBytes, 2, observe_bytes);
PT_DETECT(HasInit, 2, init);
PT_DETECT(HasClose, 2, close);
PT_DETECT(HasOnRespawn, 2, on_respawn);
PT_DETECT(HasKept, 2, kept);
PT_DETECT(HasMover, 2, mover);
PT_DETECT(HasHostOnly, 2, host_only);
#undef PT_DETECT

template <class Game>
constexpr int max_agents_of() {
  if constexpr (HasMaxAgents<Game>::value) {
    return Game::max_agents;
  } else {
    return 1;
  }
}

template <class Game>
constexpr bool is_host_only() {
  if constexpr (HasHostOnly<Game>::value) {
    return Game::host_only;
  } else {
    return false;
  }
}

// The members that the runner goes by. A translated game holds them within its state.
template <class Game>
PT_INLINE auto& kept_of(Game& game) {
  if constexpr (Raises<Game>::value) {
    return game.kept();
  } else {
    return game.kept;
  }
}

template <class Game>
PT_INLINE int mover_of(const Game& game) {
  if constexpr (!HasMover<Game>::value) {
    return 0;
  } else if constexpr (Raises<Game>::value) {
    return game.mover();
  } else {
    return game.mover;
  }
}

// A bit for each agent.
template <int kAgents>
struct AgentSet {
  static constexpr int kWords = (kAgents + 63) / 64;
  u64 words[kWords];

  PT_INLINE bool operator[](int agent) const {
    return words[word_of(agent, kWords)] >> agent % 64 & 1;
  }

  PT_INLINE bool any() const {
    u64 all = 0;
    for (const u64 word : words) all |= word;
    return all;
  }

  // The set whose word i is `make(i)`.
  template <class Make>
  PT_INLINE static AgentSet of(Make make) {
    AgentSet set;
    for (int i = 0; i < kWords; ++i) set.words[i] = make(i);
    return set;
  }

  PT_INLINE static AgentSet first(int count) {
    return of([&](int i) {
      return kWords > 1 && count <= 64 * i ? 0 : ~u64(0) >> puffer::max(64 * (i + 1) - count, 0);
    });
  }
};

// A larger world is never copied: a stack has no room for it, and a GPU would set the room aside
// for every thread that it can hold.
constexpr int kLargestCopiedWorld = 4096;

template <class Game>
struct WorldHead {
  static_assert(Game::version == 1 || Game::version == 2,
                "this release knows versions 1 and 2 of the game contract");
  static_assert(is_host_only<Game>() || __is_trivially_copyable(Game),
                "a game must be plain data, unless it has `host_only = true` under version 2");
  static_assert(alignof(Game) <= 8, "a game's members may be aligned to at most 8 bytes");
  static_assert(is_host_only<Game>() || !HasClose<Game>::value, "`close` needs `host_only = true`");
  static constexpr int kAgents = max_agents_of<Game>();
  static_assert(kAgents >= 1 && kAgents <= (Game::version == 1 ? 64 : kMaxAgents),
                "max_agents must be 1 to 64, or to 4096 under version 2");

  puffer::Random random;
  u64 age;                  // steps since the start of the run
  AgentSet<kAgents> alive;  // those whose episodes go on
  u32 steps;                // of this episode
  u32 episodes;             // finished; counted no further than the quota
  double returns[kAgents];
  Game game;
};

// All that a world is: plain data, in whole 8-byte words. A checkpoint holds these bytes.
template <class Game, bool kHasLives = (Game::version > 1)>
struct World : WorldHead<Game> {};

template <class Game>
constexpr int stash_words() {
  if constexpr (HasKept<Game>::value && sizeof(Game) > kLargestCopiedWorld) {
    return (sizeof kept_of(*static_cast<Game*>(nullptr)) + 7) / 8;
  } else {
    return 1;
  }
}

template <class Game>
struct World<Game, true> : WorldHead<Game> {
  static constexpr int kAgents = WorldHead<Game>::kAgents;
  // What a stack has no room for.
  u64 stash[stash_words<Game>()];
  float paid[kAgents > 64 ? kAgents : 1];
  // Agents may respawn, so each has the step at which it began, and its own count for the quota.
  u32 born[kAgents], finished[kAgents];
};

}  // namespace pt
