// The dictionaries in which an Ocean game gets its [env] keys and gives its log. runtime.cpp has
// the functions. Mirrored in puffer_train/games/ocean/library.py.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

typedef struct DictItem {
  const char* key;
  double value;
  void* ptr;
  char* str;
  double* values;  // of a list
  int len;
  int pt_was_read;
} DictItem;

typedef struct Dict {
  DictItem* items;
  int size, capacity;
} Dict;

#pragma GCC visibility push(default)
Dict* create_dict(int capacity);
DictItem* dict_set(Dict* dict, const char* key, double value);
DictItem* dict_set_str(Dict* dict, const char* key, const char* text);
void dict_clear(Dict* dict);
#pragma GCC visibility pop

DictItem* dict_find(Dict* dict, const char* key);  // or null
DictItem* dict_item(Dict* dict, const char* key);  // or a new one
DictItem* pt_dict_need(Dict* dict, const char* key);
const char* dict_get_str(Dict* dict, const char* key);
void dict_copy(Dict* to, Dict* from);

#ifdef __cplusplus
}
#endif
