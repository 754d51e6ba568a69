// The extension: it finds a registered kernel for an instruction set, and calls it from Python.
// It keeps to Python's stable ABI, so one build serves every version from 3.11.
#include <Python.h>

#include <stdexcept>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/kernel.h"

namespace pt {
namespace {

struct Registered {
  const Kernel* kernel;
  PyMethodDef method;
};

// Complete before Python imports the module, so its elements then stay where they are.
std::vector<Registered>& kernels() {
  static std::vector<Registered> registered;
  return registered;
}

// Not by __builtin_cpu_supports, which may find nothing in a library that Zig has linked.
Isa best_isa() {
#ifdef __x86_64__
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xE6;  // registers that the system must save
  const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned basic, extended, saved, unused[3];
  if (!__get_cpuid(1, unused, unused + 1, &basic, unused + 2) ||
      !__get_cpuid_count(7, 0, unused, &extended, unused + 1, unused + 2) ||
      !all(basic, bit_OSXSAVE | bit_FMA | bit_F16C)) {
    return Isa::baseline;
  }
  asm volatile("xgetbv" : "=a"(saved), "=d"(unused[0]) : "c"(0));
  if (all(saved, kZmmState) &&
      all(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    return Isa::avx512;
  }
  if (all(saved, kYmmState) && all(extended, bit_AVX2)) return Isa::avx2;
#endif
  return Isa::baseline;
}

bool is_built(Isa isa) {
  for (const Isa built : {PT_BUILT_ISAS}) {
    if (built == isa) return true;
  }
  return false;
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
  PyObject* number = PyObject_CallMethodObjArgs(object, data_ptr, nullptr);
  if (!number) return nullptr;
  void* start = PyLong_AsVoidPtr(number);
  Py_DECREF(number);
  return start;
}

// Leaves a Python error set if the object is not of the kind.
Value from_python(Kind kind, PyObject* object) {
  Value value;
  if (kind == Kind::real) {
    value.real = PyFloat_AsDouble(object);
  } else if (kind == Kind::integer) {
    value.integer = i64(PyLong_AsUnsignedLongLongMask(object));
  } else if (kind == Kind::text && PyUnicode_Check(object)) {
    value.pointer = const_cast<char*>(PyUnicode_AsUTF8AndSize(object, nullptr));
  } else {
    value.pointer = address(object);
  }
  return value;
}

PyObject* to_python(Kind kind, Value value) {
  if (kind == Kind::integer) return PyLong_FromLongLong(value.integer);
  if (kind == Kind::real) return PyFloat_FromDouble(value.real);
  if (kind == Kind::pointer) return PyLong_FromVoidPtr(value.pointer);
  if (kind == Kind::text && value.pointer) {
    return PyUnicode_FromString(static_cast<char*>(value.pointer));
  }
  return Py_NewRef(Py_None);
}

// Replaces the error that `from_python` left with one that names the place too.
PyObject* refuse_argument(const Kernel& kernel, int index) {
  PyObject *type, *cause, *traceback;
  PyErr_Fetch(&type, &cause, &traceback);
  PyErr_NormalizeException(&type, &cause, &traceback);
  PyErr_Format(PyExc_TypeError, "%s, argument %d: a value of the wrong kind (%S)", kernel.name,
               index, cause);
  for (PyObject* fetched : {type, cause, traceback}) Py_XDECREF(fetched);
  return nullptr;
}

struct WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();
  // Taking the GIL back ends a daemon thread at exit, by unwinding it.
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state); }
};

// `self` is the kernel's address.
PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  const Kernel& kernel = *static_cast<const Kernel*>(PyLong_AsVoidPtr(self));
  if (count != kernel.count) {
    return PyErr_Format(PyExc_TypeError, "%s takes %d arguments, not %zd", kernel.name,
                        kernel.count, count);
  }
  Value values[kMaxKernelArguments], result;
  for (int i = 0; i < kernel.count; ++i) {
    values[i] = from_python(kernel.kinds[i + 1], arguments[i]);
    if (PyErr_Occurred()) return refuse_argument(kernel, i);
  }
  try {
    const WithoutGil released;
    result = kernel.call(values);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::logic_error& error) {
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return to_python(kernel.kinds[0], result);
}

bool add_kernel(PyObject* found, Registered& entry) {
  PyObject* self = PyLong_FromVoidPtr(const_cast<Kernel*>(entry.kernel));
  PyObject* function = self ? PyCFunction_New(&entry.method, self) : nullptr;
  const bool added = function && !PyDict_SetItemString(found, entry.kernel->name, function);
  Py_XDECREF(function);
  Py_XDECREF(self);
  return added;
}

// Every kernel by name, in its form for an instruction set or else the one that all share. There
// are none for a set that the processor lacks or that was not built.
PyObject* kernels_for(PyObject*, PyObject* number) {
  const Isa wanted = Isa(PyLong_AsLong(number));
  PyObject* found = PyErr_Occurred() ? nullptr : PyDict_New();
  if (!found || wanted > best_isa() || !is_built(wanted)) return found;
  for (const Isa isa : {Isa::baseline, wanted}) {
    for (Registered& entry : kernels()) {
      if (entry.kernel->isa == isa && !add_kernel(found, entry)) {
        Py_DECREF(found);
        return nullptr;
      }
    }
  }
  return found;
}

PyMethodDef functions[] = {
    {"best_isa", [](PyObject*, PyObject*) { return PyLong_FromLong(long(best_isa())); },
     METH_NOARGS, nullptr},
    {"kernels_for", kernels_for, METH_O, nullptr},
    {}};

PyModuleDef module{PyModuleDef_HEAD_INIT, "_native", nullptr, 0, functions, {}, {}, {}, {}};

}  // namespace

void register_kernel(const Kernel* kernel) {
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call));
  kernels().push_back({kernel, {kernel->name, function, METH_FASTCALL, nullptr}});
}

}  // namespace pt

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&pt::module); }
