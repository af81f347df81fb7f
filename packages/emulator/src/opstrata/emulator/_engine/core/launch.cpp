// Schedules a launch's programs. Each runs to its end unless it waits, and then another starts.
#include "core/launch.h"

#include "instructions/lanewise.h"

namespace {
constexpr std::uintptr_t kCacheLine = 64;
// So many programs take turns at their first signals, which shows a lock that lets two in.
constexpr Index kInterleavedPrograms = 4;
constexpr Index kInterleavedSignals = 16;

// Which programs of an axis a sample holds. The last come first. Some more lie near the end,
// because a grid is often rounded up, and its last programs then have nothing to do.
Index sampled_id(Index place, Index size) {
  const Index ids[] = {size - 1, size - 2, size - 3 - size / 16, size - 4 - size / 4, 0};
  return ids[place];
}
}  // namespace

Program::Program(Launch& launch, const Kernel& kernel)
    : launch(launch),
      loops(kernel.loop_count),
      frame_(new Byte[2 * kernel.frame_bytes + kCacheLine]),
      is_marked_(kernel.register_count) {
  values_ = frame_.get() + (-reinterpret_cast<std::uintptr_t>(frame_.get()) % kCacheLine);
  marks_ = values_ + kernel.frame_bytes;
}

Launch::Launch(const Kernel& kernel, const Settings& settings, std::vector<Index> arguments,
               AddressSpace memory)
    : kernel(kernel),
      settings(settings),
      arguments(std::move(arguments)),
      memory(std::move(memory)),
      races(*this) {}

Status Launch::run(Index until_work) {
  const Instruction* instructions = kernel.instructions.data();
  try {
    while (current_ || schedule()) {
      Program& program = *current_;
      program.state = State::kRunning;
      while (program.state == State::kRunning) {
        if (work >= until_work) return Status::kPaused;
        const Instruction& instruction = instructions[program.next++];
        work += instruction.cost;
        instruction.run(program, instruction);
      }
      if (program.state == State::kPrinting) return Status::kPrinting;
      set_current_aside();
    }
  } catch (const Stopped&) {
    return Status::kFaulted;
  } catch (const std::bad_alloc&) {
    return Status::kOutOfMemory;
  }
  return Status::kFinished;
}

template <class Predicate>
bool Launch::resume_first(Predicate is_ready) {
  for (std::size_t tried = 0; tried < waiting_.size(); ++tried) {
    std::unique_ptr<Program> program = std::move(waiting_.front());
    waiting_.pop_front();
    if (is_ready(*program)) {
      interleaved_ -= program->state == State::kInterleaved;
      current_ = std::move(program);
      return true;
    }
    waiting_.push_back(std::move(program));
  }
  return false;
}

// Chooses the program that runs next. False if all have finished.
bool Launch::schedule() {
  const Index total = settings.grid[0] * settings.grid[1] * settings.grid[2];
  const auto is_interleaved = [](const Program& each) { return each.state == State::kInterleaved; };
  const auto can_go_on = [&](const Program& each) {
    return each.state != State::kBlocked || each.blocked_at_version != memory_version;
  };
  if (interleaved_ > 0 && started >= kInterleavedPrograms) return resume_first(is_interleaved);
  if (settings.survey.stride && work >= settings.survey.budget && waiting_.empty()) return false;
  if (started < total && static_cast<Index>(waiting_.size()) < settings.resident_programs) {
    start_next_program();
    return true;
  }
  if (resume_first(can_go_on)) return true;
  if (waiting_.empty()) return false;
  const Program& first = *waiting_.front();
  stop(first, {started < total ? "deadlock_when_full" : "deadlock", first.blocked_by});
}

void Launch::interleave(Program& program) {
  if (program.number >= kInterleavedPrograms || ++program.signals > kInterleavedSignals) return;
  if (settings.grid[0] * settings.grid[1] * settings.grid[2] == 1) return;
  program.state = State::kInterleaved;
  ++interleaved_;
}

void Launch::start_next_program() {
  if (spare_.empty()) {
    current_ = std::make_unique<Program>(*this, kernel);
  } else {
    current_ = std::move(spare_.back());
    spare_.pop_back();
    current_->next = kernel.body;
  }
  current_->number = started++;
  current_->signals = 0;
  current_->has_waited = current_->has_released = false;
  current_->unfenced_store = -1;
  races.start(*current_);
  if (settings.survey.stride) census.start(*current_);
}

void Launch::set_current_aside() {
  barriers.forget_accesses();
  if (current_->state == State::kFinished) {
    idle_iterations = 0;
    races.finish(*current_);
    if (settings.survey.stride) census.finish(*current_);
    spare_.push_back(std::move(current_));
  } else {
    waiting_.push_back(std::move(current_));
  }
}

Index Launch::program_id(const Program& program, Index axis) const {
  Index rest = program.number;
  if (settings.survey.stride > 1) {
    const Index total = settings.grid[0] * settings.grid[1] * settings.grid[2];
    rest = static_cast<__int128>(rest + 1) * settings.survey.stride % total;
  }
  for (Index before = 0; before < axis; ++before) rest /= settings.grid[before];
  const Index place = rest % settings.grid[axis];
  if (settings.grid[axis] == settings.full_grid[axis]) return place;
  return sampled_id(place, settings.full_grid[axis]);
}

void Launch::log_store(const Instruction& instruction, const Run& run) {
  if (settings.saves_pages) saved.note_write(instruction, run);
  if (!settings.logs_stores) return;
  const Address end = run.address + run.bytes();
  if (!stores.empty()) {
    Store& latest = stores.back();
    if (latest.instruction == instruction.number && latest.end == run.address) {
      latest.end = end;
      return;
    }
  }
  stores.push_back({instruction.number, run.address, end});
}

Index Launch::place_in_full_grid(const Program& program) const {
  Index place = 0;
  for (Index axis = 2; axis >= 0; --axis) {
    place = place * settings.full_grid[axis] + program_id(program, axis);
  }
  return place;
}

bool Launch::is_allowed(const char* code) const {
  const std::string word = std::string(" ") + code + " ";
  return settings.allowed_codes && std::strstr(settings.allowed_codes, word.c_str());
}

void Launch::file_fault(const Program& program, Finding finding) {
  finding.program = place_in_full_grid(program);
  finding.is_fault = true;
  findings.push_back(finding);
}

void Launch::fault(const Program& program, Finding finding) {
  if (!allowed_so_far_.insert({finding.code, finding.instruction}).second) return;
  if (!is_allowed(finding.code)) stop(program, finding);
  file_fault(program, finding);
}

void Launch::stop(const Program& program, Finding finding) {
  file_fault(program, finding);
  throw Stopped{};
}

void Launch::hazard(const Program& program, Finding finding) {
  if (!reported_.insert({finding.code, finding.instruction}).second) return;
  finding.program = place_in_full_grid(program);
  findings.push_back(finding);
}

Mark Launch::mark_for(const Finding& origin) {
  const auto [entry, is_new] =
      marks_.try_emplace({origin.code, origin.instruction, origin.view, origin.is_fault});
  if (is_new) {
    Mark& next = origin.is_fault ? next_fault_ : next_hazard_;
    const Mark last = origin.is_fault ? 255 : kFirstFault - 1;
    entry->second = next;
    // The last mark of each range stands for all the origins that come after it.
    if (next < last) {
      origins_[next++] = origin;
    } else {
      origins_[last] = {"some_undefined_value", origin.instruction};
      origins_[last].is_fault = origin.is_fault;
    }
  }
  return entry->second;
}

void Launch::report_each(Program& program, const Instruction& use, const Mark* marks, Index lanes,
                         const Byte* mask, Sink sink) {
  Mark previous = 0;
  for (Index lane = 0; lane < lanes; ++lane) {
    if (marks[lane] < kFirstHazard || marks[lane] == previous || (mask && !mask[lane])) continue;
    previous = marks[lane];
    Finding finding = origins_[previous];
    finding.other_instruction = use.number;
    if (sink == Sink::kLoadAddress && finding.only_spoils_lanes) finding.is_fault = false;
    if (finding.is_fault) {
      fault(program, finding);
    } else {
      hazard(program, finding);
    }
  }
}

void inherit_marks(Program& program, const Instruction& instruction, Overflow overflow) {
  const Index lanes = instruction.out.lanes;
  const Mark least = overflow == Overflow::kCarries ? kOverflowed : kFirstHazard;
  program.clear_marks(instruction.out);
  for (const Register& input : instruction.in) {
    if (!input) break;
    const Mark* theirs = program.marks(input);
    if (!theirs) continue;
    Mark* own = program.edit_marks(instruction.out);
    for (Index lane = 0; lane < lanes; ++lane) {
      own[lane] = std::max<Mark>(own[lane], theirs[lane] >= least ? theirs[lane] : 0);
    }
  }
}
