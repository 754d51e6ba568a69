// A rectified layer, which remembers nothing.
static inline void agent_cell(const float* w, const float* normed, float* hidden, float* stream) {
  (void)hidden;
  for (int first = 0; first < AGENT_WIDTH; first += AGENT_BLOCK) {
    float sums[AGENT_BLOCK];
    w = agent_product(w, normed, sums);
    for (int i = 0; i < AGENT_BLOCK && first + i < AGENT_WIDTH; ++i) {
      stream[first + i] += sums[i] > 0.0f ? sums[i] : 0.0f;
    }
  }
}
