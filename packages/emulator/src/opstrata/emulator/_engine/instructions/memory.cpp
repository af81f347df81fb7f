// Loads, stores and atomics, each with its checks.
#include "checks/bounds.h"
#include "instructions/floats.h"
#include "instructions/lanewise.h"

namespace {

// Mirrored by `AccessOptions` in _lowering/program.py.
struct Options {
  Index acquires;  // An Order, or zero if nothing acts on the result.
  Index releases;  // An Order.
  Index follows_signal;
  Index is_volatile;
  Index is_read_by_all;
  Index waits_for_threads;  // Whether the program's other threads are done before this releases.
  Index is_float;
  Index nan_bits;
};

const Options& options_of(const Instruction& instruction) {
  return *reinterpret_cast<const Options*>(instruction.options);
}

// A narrow integer may equal the poison by chance, so the word around it must be poison too.
template <class T>
bool is_poison(const Allocation& allocation, Address address, bool is_float) {
  const Index size = std::max<Index>(sizeof(T), is_float && sizeof(T) == 2 ? 2 : 4);
  const Address word = address & -size;
  if (word < allocation.begin || word + size > allocation.end) return false;
  return std::memcmp(bytes_at(word), &kPoison, size) == 0;
}

template <class T>
bool may_hold_poison(const T* values, Index lanes) {
  T found = 0;
  for (Index lane = 0; lane < lanes; ++lane) found |= values[lane] == static_cast<T>(kPoison);
  return found || (sizeof(T) == 1 && std::memchr(values, 0x7F, lanes));
}

template <class T>
void mark_uninitialised(Program& program, const Instruction& load, const Byte* mask) {
  const Pointer* pointers = program.lanes<Pointer>(load.in[0]);
  const View* marked_view = nullptr;
  Mark mark = 0;
  for (Index lane = 0; lane < load.out.lanes; ++lane) {
    if (mask && !mask[lane]) continue;
    const View* view = program.launch.memory.view_of(pointers[lane]);
    const Address address = address_of(pointers[lane]);
    if (!view->allocation->was_poisoned) continue;
    if (!is_poison<T>(*view->allocation, address, options_of(load).is_float)) continue;
    if (view != marked_view) {
      mark = program.launch.mark_for({"uninitialised", load.number, view->number});
      marked_view = view;
    }
    program.edit_marks(load.out)[lane] = mark;
  }
}

// Gives the lanes that are off their `other`. Without one they are zero, as on today's GPUs.
template <class T>
void fill_lanes_that_are_off(Program& program, const Instruction& load, const Byte* mask) {
  const Index lanes = load.out.lanes;
  const Register& other = load.in[2];
  T* out = program.lanes<T>(load.out);
  if (other) {
    std::memcpy(out, program.lanes<T>(other), lanes * sizeof(T));
    if (const Mark* theirs = program.marks(other)) {
      Mark* own = program.edit_marks(load.out);
      for (Index lane = 0; lane < lanes; ++lane) own[lane] = mask[lane] ? 0 : theirs[lane];
    }
    return;
  }
  Launch& launch = program.launch;
  std::fill_n(out, lanes, launch.settings.has_nan_for_undefined ? options_of(load).nan_bits : 0);
  const View* view = launch.memory.view_of(*program.lanes<Pointer>(load.in[0]));
  const Mark mark = launch.mark_for({"no_other", load.number, view ? view->number : -1});
  Mark* own = program.edit_marks(load.out);
  for (Index lane = 0; lane < lanes; ++lane) own[lane] = mask[lane] ? 0 : mark;
}

void acquire(Program& program, const Run& run, Index order) {
  for (Index lane = 0; lane < run.lanes; ++lane) {
    const Address address = run.address + lane * run.width;
    program.launch.races.ordering.acquire(program.number, address, static_cast<Order>(order));
  }
}

// The faults that are left among the marks of a load's addresses go on with the loaded lanes.
void pass_on_spoilt_lanes(Program& program, const Instruction& load, const Byte* mask) {
  const Mark* theirs = program.marks(load.in[0]);
  for (Index lane = 0; theirs && lane < load.out.lanes; ++lane) {
    if (theirs[lane] >= kFirstFault && (!mask || mask[lane]))
      program.edit_marks(load.out)[lane] = theirs[lane];
  }
}

template <class T>
void load(Program& program, const Instruction& instruction) {
  Launch& launch = program.launch;
  const Options& options = options_of(instruction);
  const Index lanes = instruction.out.lanes;
  T* out = program.lanes<T>(instruction.out);
  Access access(program, instruction, sizeof(T), false);
  const Byte* mask = access.mask();
  program.clear_marks(instruction.out);
  if (access.given_mask()) fill_lanes_that_are_off<T>(program, instruction, access.given_mask());
  for (const Index lane : access.stray_lanes()) out[lane] = 0;

  bool was_poisoned = false;
  const Mode mode = options.is_volatile || options.acquires ? Mode::kAtomic : Mode::kRead;
  const View* holder = launch.settings.counts_bytes ? nullptr : access.view_if_scattered();
  if (holder && !holder->allocation->is_written) {
    const Pointer* pointers = program.lanes<Pointer>(instruction.in[0]);
    for (Index lane = 0; lane < lanes; ++lane) {
      if (!mask || mask[lane]) out[lane] = *reinterpret_cast<T*>(address_of(pointers[lane]));
    }
    launch.touches.note_scattered(program, *holder, pointers, mask, lanes, sizeof(T), mode);
    was_poisoned = holder->allocation->was_poisoned;
  } else {
    std::vector<Run> runs;
    launch.races.begin_access(program, instruction, options.follows_signal);
    access.for_each_run([&](const Run& run) {
      const Allocation& allocation = *run.view->allocation;
      if (options.acquires) acquire(program, run, options.acquires);
      if (allocation.is_written && !options.is_volatile) {
        launch.races.touch(run, Touch::kRead);
        if (allocation.is_revisited) {
          launch.barriers.touch(program, instruction, run, false, options.is_read_by_all);
        }
      }
      if (run.lanes == 1) {
        out[run.lane] = *reinterpret_cast<T*>(run.address);
      } else {
        std::memcpy(out + run.lane, bytes_at(run.address), run.bytes());
      }
      launch.touches.note(program, run, mode);
      if (launch.settings.saves_pages && allocation.is_written) launch.saved.note_read(run);
      was_poisoned |= allocation.was_poisoned;
      if (launch.settings.counts_bytes) runs.push_back(run);
    });
    if (launch.settings.counts_bytes) launch.traffic.load(program, std::move(runs));
  }
  if (was_poisoned && may_hold_poison(out, lanes))
    mark_uninitialised<T>(program, instruction, mask);
  pass_on_spoilt_lanes(program, instruction, mask);
  if (options.acquires) launch.interleave(program);
}

// Where two lanes of a store shared an address and differed, one of them is not in memory.
template <class T>
void check_that_every_lane_landed(Program& program, const Instruction& store, const Byte* mask) {
  const Pointer* pointers = program.lanes<Pointer>(store.in[0]);
  const T* values = program.lanes<T>(store.in[2]);
  for (Index lane = 0; lane < store.in[0].lanes; ++lane) {
    const Address address = address_of(pointers[lane]);
    if ((mask && !mask[lane]) || *reinterpret_cast<T*>(address) == values[lane]) continue;
    const View* view = program.launch.memory.view_of(pointers[lane]);
    Finding finding{"lanes_collide", store.number, view->number, address};
    finding.other_access = "store";
    program.launch.fault(program, finding);
  }
}

template <class T>
void store(Program& program, const Instruction& instruction) {
  Launch& launch = program.launch;
  const Options& options = options_of(instruction);
  const T* values = program.lanes<T>(instruction.in[2]);
  Access access(program, instruction, sizeof(T), true);
  launch.report_marks(program, instruction, instruction.in[2], access.mask());
  launch.races.begin_access(program, instruction, options.follows_signal);
  Address highest = 0;
  bool may_overlap = false;
  access.for_each_run([&](const Run& run) {
    const Allocation& allocation = *run.view->allocation;
    const T* stored = values + run.lane;
    T* target = reinterpret_cast<T*>(run.address);
    const bool changes =
        *target != *stored || (run.lanes > 1 && std::memcmp(target, stored, run.bytes()));
    launch.races.touch(run, changes ? Touch::kWrite : Touch::kRewrite,
                       reinterpret_cast<const Byte*>(stored));
    may_overlap |= run.address < highest;
    highest = std::max(highest, run.address + run.bytes());
    launch.touches.note(program, run, changes ? Mode::kWrite : Mode::kRewrite);
    launch.traffic.write(run.bytes());
    launch.log_store(instruction, run);
    if (!changes) return;
    if (allocation.is_revisited) launch.barriers.touch(program, instruction, run, true, false);
    if (instruction.in[0].lanes > 1) program.unfenced_store = instruction.number;
    for (Index lane = 0; allocation.holds_signals && lane < run.lanes; ++lane) {
      launch.races.ordering.release(program.number, run.address + lane * sizeof(T),
                                    static_cast<Order>(options.releases));
    }
    std::copy_n(stored, run.lanes, target);
    ++launch.memory_version;
  });
  if (launch.settings.has_signals) launch.races.ordering.end_segment(program.number);
  if (may_overlap && !launch.settings.is_sampled)
    check_that_every_lane_landed<T>(program, instruction, access.mask());
}

// `Update` gives the new value from the old one, the operand, and what a compare-and-swap expects.
template <class T, class Update>
void atomic(Program& program, const Instruction& instruction) {
  Launch& launch = program.launch;
  const Options& options = options_of(instruction);
  const T* operands = program.lanes<T>(instruction.in[2]);
  const T* expected = instruction.in[3] ? program.lanes<T>(instruction.in[3]) : operands;
  T* out = program.lanes<T>(instruction.out);
  Access access(program, instruction, sizeof(T), true);
  launch.report_marks(program, instruction, instruction.in[2], access.mask());
  launch.report_marks(program, instruction, instruction.in[3], access.mask());
  launch.races.begin_access(program, instruction, options.follows_signal);
  program.clear_marks(instruction.out);
  std::fill_n(out, instruction.out.lanes, 0);
  access.for_each_run([&](const Run& run) {
    const Allocation& allocation = *run.view->allocation;
    if (options.acquires) acquire(program, run, options.acquires);
    launch.touches.note(program, run, Mode::kAtomic);
    launch.traffic.write(2 * run.bytes());
    if (launch.settings.saves_pages) launch.saved.note_read(run);
    launch.log_store(instruction, run);
    bool changes = false;
    for (Index i = 0; i < run.lanes; ++i) {
      const Address address = run.address + i * sizeof(T);
      T& target = *reinterpret_cast<T*>(address);
      const T old = out[run.lane + i] = target;
      if (allocation.was_poisoned && Update::kReadsTarget &&
          is_poison<T>(allocation, address, options.is_float)) {
        launch.hazard(program, {"uninitialised_atomic", instruction.number, run.view->number});
      }
      target = Update{}(old, operands[run.lane + i], expected[run.lane + i]);
      if (target == old) continue;
      changes = true;
      if (allocation.holds_signals) {
        const EarlySignal signal{instruction.number, run.view->number, address,
                                 program.unfenced_store};
        const bool is_early = program.unfenced_store >= 0 && !options.waits_for_threads;
        launch.races.ordering.release(program.number, address, static_cast<Order>(options.releases),
                                      is_early ? &signal : nullptr);
      }
    }
    // An atomic that changes nothing and is acted on is how a program polls a flag.
    if (changes || !options.acquires) launch.races.touch(run, Touch::kAtomic);
    if (!changes) return;
    ++launch.memory_version;
    if (allocation.is_revisited && instruction.out.lanes > 1) {
      launch.barriers.touch(program, instruction, run, true, false);
    }
  });
  if (launch.settings.has_signals) launch.races.ordering.end_segment(program.number);
  if (options.acquires) launch.interleave(program);
}

template <class Function, bool reads_target>
struct Updating : Function {
  static constexpr bool kReadsTarget = reads_target;
};

template <class T, bool reads_target = true, class Function>
void define_atomic(const std::string& name, Function) {
  define("atomic_" + name, atomic<T, Updating<Function, reads_target>>);
}

template <class T>
void define_for_width(const std::string& type) {
  using Signed = std::make_signed_t<T>;
  define("load" + type, load<T>);
  define("store" + type, store<T>);
  define_atomic<T>("add" + type, [](T old, T x, T) -> T { return old + x; });
  define_atomic<T>("and" + type, [](T old, T x, T) -> T { return old & x; });
  define_atomic<T>("or" + type, [](T old, T x, T) -> T { return old | x; });
  define_atomic<T>("xor" + type, [](T old, T x, T) -> T { return old ^ x; });
  define_atomic<T>("umax" + type, [](T old, T x, T) { return std::max(old, x); });
  define_atomic<T>("umin" + type, [](T old, T x, T) { return std::min(old, x); });
  define_atomic<T>("max" + type, [](T old, T x, T) -> T { return std::max<Signed>(old, x); });
  define_atomic<T>("min" + type, [](T old, T x, T) -> T { return std::min<Signed>(old, x); });
  define_atomic<T>("cas" + type, [](T old, T x, T expected) { return old == expected ? x : old; });
  define_atomic<T, false>("exchange" + type, [](T, T x, T) { return x; });
}

template <class Float, class T>
void define_float_add(const std::string& type) {
  define_atomic<T>("add" + type, [](T old, T x, T) {
    return bits_as<T>(bits_as<Float>(old) + bits_as<Float>(x));
  });
}

template <class Half>
void define_half_add(const std::string& type) {
  using T = std::uint16_t;
  define_atomic<T>("add" + type, [](T old, T x, T) {
    return Half::encode(static_cast<double>(Half::decode(old)) + Half::decode(x), false);
  });
}

template <class Offset>
void add_to_pointer(Program& program, const Instruction& instruction) {
  Pointer* __restrict out = program.lanes<Pointer>(instruction.out);
  const Pointer* pointers = program.lanes<Pointer>(instruction.in[0]);
  const Offset* offsets = program.lanes<Offset>(instruction.in[1]);
  const int shift = instruction.options[0];
  for (Index lane = 0, lanes = instruction.out.lanes; lane < lanes; ++lane) {
    out[lane] = pointers[lane] + (static_cast<Pointer>(offsets[lane]) << shift);
  }
  inherit_marks(program, instruction, Overflow::kCarries);
}

// Ties an address to the allocation that it points into, so that it cannot leave that unnoticed.
void make_pointer(Program& program, const Instruction& instruction) {
  Pointer* out = program.lanes<Pointer>(instruction.out);
  const Pointer* addresses = program.lanes<Pointer>(instruction.in[0]);
  for (Index lane = 0; lane < instruction.out.lanes; ++lane) {
    const View* view = program.launch.memory.view_around(addresses[lane]);
    const Pointer tag = view && view->number < kMostTags ? view->number + 1 : 0;
    out[lane] = addresses[lane] | tag << kTagShift;
  }
  inherit_marks(program, instruction, Overflow::kCarries);
}

// Any integer may be cast to a pointer and back, so top bits that are no tag must stay.
void remove_tag(Program& program, const Instruction& instruction) {
  constexpr Index kFarthest = Index{1} << 40;
  Pointer* out = program.lanes<Pointer>(instruction.out);
  const Pointer* pointers = program.lanes<Pointer>(instruction.in[0]);
  for (Index lane = 0; lane < instruction.out.lanes; ++lane) {
    const View* view = program.launch.memory.view_of(pointers[lane]);
    const Address address = address_of(pointers[lane]);
    const bool is_tagged = view && std::abs(address - view->allocation->begin) < kFarthest;
    out[lane] = is_tagged ? address : pointers[lane];
  }
  inherit_marks(program, instruction, Overflow::kCarries);
}

}  // namespace

void define_memory() {
  define_for_width<std::uint8_t>(".i8");
  define_for_width<std::uint16_t>(".i16");
  define_for_width<std::uint32_t>(".i32");
  define_for_width<std::uint64_t>(".i64");
  define_half_add<Float16>(".f16");
  define_half_add<BFloat16>(".bf16");
  define_float_add<float, std::uint32_t>(".f32");
  define_atomic<std::uint32_t>(
      "add.ftz.f32", [](std::uint32_t old, std::uint32_t x, std::uint32_t) {
        const float sum = flushed(bits_as<float>(old)) + flushed(bits_as<float>(x));
        return bits_as<std::uint32_t>(flushed(sum));
      });
  define_float_add<double, std::uint64_t>(".f64");
  define("add_to_pointer.i32", add_to_pointer<std::int32_t>);
  define("add_to_pointer.i64", add_to_pointer<std::int64_t>);
  define("make_pointer", make_pointer);
  define("address_of", remove_tag);
  define("grid_wait", [](Program& program, const Instruction&) {
    program.launch.touches.wait_for_launch_before(program);
  });
  define("grid_launch_dependents",
         [](Program& program, const Instruction&) { program.has_released = true; });
  define("barrier", [](Program& program, const Instruction&) {
    program.launch.barriers.forget_accesses();
    program.unfenced_store = -1;
  });
}
