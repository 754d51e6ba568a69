// The build writes this file from puffer_train/core/schema.py, which explains each field.
#pragma once

#include "portable.h"

namespace pt {

struct RolloutView {
  float* initial_state;
  float* features;
  unsigned char* pixels;
  bool* masks;
  bool* resets;
  float* actions;
  float* logprobs;
  float* values;
  float* rewards;
  float* next_values;
  bool* ended;
  bool* valid;
  float* magnitudes;
};

struct MinibatchView {
  i64* rows;
  float* weights;
  float* advantages;
  float* returns;
  float* advantage_moments;
  float* valid_count;
  float* ratios;
  float* statistics;
};

struct LossCoefficients {
  float clip_coef;
  float vf_clip_coef;
  float vf_coef;
  float ent_coef;
};

struct Settings {
  LossCoefficients loss;
  float learning_rate;
  float vector_learning_rate;
  float momentum;
  float max_grad_norm;
  float gamma;
  float gae_lambda;
  float vtrace_rho_clip;
  float vtrace_c_clip;
  float reward_clip;
  float prio_alpha;
  float prio_beta;
};

enum Statistic {
  kPolicyLoss,
  kValueLoss,
  kEntropy,
  kApproxKl,
  kClipFraction,
  kReplayError,
  kStatistics,
};

enum Total {
  kEpisodes,
  kEpisodeReturn,
  kEpisodeReturnSquared,
  kEpisodeLength,
  kUnfinished,
  kFirstMetric,
};

}  // namespace pt
