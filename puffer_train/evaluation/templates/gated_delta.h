#define AGENT_HEAD 32  // the size of a key, and of a value

static inline const float* agent_vector(const float* w, const float* normed, float* out) {
  return agent_product(agent_product(w, normed, out), normed, out + AGENT_BLOCK);
}

static inline void agent_normalize(float* x) {
  const float factor = 1.0f / sqrtf(agent_dot(x, x, AGENT_HEAD) + 1e-6f);
  for (int i = 0; i < AGENT_HEAD; ++i) x[i] *= factor;
}

// A gated delta layer. Each head has the rows of its query, key and value, of its decay and of its
// strength of writing; the decay's rate and bias; and its columns of the output matrix.
static inline void agent_cell(const float* w, const float* normed, float* hidden, float* stream) {
  for (int first = 0; first < AGENT_WIDTH; first += AGENT_HEAD) {
    float query[AGENT_HEAD], key[AGENT_HEAD], value[AGENT_HEAD], out[AGENT_HEAD];
    float elapsed, decay, strength;
    w = agent_vector(agent_vector(agent_vector(w, normed, query), normed, key), normed, value);
    agent_normalize(query);
    agent_normalize(key);
    elapsed = agent_dot(w, normed, AGENT_WIDTH) + w[2 * AGENT_WIDTH + 1];
    if (elapsed <= 20.0f) elapsed = log1pf(expf(agent_clamp(elapsed, -80.0f, 20.0f)));
    decay = expf(agent_clamp(-w[2 * AGENT_WIDTH] * elapsed, -80.0f, 0.0f));
    strength = agent_sigmoid(agent_dot(w + AGENT_WIDTH, normed, AGENT_WIDTH));
    w += 2 * AGENT_WIDTH + 2;

    // `value` becomes what the decayed matrix lacks under this key.
    for (int k = 0; k < AGENT_HEAD; ++k) {
      for (int v = 0; v < AGENT_HEAD; ++v) value[v] -= hidden[k * AGENT_HEAD + v] * decay * key[k];
    }
    for (int v = 0; v < AGENT_HEAD; ++v) out[v] = 0.0f;
    for (int k = 0; k < AGENT_HEAD; ++k, hidden += AGENT_HEAD) {
      for (int v = 0; v < AGENT_HEAD; ++v) {
        hidden[v] = hidden[v] * decay + key[k] * strength * value[v];
        out[v] += hidden[v] * query[k];
      }
    }
    for (int v = 0; v < AGENT_HEAD; ++v, w += AGENT_WIDTH) agent_add(stream, w, out[v]);
  }
}
