// The extension: it finds a registered kernel for an instruction set, and calls it from Python.
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "cpu/kernel.h"

namespace py = pybind11;

namespace pt {
namespace {

std::vector<const Kernel*>& kernels() {
  static std::vector<const Kernel*> registered;
  return registered;
}

Isa best_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return Isa::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::avx2;
#endif
  return Isa::baseline;
}

// Of None, an int, anything with a contiguous buffer (arrays, bytes, ctypes), or a tensor.
void* address(PyObject* object) {
  if (object == Py_None) return nullptr;
  if (PyLong_Check(object)) return PyLong_AsVoidPtr(object);
  if (PyObject_CheckBuffer(object)) {
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_C_CONTIGUOUS)) return nullptr;
    void* start = view.buf;
    PyBuffer_Release(&view);
    return start;
  }
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  const auto number =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(object, data_ptr));
  return number ? PyLong_AsVoidPtr(number.ptr()) : nullptr;
}

// Leaves a Python error set if the object is not of the kind.
Value from_python(Kind kind, PyObject* object) {
  Value value;
  if (kind == Kind::real) {
    value.real = PyFloat_AsDouble(object);
  } else if (kind == Kind::integer) {
    value.integer = i64(PyLong_AsUnsignedLongLongMask(object));
  } else if (kind == Kind::text && PyUnicode_Check(object)) {
    value.pointer = const_cast<char*>(PyUnicode_AsUTF8(object));
  } else {
    value.pointer = address(object);
  }
  return value;
}

py::object to_python(Kind kind, Value value) {
  if (kind == Kind::integer) return py::int_(value.integer);
  if (kind == Kind::real) return py::float_(value.real);
  if (kind == Kind::pointer) return py::int_(reinterpret_cast<size_t>(value.pointer));
  if (kind == Kind::text && value.pointer) return py::str(static_cast<char*>(value.pointer));
  return py::none();
}

py::object call(const Kernel& kernel, const py::args& arguments) {
  if (arguments.size() != size_t(kernel.count)) {
    throw py::type_error(std::string(kernel.name) + " takes " + std::to_string(kernel.count) +
                         " arguments, not " + std::to_string(arguments.size()));
  }
  Value values[kMaxKernelArguments];
  for (int i = 0; i < kernel.count; ++i) {
    values[i] = from_python(kernel.kinds[i + 1], PyTuple_GET_ITEM(arguments.ptr(), i));
    if (PyErr_Occurred()) {
      const std::string place = std::string(kernel.name) + ", argument " + std::to_string(i);
      py::raise_from(PyExc_TypeError, (place + ": a value of the wrong kind").c_str());
      throw py::error_already_set();
    }
  }
  Value result;
  {
    py::gil_scoped_release released;
    result = kernel.call(values);
  }
  return to_python(kernel.kinds[0], result);
}

// Every kernel by name, each in its newest form that is no newer than `isa`.
py::dict kernels_for(int isa) {
  py::dict found;
  for (int level = 0; level <= isa && level <= int(best_isa()); ++level) {
    for (const Kernel* kernel : kernels()) {
      if (int(kernel->isa) != level) continue;
      found[kernel->name] =
          py::cpp_function([kernel](const py::args& arguments) { return call(*kernel, arguments); },
                           py::name(kernel->name));
    }
  }
  return found;
}

}  // namespace

void register_kernel(const Kernel* kernel) { kernels().push_back(kernel); }

}  // namespace pt

PYBIND11_MODULE(_native, module) {
  module.def("best_isa", [] { return int(pt::best_isa()); });
  module.def("kernels_for", pt::kernels_for);
}
