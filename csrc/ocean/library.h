// The C interface of a compiled Ocean game, of either form. Mirrored in
// puffer_train/games/ocean/library.py. Every name has a prefix, as it follows the game's macros.
#pragma once

#include "include/pt_dict.h"

// Where one world's rows begin.
typedef struct {
  void* pt_observations;
  float *pt_actions, *pt_rewards, *pt_terminals;
  unsigned char* pt_masks;
} PtOceanRows;

typedef struct {
  int pt_features, pt_element_bytes, pt_sees_bytes;
  int pt_action_size, pt_size_count;
  const int* pt_sizes;
  int pt_env_bytes, pt_log_numbers, pt_log_count;  // the last is the place of `n`

  // The game's own way of making all worlds, or null.
  void* (*pt_open_all)(int* pt_count, int* pt_starts, int* pt_counts, Dict* pt_vec, Dict* pt_env);
  void (*pt_close_all)(void* pt_envs);
  void (*pt_seed)(void* pt_env, unsigned pt_seed);
  void (*pt_init)(void* pt_env, Dict* pt_keys);
  int (*pt_agents)(void* pt_env);
  void (*pt_attach)(void* pt_env, PtOceanRows pt_rows, int pt_logits);
  void (*pt_reset)(void* pt_env), (*pt_step)(void* pt_env), (*pt_render)(void* pt_env),
      (*pt_close)(void* pt_env);
  float* (*pt_log_of)(void* pt_env);
  void (*pt_report)(float* pt_log, Dict* pt_out);
  void (*pt_widen)(const void* pt_observation, float* pt_features);

  // Of runtime.cpp. `pt_try` gives null, or why the game gave up within `pt_body`.
  const char* (*pt_try)(void (*pt_body)(void*), void* pt_context);
  void (*pt_draw_from)(unsigned* pt_state);  // what `rand` goes by on this thread
} PtOceanGame;

#ifdef __cplusplus
extern "C" {
#endif
__attribute__((visibility("default"))) const PtOceanGame* pt_ocean_game(void);
const char* pt_ocean_try(void (*pt_body)(void*), void* pt_context);
void pt_ocean_draw_from(unsigned* pt_state);
#ifdef __cplusplus
}
#endif
