// A vector machine whose registers hold whole Triton tensors.
//
// Python lowers a kernel to a flat list of instructions (see _lowering/). Each instruction is one
// loop over the lanes of its registers. A Program is one point of the grid: its registers and its
// place in that list, so it can be put aside while it waits for another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

using Index = std::int64_t;
using Byte = std::uint8_t;

// Beside each lane lies a mark, which says why its value cannot be trusted. Zero is no mark.
// Marks follow the values, and are reported only where they reach memory or a branch.
using Mark = std::uint8_t;
constexpr Mark kOverflowed = 1;  // A 32-bit integer wrapped, which matters only in an address.
constexpr Mark kFirstHazard = 2;
constexpr Mark kFirstFault = 160;

struct Register {
  Index offset;  // In bytes from the start of a program's frame; negative for no register.
  Index number;
  Index lanes;
  Index width;  // Of one lane, in bytes.

  explicit operator bool() const { return offset >= 0; }
};

struct Instruction;
struct Launch;
struct Program;
using Handler = void (*)(Program&, const Instruction&);

constexpr int kMostInputs = 4;

struct Instruction {
  Handler run;
  Register out;
  Register in[kMostInputs];
  Index number;  // Its place in the kernel, from which Python finds the source line.
  Index cost;
  const Index* options;
  // An instruction with a rounding mode of its own has `run` set that mode around `rounded`.
  Handler rounded;
  int rounding;
};

struct Kernel {
  std::vector<Index> encoded;  // What the instructions' options point into.
  std::vector<Instruction> instructions;
  // What comes before this is the same in every program, and runs once in each frame.
  Index body;
  Index frame_bytes;
  Index register_count;
  Index loop_count;
};

enum class State { kRunning, kFinished, kInterleaved, kYielded, kBlocked, kPrinting };

struct LoopState {
  Index iterations;
  Index memory_version;
};

struct Program {
  Program(Launch& launch, const Kernel& kernel);

  Launch& launch;
  Index number = 0;  // Its place in the grid, with axis 0 changing fastest.
  Index next = 0;    // The instruction that runs next.
  State state = State::kRunning;
  std::vector<LoopState> loops;
  bool loop_advanced = false;
  Index signals = 0;
  bool has_waited = false;    // By `gdc_wait`.
  bool has_released = false;  // By `gdc_launch_dependents`.
  Index unfenced_store = -1;  // Its latest store by several threads, unless a barrier has followed.
  Index clock = 0;            // In a survey. See census.cpp.
  Index weight = 0;           // In a survey: the lanes of the blocks that it has run.
  Index blocked_at_version = 0;
  Index blocked_by = 0;  // The instruction that ends the loop in which it waits.

  template <class T>
  T* lanes(const Register& reg) {
    return reinterpret_cast<T*>(values_ + reg.offset);
  }

  // The register's marks, or null if it has none.
  const Mark* marks(const Register& reg) const {
    return reg && is_marked_[reg.number] ? marks_ + reg.offset : nullptr;
  }

  void clear_marks(const Register& reg) { is_marked_[reg.number] = false; }

  // The register's marks, to be added to.
  Mark* edit_marks(const Register& reg) {
    if (!is_marked_[reg.number]) {
      std::memset(marks_ + reg.offset, 0, reg.lanes);
      is_marked_[reg.number] = true;
    }
    return marks_ + reg.offset;
  }

  // Lets later instructions skip a register whose marks have all gone.
  void settle_marks(const Register& reg) {
    const Mark* all = marks_ + reg.offset;
    const Index count = reg.lanes;
    Mark any = 0;
    for (Index lane = 0; lane < count; ++lane) any |= all[lane];
    is_marked_[reg.number] = any != 0;
  }

 private:
  std::unique_ptr<Byte[]> frame_;
  Byte* values_;
  Mark* marks_;
  std::vector<Byte> is_marked_;
};

// Adds an instruction to the machine, under the name by which Python asks for it.
void define(const std::string& name, Handler handler);

void define_arithmetic();
void define_control();
void define_conversions();
void define_dots();
void define_hints();
void define_math();
void define_memory();
void define_notes();
void define_shapes();

// Calls `function` with a zero of the unsigned type that is `width` bytes wide.
template <class Function>
void with_width(Index width, Function function) {
  switch (width) {
    case 1:
      return function(std::uint8_t{});
    case 2:
      return function(std::uint16_t{});
    case 4:
      return function(std::uint32_t{});
    default:
      return function(std::uint64_t{});
  }
}

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}
