// The C interface that binding.py calls. Everything that comes in is a flat list of integers.
#include <cfenv>
#include <mutex>
#include <unordered_map>

#include "core/launch.h"

namespace {

// Decoding an instruction takes as long as this many lanes do.
constexpr Index kLanesForAnInstruction = 32;

std::vector<Handler> handlers;
std::unordered_map<std::string, Index> opcodes;

struct Reader {
  const Index* position;

  Index next() { return *position++; }
  Register next_register() { return {next(), next(), next(), next()}; }
};

void run_with_rounding(Program& program, const Instruction& instruction) {
  std::fesetround(instruction.rounding);
  instruction.rounded(program, instruction);
  std::fesetround(FE_TONEAREST);
}

// The layout is written by `encode` in _lowering/encoding.py.
Instruction read_instruction(Reader& reader, Index number) {
  Instruction instruction{};
  instruction.number = number;
  instruction.run = handlers[reader.next()];
  if (const Index rounding = reader.next()) {
    const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    instruction.rounding = modes[rounding];
    instruction.rounded = std::exchange(instruction.run, run_with_rounding);
  }
  instruction.out = reader.next_register();
  for (Register& input : instruction.in) input = reader.next_register();
  instruction.cost =
      kLanesForAnInstruction + std::max(instruction.out.lanes, instruction.in[0].lanes);
  const Index option_count = reader.next();
  instruction.options = reader.position;
  reader.position += option_count;
  return instruction;
}

AddressSpace read_address_space(Reader reader) {
  AddressSpace memory;
  memory.find = reinterpret_cast<Finder>(reader.next());
  memory.add(reader.position);
  return memory;
}

void define_instructions() {
  define_arithmetic();
  define_control();
  define_conversions();
  define_dots();
  define_hints();
  define_math();
  define_memory();
  define_notes();
  define_shapes();
}

}  // namespace

// The layout is written by `AddressSpace._encoded` in address_space.py.
void AddressSpace::add(const Index* encoded) {
  Reader reader{encoded};
  for (Index count = reader.next(); count > 0; --count) {
    Allocation& allocation = allocations.emplace_back();
    allocation.begin = reader.next();
    allocation.end = reader.next();
    allocation.unit = reader.next();
    allocation.is_written = reader.next();
    allocation.is_revisited = reader.next();
    allocation.holds_signals = reader.next();
    allocation.was_poisoned = reader.next();
  }
  for (Index count = reader.next(); count > 0; --count) {
    View& view = views.emplace_back();
    view.number = views.size() - 1;
    views_by_tag.push_back(&view);
    view.allocation = &allocations[reader.next()];
    view.spare_begin = reader.next();
    view.spare_end = reader.next();
    view.may_overwrite_spare = reader.next();
    view.extents.resize(reader.next());
    for (Extent& extent : view.extents) {
      extent.begin = reader.next();
      extent.end = reader.next();
      extent.run = reader.next();
      extent.is_writable = reader.next();
      extent.steps.resize(reader.next());
      for (Extent::Step& step : extent.steps) step = {reader.next(), reader.next()};
    }
  }
}

// A later definition replaces an earlier one, which is how a faster special case takes over.
void define(const std::string& name, Handler handler) {
  opcodes[name] = handlers.size();
  handlers.push_back(handler);
}

#pragma GCC visibility push(default)
extern "C" {

// Mirrored by `Progress` in binding.py.
struct Progress {
  Index work;
  Index programs_started;
  Index bytes_requested;
  Index bytes_moved;
  Index finding_count;
  const Finding* findings;
  Index meeting_count;
  Index store_count;
  const Store* stores;
  // What to print, while the status is kPrinting.
  Index program;
  Index instruction;
  const void* printed;
};

Index find_opcode(const char* name) {
  static std::once_flag defined;
  std::call_once(defined, define_instructions);
  const auto found = opcodes.find(name);
  return found == opcodes.end() ? -1 : found->second;
}

Kernel* create_kernel(const Index* encoded, Index length) {
  auto kernel = std::make_unique<Kernel>();
  kernel->encoded.assign(encoded, encoded + length);
  Reader reader{kernel->encoded.data()};
  kernel->body = reader.next();
  kernel->frame_bytes = reader.next();
  kernel->register_count = reader.next();
  kernel->loop_count = reader.next();
  while (reader.position < kernel->encoded.data() + length) {
    kernel->instructions.push_back(read_instruction(reader, kernel->instructions.size()));
  }
  return kernel.release();
}

void destroy_kernel(Kernel* kernel) { delete kernel; }

Launch* create_launch(const Kernel* kernel, const Settings* settings, const Index* arguments,
                      Index argument_count, const Index* address_space) {
  return new Launch(*kernel, *settings, {arguments, arguments + argument_count},
                    read_address_space({address_space}));
}

void destroy_launch(Launch* launch) { delete launch; }

Status run_launch(Launch* launch, Index until_work, Progress* progress) {
  // The host may flush denormals or round another way, and a GPU would not.
  std::fenv_t host;
  std::fegetenv(&host);
  std::fesetenv(FE_DFL_ENV);
  const Status status = launch->run(until_work);
  std::fesetenv(&host);
  *progress = {};
  progress->work = launch->work;
  progress->programs_started = launch->started;
  progress->bytes_requested = launch->traffic.requested;
  progress->bytes_moved = launch->traffic.moved;
  progress->finding_count = launch->findings.size();
  progress->findings = launch->findings.data();
  progress->meeting_count = launch->barriers.meetings.size();
  progress->store_count = launch->stores.size();
  progress->stores = launch->stores.data();
  if (status == Status::kPrinting) {
    Program& program = launch->current();
    progress->program = program.number;
    progress->instruction = program.next - 1;
    const Register& printed = launch->kernel.instructions[program.next - 1].in[0];
    if (printed) progress->printed = program.lanes<Byte>(printed);
  }
  return status;
}

// Copies a survey's counts into arrays that start as zeros. Gives its heaviest program's lanes.
Index read_census(const Launch* launch, Index* blocks, AccessCounts* accesses) {
  std::ranges::copy(launch->census.blocks, blocks);
  std::ranges::copy(launch->census.accesses, accesses);
  return launch->census.heaviest_program;
}

// For the device. It lasts as long as the launch.
const footprint::Footprint* footprint_of(Launch* launch) { return &launch->touches.gathered(); }

// Calls `visit` with each meeting: its two instructions, a program, view and address at which they
// met, and the pairs of lanes.
using MeetingVisitor = void (*)(Index, Index, Index, Index, Index, const Index*, Index);

void visit_meetings(const Launch* launch, MeetingVisitor visit) {
  for (const auto& [instructions, meeting] : launch->barriers.meetings) {
    std::vector<Index> lanes;
    for (const auto& [earlier, later] : meeting.lanes) lanes.insert(lanes.end(), {earlier, later});
    visit(instructions.first, instructions.second, meeting.program, meeting.view, meeting.address,
          lanes.data(), lanes.size());
  }
}

// Calls `visit` with each page's address and size, its bytes as they were, its marks and its
// writers.
using PageVisitor = void (*)(Address, Index, const Byte*, const Byte*, const SavedPages::Writer*,
                             Index);

void visit_saved_pages(const Launch* launch, PageVisitor visit) {
  for (const auto& [address, page] : launch->saved.pages) {
    visit(address, page.before.size(), page.before.data(), page.marks.data(), page.writers.data(),
          page.writers.size());
  }
}

}  // extern "C"
#pragma GCC visibility pop
