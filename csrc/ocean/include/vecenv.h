// What a game in the form of Ocean 4.0 expects of the header with this name.
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "pt_dict.h"

#define dict_get pt_dict_need
#define dict_get_unsafe dict_find

// OBS_TENSOR_T is one of these. Only the type of an element matters here.
typedef float FloatTensor;
typedef unsigned char ByteTensor;
typedef int IntTensor;
typedef long LongTensor;

#ifdef OBS_SIZE
void my_init(Env* env, Dict* kwargs);
void my_log(Log* log, Dict* out);
#endif
