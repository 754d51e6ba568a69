// What a game in the form of Ocean 5.0 expects of the header with this name.
#pragma once

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pt_dict.h"
#include "raylib.h"

#define PUF_CPU 0
#define PUF_GPU 1
#ifndef PUF_BACKEND
#define PUF_BACKEND PUF_CPU
#endif

typedef struct Env Env;
typedef struct Log Log;

typedef struct Agent {
#ifdef PT_LATE_OBS_T  // the game defines obs_t only after it has included this
  void* observations;
#else
  obs_t* observations;
#endif
  float *actions, *rewards, *terminals;
  unsigned char* action_mask;
  int policy;
} Agent;

void puf_init(Env* env, Dict* kwargs);
void puf_reset(Env* env);
void puf_step(Env* env);
void puf_render(Env* env);
void puf_close(Env* env);
void puf_log(Log* log, Dict* out);

#define puf_web_vsync() ((void)0)

static inline double dict_get(Dict* dict, const char* key) {
  return pt_dict_need(dict, key)->value;
}
