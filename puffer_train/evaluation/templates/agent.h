// A policy trained by puffer-train, in C99 or C++. It allocates nothing, and writes only to its
// arguments. Each file that calls it holds a copy of the weights.
//
//   agent_state state;
//   agent_reset(&state);  // whenever an episode begins
//   agent_act(&state, observation, mask, action, outputs);
//
// @layout

#ifndef AGENT_DIGEST
#define AGENT_DIGEST

#ifdef AGENT_FEATURES
#error "Another exported agent has the same prefix. Export one of them under another file name."
#endif

#include <math.h>

// @sizes

// What agent_act returns. Unless it is AGENT_OK, nothing has been written.
#define AGENT_OK 0
#define AGENT_INVALID 1  // a number of the observation is not finite, or is none of its choices
#define AGENT_BLOCKED 2  // the mask leaves a discrete action no choice

#define AGENT_BLOCK 16  // rows of a matrix that are summed side by side
#define AGENT_LARGEST 3.40282347e+38f
#ifdef __cplusplus
#define AGENT_INT(x) static_cast<int>(x)
#else
#define AGENT_INT(x) (int)(x)
#endif

typedef struct {
  float hidden[AGENT_LAYERS][AGENT_MEMORY];
} agent_state;

// A measurement becomes (x - center) * scale, within the limit, and weighs one row of the encoder.
// A discrete feature goes from `center` to `limit`, and has a row for each of those choices.
typedef struct {
  int choices;
  float center, scale, limit;
} agent_feature;

static const agent_feature agent_features[AGENT_FEATURES] = {
    // @features
};

// A discrete action counts from `low`. A continuous one is center + radius * its row's output.
typedef struct {
  int row, choices, whole;
  float low, high, center, radius;
} agent_action;

static const agent_action agent_actions[AGENT_ACTIONS] = {
    // @actions
};

// @weights

// out = weights . in, for AGENT_BLOCK rows that lie column by column. Gives the next weights.
// Compilers turn the inner loop into vector instructions at -O2, as it reorders no sum.
static inline const float* agent_product(const float* w, const float* in, float* out) {
  float sums[AGENT_BLOCK] = {0.0f};
  for (int i = 0; i < AGENT_PADDED; i += 4, w += 4 * AGENT_BLOCK) {
    const float a = in[i], b = in[i + 1], c = in[i + 2], d = in[i + 3];
    for (int j = 0; j < AGENT_BLOCK; ++j) {
      const float front = w[j] * a + w[AGENT_BLOCK + j] * b;
      const float back = w[2 * AGENT_BLOCK + j] * c + w[3 * AGENT_BLOCK + j] * d;
      sums[j] += front + back;
    }
  }
  for (int j = 0; j < AGENT_BLOCK; ++j) out[j] = sums[j];
  return w;
}

static inline float agent_dot(const float* a, const float* b, int count) {
  float sum = 0.0f;
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

static inline void agent_add(float* stream, const float* row, float factor) {
  for (int i = 0; i < AGENT_WIDTH; ++i) stream[i] += row[i] * factor;
}

static inline float agent_clamp(float x, float low, float high) {
  return x > high ? high : x > low ? x : low;
}

// Past 80 the result is 0 or 1 anyway, and expf would write to errno.
static inline float agent_sigmoid(float x) {
  return 1.0f / (1.0f + expf(agent_clamp(-x, -80.0f, 80.0f)));
}

// @cell

static inline int agent_check(const float* observation, const unsigned char* mask) {
  for (int i = 0; i < AGENT_FEATURES; ++i) {
    const float x = observation[i];
    if (!(fabsf(x) <= AGENT_LARGEST)) return AGENT_INVALID;
    if (!agent_features[i].choices) continue;
    if (floorf(x) < x || x < agent_features[i].center || x > agent_features[i].limit) {
      return AGENT_INVALID;
    }
  }
  for (int i = 0; mask && i < AGENT_ACTIONS; ++i) {
    int legal = !agent_actions[i].choices;
    for (int j = 0; j < agent_actions[i].choices; ++j) legal |= mask[agent_actions[i].row + j];
    if (!legal) return AGENT_BLOCKED;
  }
  return AGENT_OK;
}

static inline void agent_encode(const float* observation, float* stream) {
  int row = 1;  // after the bias
  for (int i = 0; i < AGENT_WIDTH; ++i) stream[i] = agent_encoder[0][i];
  for (int i = 0; i < AGENT_FEATURES; ++i) {
    const float x = observation[i] - agent_features[i].center, limit = agent_features[i].limit;
    if (agent_features[i].choices) {
      agent_add(stream, agent_encoder[row + AGENT_INT(x)], 1.0f);
      row += agent_features[i].choices;
    } else {
      agent_add(stream, agent_encoder[row++],
                agent_clamp(x * agent_features[i].scale, -limit, limit));
    }
  }
}

static inline void agent_decode(const float* stream, const unsigned char* mask, float* action,
                                float* outputs) {
  for (int i = 0; i < AGENT_ACTIONS; ++i) {
    int row = agent_actions[i].row, found = 0;
    float best = 0.0f, choice = agent_actions[i].low;
    for (int j = 0; j < agent_actions[i].choices; ++j, ++row, choice += 1.0f) {
      const float logit = agent_dot(agent_decoder[row], stream, AGENT_WIDTH);
      if (outputs) outputs[row] = logit;
      if ((mask && !mask[row]) || (found && !(logit > best))) continue;
      found = 1;
      best = logit;
      action[i] = choice;
    }
    if (!agent_actions[i].choices) {
      float mean = agent_dot(agent_decoder[row], stream, AGENT_WIDTH);
      mean = agent_actions[i].center + agent_actions[i].radius * mean;
      if (outputs) outputs[row] = mean;
      mean = agent_clamp(mean, agent_actions[i].low, agent_actions[i].high);
      action[i] = agent_actions[i].whole ? rintf(mean) : mean;
    }
  }
}

static inline void agent_reset(agent_state* state) {
  for (int layer = 0; layer < AGENT_LAYERS; ++layer) {
    for (long i = 0; i < AGENT_MEMORY; ++i) state->hidden[layer][i] = 0.0f;
  }
}

// One step: the likeliest legal action. `mask` and `outputs` may be null.
static inline int agent_act(agent_state* state, const float* observation, const unsigned char* mask,
                            float* action, float* outputs) {
  float stream[AGENT_WIDTH], normed[AGENT_PADDED] = {0.0f};
  const int status = agent_check(observation, mask);
  if (status != AGENT_OK) return status;
  agent_encode(observation, stream);
  for (int layer = 0; layer < AGENT_LAYERS; ++layer) {
    const float square = agent_dot(stream, stream, AGENT_WIDTH) * AGENT_SHARE;
    const float factor = 1.0f / sqrtf(square + 1e-5f);
    for (int i = 0; i < AGENT_WIDTH; ++i) normed[i] = stream[i] * factor;
    agent_cell(agent_layers[layer], normed, state->hidden[layer], stream);
  }
  agent_decode(stream, mask, action, outputs);
  return AGENT_OK;
}

#endif
