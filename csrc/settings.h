// The continuous settings in force, in the order of puffer_train/backend/settings.py.
#pragma once

namespace pt {

// A limit that is off is infinite.
struct LossCoefficients {
  float clip_coef, vf_clip_coef, vf_coef, ent_coef;
};

struct Settings {
  LossCoefficients loss;
  float learning_rate, vector_learning_rate, momentum, max_grad_norm;
  float gamma, gae_lambda, vtrace_rho_clip, vtrace_c_clip;
  float reward_clip, prio_alpha, prio_beta;
};

}  // namespace pt
