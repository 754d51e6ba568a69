// In the form of Ocean 4.0: walk along a corridor to the beacon. Its observation is its state.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "raylib.h"

#define LONGEST 9
enum { NONE, CRASH, QUIT, SOLID, BAD_REWARD, LIBC_RANDOM };

typedef struct {
  float reached, steps, n;
} Log;

typedef struct {
  Log log;
  unsigned char* observations;
  float *actions, *rewards, *terminals;
  int num_agents, patience, mischief, length, steps, age;
  unsigned rng;
  Texture2D flag;
} Beacon;

static int find(const unsigned char* cells) {
  return (const unsigned char*)memchr(cells, 200, LONGEST) - cells;
}

void c_reset(Beacon* env) {
  FILE* file = fopen("resources/beacon/length.txt", "r");
  if (!file || fscanf(file, "%d", &env->length) != 1) exit(3);
  fclose(file);
  const int draw = env->mischief == LIBC_RANDOM ? rand() : rand_r(&env->rng);
  memset(env->observations, 0, 2 * LONGEST);
  env->observations[env->length / 2] = 200;
  env->observations[LONGEST + (draw >> 8) % 2 * (env->length - 1)] = 200;
  env->steps = 0;
}

void c_step(Beacon* env) {
  if (++env->age == 40) {
    if (env->mischief == CRASH) *(volatile int*)0 = 1;
    if (env->mischief == QUIT) exit(7);
    if (env->mischief == BAD_REWARD) env->rewards[0] = NAN;
  }
  int place = find(env->observations);
  env->observations[place] = 0;
  place += env->actions[0] ? place + 1 < env->length : -(place > 0);
  env->observations[place] = 200;
  const bool reached = place == find(env->observations + LONGEST);
  if (++env->steps < env->patience && !reached) return;
  env->rewards[0] += reached, env->terminals[0] = 1;
  env->log.reached += reached, env->log.steps += env->steps, env->log.n += 1;
  c_reset(env);
}

void c_render(Beacon* env) {
  if (!IsWindowReady()) {
    InitWindow(10 * env->length, 40, "beacon");
    SetTargetFPS(5);
    env->flag = LoadTexture("resources/beacon/flag.png");
  }
  if (IsKeyDown(KEY_ESCAPE)) exit(0);
  BeginDrawing();
  ClearBackground((Color){0, 100, 0, 255});
  if (env->mischief == SOLID) DrawCube((Vector3){0}, 1, 1, 1, RED);
  DrawRectangle(10 * find(env->observations), 0, 10, 10, WHITE);
  DrawTextureEx(env->flag, (Vector2){0, 10}, 0, 10, WHITE);
  DrawText(TextFormat("step %d", env->steps), 0, 25, 10, YELLOW);
  EndDrawing();
}

void c_close(Beacon* env) {
  if (IsWindowReady()) CloseWindow();
}
