// Branches, loops and assertions, and the signs that a loop will never end.
#include "core/launch.h"

namespace {

// No kernel goes round a `while` loop this often in one program, or waits this long for nothing.
constexpr Index kMostIterations = Index{1} << 26;
// A loop that polls memory lets the other programs run after this many turns.
constexpr Index kTurnsBeforeYielding = 256;

// Mirrored by `LoopOptions` in _lowering/program.py.
struct LoopOptions {
  Index start;
  Index number;
  Index is_counted;    // A `for` loop, whose trip count is known when it starts.
  Index reads_memory;  // Whether its end depends on a load, an atomic or the clock.
  Index polls;         // Whether its end depends on an atomic or a volatile load.
};

void branch_unless(Program& program, const Instruction& instruction) {
  program.launch.report_marks(program, instruction, instruction.in[0]);
  if (!*program.lanes<Byte>(instruction.in[0])) program.next = instruction.options[0];
}

void enter_loop(Program& program, const Instruction& instruction) {
  program.loops[instruction.options[0]] = {0, program.launch.memory_version};
}

// Ends an iteration. If nothing that decides the loop's end has changed, the next will be the same.
void repeat(Program& program, const Instruction& instruction) {
  const auto& options = *reinterpret_cast<const LoopOptions*>(instruction.options);
  Launch& launch = program.launch;
  LoopState& loop = program.loops[options.number];
  const bool has_advanced = std::exchange(program.loop_advanced, false);
  const bool memory_changed =
      std::exchange(loop.memory_version, launch.memory_version) != launch.memory_version;
  program.next = options.start;
  if (!has_advanced && !options.reads_memory) {
    launch.stop(program, {"endless_loop", instruction.number});
  }
  if (options.is_counted) return;
  launch.idle_iterations = memory_changed ? 0 : launch.idle_iterations + 1;
  if (++loop.iterations > kMostIterations || launch.idle_iterations > kMostIterations) {
    launch.stop(program, {"long_loop", instruction.number});
  }
  if (!has_advanced && !memory_changed) {
    program.state = State::kBlocked;
    program.blocked_at_version = launch.memory_version;
    program.blocked_by = instruction.number;
  } else if (options.polls && loop.iterations % kTurnsBeforeYielding == 0) {
    program.state = State::kYielded;
  }
}

void require(Program& program, const Instruction& instruction, const char* code) {
  const Register& condition = instruction.in[0];
  if (std::memchr(program.lanes<Byte>(condition), 0, condition.lanes)) {
    program.launch.fault(program, {code, instruction.number});
  }
}

}  // namespace

void define_control() {
  define("branch_unless", branch_unless);
  define("enter_loop", enter_loop);
  define("repeat", repeat);
  define("jump", [](Program& program, const Instruction& i) { program.next = i.options[0]; });
  define("finish", [](Program& program, const Instruction&) { program.state = State::kFinished; });
  define("print", [](Program& program, const Instruction&) { program.state = State::kPrinting; });
  // Each is a fault, with its name as the code, unless its input is true in every lane.
#define REQUIREMENT(code) \
  define(code, [](Program& program, const Instruction& i) { require(program, i, code); })
  REQUIREMENT("assert");
  REQUIREMENT("assume");
  REQUIREMENT("aligned_in_assembly");
  REQUIREMENT("tma_base");
  REQUIREMENT("tma_stride");
  REQUIREMENT("tma_offset");
  REQUIREMENT("tma_corner");
#undef REQUIREMENT
}
