#include "order/lines.h"

#include <sstream>
#include <unordered_map>
#include <unordered_set>

#include "python.h"

namespace emulator::order {
namespace {

// A caller that is further out than this, as beyond a module's hooks, says little about the line.
constexpr int kFarthestCaller = 4;

// The GIL guards these two.
auto& machinery = *new std::unordered_set<std::string>;
auto& files = *new std::unordered_map<PyObject*, const char*>;  // By code object, which it keeps.

std::string text_of(PyObject* text) {
  const char* bytes = text ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
  if (!bytes) PyErr_Clear();
  return bytes ? bytes : "";
}

bool is_machinery(std::string module) {
  while (!machinery.contains(module)) {
    const std::size_t dot = module.rfind('.');
    if (dot == std::string::npos) return false;
    module.resize(dot);
  }
  return true;
}

// Null if the frame's code is not the user's.
const char* users_file(PyObject* frame) {
  Reference code(PyFrame_GetCode(frame));
  if (const auto known = files.find(code.get()); known != files.end()) return known->second;
  const Reference globals(PyObject_GetAttrString(frame, "f_globals"));
  const Reference name(PyObject_GetAttrString(code.get(), "co_filename"));
  std::string module = text_of(PyDict_GetItemString(globals.get(), "__name__"));
  const bool is_generated = module.empty();  // As by torch.fx and Inductor.
  if (module == "__main__") module = text_of(PyDict_GetItemString(globals.get(), "__package__"));
  if (is_generated || is_machinery(module)) return files[code.release()] = nullptr;
  return files[code.release()] = interned(text_of(name.get()));
}

}  // namespace

Lines users_lines() {
  Lines lines;
  if (!PyGILState_GetThisThreadState()) return lines;
  const HeldGil held;
  PyObject* innermost = PyEval_GetFrame();
  Py_IncRef(innermost);
  int distance = 0;
  for (Reference frame(innermost); frame; frame.reset(PyFrame_GetBack(frame.get()))) {
    if (const char* file = users_file(frame.get()))
      lines[distance > 0] = {file, PyFrame_GetLineNumber(frame.get())};
    if (lines[1].file || (lines[0].file && ++distance > kFarthestCaller)) break;
  }
  return lines;
}

const char* interned(const std::string& text) {
  static auto& texts = *new std::unordered_set<std::string>;
  const std::lock_guard held(lock);
  return texts.insert(text).first->c_str();
}

// The packages and modules that are not the user's, between spaces.
EXPORTED void set_machinery(const char* names) {
  std::istringstream words(names);
  for (std::string name; words >> name;) machinery.insert(name);
}

}  // namespace emulator::order
