// In the form of Ocean 5.0: each agent opens one of three doors, of which one is locked. The first
// agent's episodes last one step, the second's two, and so on.
typedef float obs_t;
#include "pufferenv.h"
#include "raymath.h"

#define OBS_SIZE 3
#define NUM_ATNS 2
#define ACT_SIZES {3, 2}

static int worlds_made;

struct Log {
  float score, locked_out, n;
};

struct Env {
  Log log;
  Agent agents[4];
  int num_agents, tag, boundary_reached, age, locked[4];
  unsigned rng;
  double* prizes;
  char title[20];
};

void puf_init(Env* env, Dict* keys) {
  env->num_agents = dict_get(keys, "num_agents");
  env->prizes = dict_find(keys, "prizes")->values;
  snprintf(env->title, sizeof env->title, "%s", dict_get_str(keys, "title"));
  ++worlds_made;
}

void puf_reset(Env* env) {
  for (int i = 0; i < env->num_agents; ++i) {
    env->locked[i] = (rand_r(&env->rng) >> 8) % 3;
    for (int door = 0; door < 3; ++door) {
      env->agents[i].observations[door] = door == env->locked[i];
      env->agents[i].action_mask[door] = door != env->locked[i];
    }
  }
}

void puf_step(Env* env) {
  ++env->age;
  for (int i = 0; i < env->num_agents; ++i) {
    const Agent agent = env->agents[i];
    const int door = agent.actions[0];
    *agent.rewards = env->prizes[door], *agent.terminals = env->age % (i + 1) == 0;
    env->log.score += *agent.rewards, env->log.locked_out += door == env->locked[i], ++env->log.n;
  }
  puf_reset(env);
}

void puf_render(Env* env) {
  InitWindow(40, 40, env->title);
  RenderTexture2D sheet = LoadRenderTexture(20, 20);
  BeginTextureMode(sheet);
  DrawRectangle(0, 0, 20, 5, RED);
  EndTextureMode();
  BeginDrawing();
  ClearBackground(BLACK);
  DrawTextureRec(sheet.texture, (Rectangle){0, 0, 20, -20}, Vector2Zero(), WHITE);
  BeginMode2D((Camera2D){{20, 20}, {0, 0}, 0, 2});
  BeginScissorMode(20, 20, 10, 20);
  DrawRectangle(0, 0, 10, 5, Fade(WHITE, 0.5f));
  EndScissorMode();
  EndMode2D();
  DrawText(env->title, 0, 100, 10, WHITE);
  EndDrawing();
  UnloadRenderTexture(sheet);
}

void puf_close(Env* env) {}

void puf_log(Log* log, Dict* out) {
  dict_set(out, "score", log->score);
  dict_set(out, "locked_out", log->locked_out);
  dict_set(out, "worlds_made", worlds_made);
}
