// How a game declares its [env] keys, one a line. Public: see docs/game-contract.md.
#pragma once

#include "maths.h"

namespace puffer {

// A constant table from a file, shared by all worlds.
template <class T>
struct Array {
  const T* data = nullptr;
  int rows = 0, columns = 0;

  PT_INLINE int size() const { return rows * columns; }
  PT_INLINE T operator[](int index) const { return data[index]; }
  PT_INLINE T at(int row, int column) const { return data[row * columns + column]; }
};

}  // namespace puffer

namespace pt {

// Mirrored in puffer_train/games/interface.py.
struct Declaration {
  enum Kind : i32 { kTunable, kSize, kArray };
  const char *name, *type, *help, *file;
  double low, high;
  Kind kind;
  i32 offset;
};

// Each declaration is an overload on a slot of its own, which lets the host list them in order.
template <int kIndex>
struct Slot {};

}  // namespace pt

#ifdef __CUDACC__
#define PT_DECLARE(kind, type, name, file, low, high, help) static_assert(true, "")
#else
#define PT_DECLARE(kind, type, name, file, low, high, help)                                   \
  ::pt::Declaration pt_declaration(::pt::Slot<__COUNTER__>) const {                           \
    return {#name,                                                                            \
            ::pt::type_name(static_cast<const type*>(nullptr)),                               \
            help,                                                                             \
            file,                                                                             \
            double(low),                                                                      \
            double(high),                                                                     \
            ::pt::Declaration::kind,                                                          \
            int(reinterpret_cast<const char*>(&name) - reinterpret_cast<const char*>(this))}; \
  }                                                                                           \
  static_assert(true, "")

namespace pt {
// As NumPy names them.
constexpr const char* type_name(const float*) { return "float32"; }
constexpr const char* type_name(const int*) { return "int32"; }
constexpr const char* type_name(const bool*) { return "bool"; }
constexpr const char* type_name(const u8*) { return "uint8"; }
}  // namespace pt
#endif

// An int, float or bool that may change during a run.
#define PUFFER_PARAMETER(type, name, value, low, high, help) \
  type name = value;                                         \
  PT_DECLARE(kTunable, type, name, "", low, high, help)

// An int that is fixed for a run, as one that sets a size must be. A GPU compiles it in.
#define PUFFER_SIZE(name, value, low, high, help) \
  int name = value;                               \
  PT_DECLARE(kSize, int, name, "", low, high, help)

// An Array of float, int or puffer::u8. `file` is the default, beside the header; "" is none.
#define PUFFER_ARRAY(type, name, file, help) \
  ::puffer::Array<type> name;                \
  PT_DECLARE(kArray, type, name, file, 0, 0, help)
