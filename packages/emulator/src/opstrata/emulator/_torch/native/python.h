// The few functions of Python's that the device calls, so that building it needs no Python.h.
#pragma once

#include <cstddef>
#include <memory>

extern "C" {
using PyObject = struct _object;

int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyGILState_GetThisThreadState();
void PyErr_Clear();
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyEval_GetFrame();
PyObject* PyFrame_GetBack(PyObject*);
PyObject* PyFrame_GetCode(PyObject*);
int PyFrame_GetLineNumber(PyObject*);
PyObject* PyObject_GetAttrString(PyObject*, const char*);
PyObject* PyDict_GetItemString(PyObject*, const char*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, std::ptrdiff_t*);
}

namespace emulator {

class HeldGil {
 public:
  HeldGil() : state_(PyGILState_Ensure()) {}
  ~HeldGil() { PyGILState_Release(state_); }

 private:
  int state_;
};

struct DropReference {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Reference = std::unique_ptr<PyObject, DropReference>;

}  // namespace emulator
