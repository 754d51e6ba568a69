// How a C++ function becomes callable from Python, as `cpu.kernel("name")(arguments...)`:
//
//   namespace pt::PT_ISA {
//   static void scale(float* x, i64 n, float factor) { ... }
//   PT_KERNEL("scale", scale);
//   }
//
// Parameters are pointers, integers, bools and floats. The result is nothing, an integer, a float,
// a `const char*` (a str in Python) or another pointer (an int). A kernel runs without the GIL, and
// may throw outside `parallel_for`.
#pragma once

#include <type_traits>
#include <utility>

#include "portable.h"

// The instruction set that this object is compiled for, and the namespace that keeps it apart.
#ifndef PT_ISA
#define PT_ISA baseline
#endif

namespace pt {

enum class Isa { baseline, avx2, avx512 };
enum class Kind : char { nothing, integer, real, text, pointer };

union Value {
  i64 integer;
  double real;
  void* pointer;
};

constexpr int kMaxKernelArguments = 48;

struct Kernel {
  const char* name;
  Isa isa;
  int count;
  const Kind* kinds;  // of the result, then of each of the `count` parameters
  Value (*call)(const Value* arguments);
};

void register_kernel(const Kernel* kernel);

namespace binding {

template <class T>
constexpr Kind kind_of() {
  if (std::is_void_v<T>) return Kind::nothing;
  if (std::is_same_v<T, const char*>) return Kind::text;
  if (std::is_pointer_v<T>) return Kind::pointer;
  return std::is_floating_point_v<T> ? Kind::real : Kind::integer;
}

template <class T>
PT_INLINE T unpack(Value value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(value.pointer);
  } else if constexpr (std::is_floating_point_v<T>) {
    return T(value.real);
  } else {
    return T(value.integer);
  }
}

template <class T>
PT_INLINE Value pack(T result) {
  Value value;
  if constexpr (std::is_pointer_v<T>) {
    value.pointer = const_cast<void*>(reinterpret_cast<const void*>(result));
  } else if constexpr (std::is_floating_point_v<T>) {
    value.real = result;
  } else {
    value.integer = i64(result);
  }
  return value;
}

template <auto function, class Signature = decltype(function)>
struct Bound;

template <auto function, class Result, class... Parameters>
struct Bound<function, Result (*)(Parameters...)> {
  static_assert(sizeof...(Parameters) <= kMaxKernelArguments);
  static constexpr Kind kinds[] = {kind_of<Result>(), kind_of<Parameters>()...};

  template <std::size_t... I>
  static PT_INLINE Value apply([[maybe_unused]] const Value* values, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<Result>) {
      function(unpack<Parameters>(values[I])...);
      return {};
    } else {
      return pack(function(unpack<Parameters>(values[I])...));
    }
  }

  static Value call(const Value* values) {
    return apply(values, std::index_sequence_for<Parameters...>{});
  }

  static constexpr Kernel describe(const char* name, Isa isa) {
    return {name, isa, sizeof...(Parameters), kinds, call};
  }
};

}  // namespace binding
}  // namespace pt

// Registration runs at import, on processors that may lack this object's instructions.
#ifdef __x86_64__
#define PT_AT_IMPORT __attribute__((constructor, target("no-avx")))
#else
#define PT_AT_IMPORT __attribute__((constructor))
#endif

#define PT_KERNEL(name, ...) PT_KERNEL_EXPANDED(__COUNTER__, name, __VA_ARGS__)
#define PT_KERNEL_EXPANDED(id, name, ...) PT_KERNEL_NUMBERED(id, name, __VA_ARGS__)
#define PT_KERNEL_NUMBERED(id, name, ...)                                                 \
  static constexpr ::pt::Kernel pt_kernel_##id =                                          \
      ::pt::binding::Bound<&__VA_ARGS__>::describe(name, ::pt::Isa::PT_ISA);              \
  PT_AT_IMPORT static void pt_register_##id() { ::pt::register_kernel(&pt_kernel_##id); } \
  static_assert(true)
