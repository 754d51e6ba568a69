// A MinGRU layer. Each block of units has its candidates' rows, then those of its two gates.
static inline void agent_cell(const float* w, const float* normed, float* hidden, float* stream) {
  for (int first = 0; first < AGENT_WIDTH; first += AGENT_BLOCK) {
    float sums[3][AGENT_BLOCK];
    for (int part = 0; part < 3; ++part) w = agent_product(w, normed, sums[part]);
    for (int i = 0; i < AGENT_BLOCK && first + i < AGENT_WIDTH; ++i) {
      const float candidate = sums[0][i] >= 0.0f ? sums[0][i] + 0.5f : agent_sigmoid(sums[0][i]);
      hidden[first + i] += agent_sigmoid(sums[1][i]) * (candidate - hidden[first + i]);
      stream[first + i] += agent_sigmoid(sums[2][i]) * hidden[first + i];
    }
  }
}
