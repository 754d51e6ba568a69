#include "beacon.h"
#define OBS_SIZE (2 * LONGEST)
#define NUM_ATNS 1
#define ACT_SIZES {2}
#define OBS_TENSOR_T ByteTensor

#define Env Beacon
#include "vecenv.h"

void my_init(Env* env, Dict* keys) {
  env->num_agents = 1;
  env->patience = dict_get(keys, "patience")->value;
  DictItem* mischief = dict_get_unsafe(keys, "mischief");
  env->mischief = mischief ? mischief->value : 0;
  printf("a beacon is lit\n");
}

void my_log(Log* log, Dict* out) {
  dict_set(out, "score", log->reached);
  dict_set(out, "steps", log->steps);
}
