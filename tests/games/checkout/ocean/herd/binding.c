// In the form of Ocean 4.0, with its own way to make all worlds: of 1 to `largest` agents, which
// are paid for saying what they see. No episode ever ends, and there is no `rng`.
#include <math.h>

typedef struct {
  float error, n;
} Log;

typedef struct {
  float *observations, *actions, *rewards, *terminals;
  Log log;
  int num_agents;
  const float* targets;  // shared
} Env;

#define OBS_SIZE 2
#define NUM_ATNS 1
#define ACT_SIZES {1}
#define OBS_TENSOR_T FloatTensor
#define MY_VEC_INIT
#define MY_VEC_CLOSE
#include "vecenv.h"

Env* my_vec_init(int* count, int* starts, int* counts, Dict* vec, Dict* keys) {
  const int largest = dict_get(keys, "largest")->value;
  *count = counts[0] = dict_get(vec, "total_agents")->value / largest;
  Env* envs = calloc(*count + 1, sizeof(Env));
  float* targets = malloc(2 * sizeof(float));
  targets[0] = -2, targets[1] = 2;
  for (int i = 0; i < *count; ++i) envs[i].num_agents = largest - i % largest, envs[i].targets = targets;
  return envs;
}

void my_vec_close(Env* envs) { free((void*)envs[0].targets); }

void c_reset(Env* env) {
  for (int i = 0; i < env->num_agents; ++i) {
    env->observations[2 * i] = env->targets[rand() % 2], env->observations[2 * i + 1] = i;
  }
}

void c_step(Env* env) {
  for (int i = 0; i < env->num_agents; ++i) {
    const float error = fabsf(env->actions[i] - env->observations[2 * i]);
    env->rewards[i] = -error / 4, env->log.error += error, env->log.n += 1;
  }
  c_reset(env);
}

void c_render(Env* env) {}
void c_close(Env* env) {}
void my_log(Log* log, Dict* out) { dict_set(out, "error", log->error); }
