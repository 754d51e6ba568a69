// Is compiled as an Ocean game: as C for the form of 4.0, and as C++ for that of 5.0.
//   PT_GAME_HEADER  its source, in quotes
//   PT_NO_RNG       defined if its Env has no member `rng`
#include PT_GAME_HEADER

#include <stddef.h>

#include "library.h"

#if !defined(OBS_SIZE) || !defined(NUM_ATNS) || !defined(ACT_SIZES)
#error "an Ocean game defines OBS_SIZE, NUM_ATNS and ACT_SIZES"
#elif !defined(__cplusplus) && !defined(OBS_TENSOR_T)
#error "a game of Ocean 4.0 defines OBS_TENSOR_T, as FloatTensor or ByteTensor"
#elif defined(PUF_BACKEND) && PUF_BACKEND != PUF_CPU
#error "the game is written for PufferLib's CUDA backend, and only those for a CPU run here"
#else

#define PT_ENV ((Env*)pt_env)
#ifdef __cplusplus
#define PT_CALL(old, current) current
typedef obs_t pt_element;

static void pt_attach(void* pt_env, PtOceanRows pt_rows, int pt_logits) {
  for (long pt_i = 0; pt_i < PT_ENV->num_agents; ++pt_i) {
    Agent* pt_agent = &PT_ENV->agents[pt_i];
    pt_agent->observations = (pt_element*)pt_rows.pt_observations + pt_i * (OBS_SIZE);
    pt_agent->actions = pt_rows.pt_actions + pt_i * (NUM_ATNS);
    pt_agent->rewards = pt_rows.pt_rewards + pt_i;
    pt_agent->terminals = pt_rows.pt_terminals + pt_i;
    pt_agent->action_mask = pt_rows.pt_masks + pt_i * pt_logits;
  }
}
#else
#define PT_CALL(old, current) old
typedef OBS_TENSOR_T pt_element;

#define PT_POINTS_TO(member, type) (sizeof *((Env*)0)->member == sizeof(type))
_Static_assert(PT_POINTS_TO(observations, pt_element) ||
                   __builtin_types_compatible_p(__typeof__(((Env*)0)->observations), void*),
               "the type of its observations is not that of OBS_TENSOR_T");

static void pt_attach(void* pt_env, PtOceanRows pt_rows, int pt_logits) {
  PT_ENV->observations = pt_rows.pt_observations;
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
  PT_ENV->actions = pt_rows.pt_actions;      // must be a float*
  PT_ENV->rewards = pt_rows.pt_rewards;      // must be a float*
  PT_ENV->terminals = pt_rows.pt_terminals;  // must be a float*
}
#endif

#ifdef MY_VEC_INIT
static void* pt_open_all(int* pt_count, int* pt_starts, int* pt_counts, Dict* pt_vec,
                         Dict* pt_env) {
  return my_vec_init(pt_count, pt_starts, pt_counts, pt_vec, pt_env);
}
#define pt_init_one 0
#else
#define pt_open_all 0
static void pt_init_one(void* pt_env, Dict* pt_keys) {
  PT_CALL(my_init, puf_init)(PT_ENV, pt_keys);
}
#endif

static void pt_close_all(void* pt_env) {
#ifdef MY_VEC_CLOSE
  my_vec_close(PT_ENV);
#endif
}

static void pt_seed(void* pt_env, unsigned pt_number) {
#ifndef PT_NO_RNG
  const unsigned long long pt_wide[2] = {pt_number};
  const int pt_is_integer = __builtin_classify_type(PT_ENV->rng) == __builtin_classify_type(0);
  if (pt_is_integer) __builtin_memcpy((void*)&PT_ENV->rng, pt_wide, sizeof PT_ENV->rng);
#endif
}

static int pt_agents(void* pt_env) { return PT_ENV->num_agents; }
static void pt_reset(void* pt_env) { PT_CALL(c_reset, puf_reset)(PT_ENV); }
static void pt_step(void* pt_env) { PT_CALL(c_step, puf_step)(PT_ENV); }
static void pt_render(void* pt_env) { PT_CALL(c_render, puf_render)(PT_ENV); }
static void pt_close(void* pt_env) { PT_CALL(c_close, puf_close)(PT_ENV); }
static float* pt_log_of(void* pt_env) { return (float*)&PT_ENV->log; }
static void pt_report(float* pt_log, Dict* pt_out) {
  PT_CALL(my_log, puf_log)((Log*)pt_log, pt_out);
}

static void pt_widen(const void* pt_from, float* __restrict pt_to) {
  for (int pt_i = 0; pt_i < (OBS_SIZE); ++pt_i) pt_to[pt_i] = ((const pt_element*)pt_from)[pt_i];
}

const PtOceanGame* pt_ocean_game(void) {
  static const int pt_sizes[] = ACT_SIZES;
  static PtOceanGame pt_game;
  const PtOceanGame pt_filled = {(int)(OBS_SIZE),
                                 sizeof(pt_element),
                                 sizeof(pt_element) == 1 && (pt_element)255 > 0,
                                 (int)(NUM_ATNS),
                                 sizeof pt_sizes / sizeof(int),
                                 pt_sizes,
                                 sizeof(Env),
                                 sizeof(Log) / sizeof(float),
                                 offsetof(Log, n) / sizeof(float),
                                 pt_open_all,
                                 pt_close_all,
                                 pt_seed,
                                 pt_init_one,
                                 pt_agents,
                                 pt_attach,
                                 pt_reset,
                                 pt_step,
                                 pt_render,
                                 pt_close,
                                 pt_log_of,
                                 pt_report,
                                 pt_widen,
                                 pt_ocean_try,
                                 pt_ocean_draw_from};
  pt_game = pt_filled;
  return &pt_game;
}
#endif
