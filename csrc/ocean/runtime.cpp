// The part of the C library that an Ocean game gets from us, and its dictionaries.
//
// Within the game alone, `exit` returns to the trainer, `rand` has a state for each world, and
// `fopen` starts from the checkout's root.
#include "runtime.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "library.h"

namespace pt {
namespace {

constexpr int kLongestPath = 4096;
char root[kLongestPath] = ".";

struct Playing {
  jmp_buf* way_out;
  unsigned* random;
  unsigned spare_random;  // of a thread that the game itself has started
  char reason[2 * kLongestPath], path[2 * kLongestPath], missing[kLongestPath];
};
thread_local Playing playing;

unsigned* random_state() { return playing.random ? playing.random : &playing.spare_random; }

}  // namespace

void give_up(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(playing.reason, sizeof playing.reason, format, arguments);
  va_end(arguments);
  if (playing.way_out) _longjmp(*playing.way_out, 1);
  fprintf(stderr, "error: the game %s\n", playing.reason);
  _exit(1);
}

const char* from_root(const char* path) {
  if (path[0] == '/') return path;
  snprintf(playing.path, sizeof playing.path, "%s/%s", root, path);
  return playing.path;
}

}  // namespace pt

using namespace pt;

PT_EXPORT void pt_ocean_set_root(const char* folder) { snprintf(root, sizeof root, "%s", folder); }

// The last file that this thread could not open, or "".
PT_EXPORT const char* pt_ocean_missing_file() { return playing.missing; }

const char* pt_ocean_try(void (*body)(void*), void* context) {
  jmp_buf here;
  jmp_buf* const outer = playing.way_out;
  playing.way_out = &here;
  if (_setjmp(here)) {
    playing.way_out = outer;
    return playing.reason;
  }
  body(context);
  playing.way_out = outer;
  return nullptr;
}

void pt_ocean_draw_from(unsigned* state) { playing.random = state; }

// Each takes the name of libc's function, and is hidden from all but the game.
#define PT_NAMED(prefix, name) PT_NAMED_AS(prefix, name)
#define PT_NAMED_AS(prefix, name) asm(#prefix #name)
#define PT_REPLACE(type, name, ...)                                             \
  extern "C" type pt_##name(__VA_ARGS__) PT_NAMED(__USER_LABEL_PREFIX__, name); \
  type pt_##name(__VA_ARGS__)

PT_REPLACE(void, exit, int status) { give_up("called exit(%d)", status); }
PT_REPLACE(int, rand, void) { return rand_r(random_state()); }
PT_REPLACE(void, srand, unsigned seed) { *random_state() = seed; }
PT_REPLACE(FILE*, fopen, const char* path, const char* mode) {
  static const auto open = (FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, "fopen");
  FILE* const file = open(from_root(path), mode);
  if (!file) snprintf(playing.missing, sizeof playing.missing, "%s", from_root(path));
  return file;
}

Dict* create_dict(int) { return static_cast<Dict*>(calloc(1, sizeof(Dict))); }

static DictItem* look_up(Dict* dict, const char* key) {
  for (int i = 0; i < dict->size; ++i) {
    if (!strcmp(dict->items[i].key, key)) return dict->items + i;
  }
  return nullptr;
}

DictItem* dict_find(Dict* dict, const char* key) {
  DictItem* const item = look_up(dict, key);
  if (item) item->pt_was_read = 1;
  return item;
}

DictItem* pt_dict_need(Dict* dict, const char* key) {
  if (DictItem* item = dict_find(dict, key)) return item;
  give_up("needs the key %s. Set it in [env], or pass --env.%s VALUE", key, key);
}

const char* dict_get_str(Dict* dict, const char* key) {
  const char* const text = pt_dict_need(dict, key)->str;
  return text ? text : "";
}

DictItem* dict_item(Dict* dict, const char* key) {
  if (DictItem* item = look_up(dict, key)) return item;
  if (dict->size == dict->capacity) {
    dict->capacity = 2 * dict->capacity + 32;
    dict->items = static_cast<DictItem*>(realloc(dict->items, dict->capacity * sizeof(DictItem)));
  }
  DictItem* const item = dict->items + dict->size++;
  *item = {};
  item->key = strdup(key);
  return item;
}

DictItem* dict_set(Dict* dict, const char* key, double value) {
  DictItem* const item = dict_item(dict, key);
  free(item->str);
  item->value = value, item->str = nullptr, item->values = nullptr, item->len = 0;
  return item;
}

DictItem* dict_set_str(Dict* dict, const char* key, const char* text) {
  char* const copy = strdup(text);
  DictItem* const item = dict_item(dict, key);
  free(item->str);
  item->str = copy;
  return item;
}

// A list's numbers are the trainer's, and are shared. All that is copied counts as read.
void dict_copy(Dict* to, Dict* from) {
  *to = {};
  for (DictItem* item = from->items; item < from->items + from->size; ++item) {
    DictItem* const copy = dict_set(to, item->key, item->value);
    if (item->str) copy->str = strdup(item->str);
    copy->values = item->values, copy->len = item->len, item->pt_was_read = 1;
  }
}

void dict_clear(Dict* dict) {
  for (int i = 0; i < dict->size; ++i) {
    free(const_cast<char*>(dict->items[i].key));
    free(dict->items[i].str);
  }
  free(dict->items);
  *dict = {};
}
