// One run of a kernel over its grid, and what the checks find in it.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "checks/barriers.h"
#include "checks/census.h"
#include "checks/races.h"
#include "checks/saved_pages.h"
#include "checks/touches.h"
#include "checks/traffic.h"
#include "core/address_space.h"
#include "core/machine.h"

// All zero unless the kernel is a survey. Mirrored by `SurveySettings` in binding.py.
struct SurveySettings {
  Index stride;         // How far apart in the grid the programs lie that run one after another.
  Index budget;         // After so much work no more of them start.
  Index sectors_in_l1;  // Each program's share.
};

// Mirrored by `Settings` in binding.py.
struct Settings {
  Index grid[3];       // How many programs run along each axis.
  Index full_grid[3];  // What the launch asked for, which is more if only a sample runs.
  Index is_sampled;    // Memory then holds made-up values, so races mean nothing.
  Index logs_stores;
  Index saves_pages;
  Index resident_programs;  // The most that the GPU holds at once.
  Index multiprocessors;
  Index has_signals;      // Whether anything depends on what an atomic or a volatile load gave.
  Index tracks_overflow;  // Whether any tensor is large enough for a 32-bit offset to wrap.
  Index counts_bytes;
  Index has_exact_dots;
  Index has_nan_for_undefined;
  // The codes of the faults that do not end the launch, each between spaces. Null for none.
  const char* allowed_codes;
  SurveySettings survey;
};

// Mirrored by `RawFinding` in binding.py. `code` names a message in _analysis/messages.py.
struct Finding {
  const char* code;
  Index instruction;
  Index view = -1;
  Index address = 0;
  Index other_instruction = -1;
  Index other_program = -1;
  const char* other_access = "";
  Index program = 0;
  Index is_fault = 0;
  Index only_spoils_lanes = 0;  // Of a mark's origin. See `Sink`.
};

// The bytes that one instruction wrote. Mirrored by `StoreLog` in stores.py.
struct Store {
  Index instruction;
  Address begin;
  Address end;
};

// Where a mark is met. A load with a false hint of contiguity gets wrong values in some lanes,
// which is a fault only once those are used. Ragged matrix products do that, and mask the lanes
// later.
enum class Sink { kResult, kLoadAddress };

// Thrown to end a launch, once its fault has been filed.
struct Stopped {};

// Mirrored by `Status` in binding.py.
enum class Status { kFinished, kPaused, kPrinting, kFaulted, kOutOfMemory };

struct Launch {
  Launch(const Kernel& kernel, const Settings& settings, std::vector<Index> arguments,
         AddressSpace memory);

  // Runs on until `work` reaches this figure, so that Python can see to signals and budgets.
  Status run(Index until_work);

  // Ends the launch, unless the fault is an allowed one.
  void fault(const Program& program, Finding finding);
  // For a fault after which the launch cannot go on, even if it is allowed.
  [[noreturn]] void stop(const Program& program, Finding finding);
  void hazard(const Program& program, Finding finding);

  // The mark for values that `origin` makes untrustworthy.
  Mark mark_for(const Finding& origin);
  // Reports the origins of the register's marks, in the lanes that `mask` selects (null for all).
  void report_marks(Program& program, const Instruction& use, const Register& reg,
                    const Byte* mask = nullptr, Sink sink = Sink::kResult) {
    if (const Mark* marks = program.marks(reg))
      report_each(program, use, marks, reg.lanes, mask, sink);
  }

  // Lets another program run between this one's signal and what it does on the strength of it.
  void interleave(Program& program);

  // Must come before the run is written.
  void log_store(const Instruction& instruction, const Run& run);

  Index program_id(const Program& program, Index axis) const;
  Program& current() { return *current_; }

  const Kernel& kernel;
  const Settings settings;
  const std::vector<Index> arguments;
  AddressSpace memory;
  RaceDetector races;
  BarrierLog barriers;
  Traffic traffic;
  Census census;
  TouchLog touches;
  SavedPages saved;
  std::vector<Finding> findings;
  std::vector<Store> stores;
  Index work = 0;
  Index started = 0;
  Index memory_version = 0;  // Goes up whenever a store or an atomic changes memory.
  Index idle_iterations = 0;

 private:
  void report_each(Program& program, const Instruction& use, const Mark* marks, Index lanes,
                   const Byte* mask, Sink sink);
  bool is_allowed(const char* code) const;
  void file_fault(const Program& program, Finding finding);
  Index place_in_full_grid(const Program& program) const;
  bool schedule();
  template <class Predicate>
  bool resume_first(Predicate is_ready);
  void start_next_program();
  void set_current_aside();

  std::unique_ptr<Program> current_;
  std::deque<std::unique_ptr<Program>> waiting_;
  Index interleaved_ = 0;  // How many of those are in the state kInterleaved.
  std::vector<std::unique_ptr<Program>> spare_;
  std::set<std::pair<const char*, Index>> reported_;
  std::set<std::pair<const char*, Index>> allowed_so_far_;
  std::map<std::tuple<const char*, Index, Index, Index>, Mark> marks_;
  std::vector<Finding> origins_{256};
  Mark next_hazard_ = kFirstHazard;
  Mark next_fault_ = kFirstFault;
};
