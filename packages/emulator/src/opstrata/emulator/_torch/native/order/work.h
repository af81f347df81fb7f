// Each launch, op, copy and collective is a piece of work. It runs at once, and is then checked
// against the earlier work that nothing orders it with.
#pragma once

#include "memory.h"

namespace emulator::order {

// What a piece of work does to one block.
struct Use {
  BlockRef block;
  footprint::Part part;
};

struct Work {
  const char* label;  // See `Access`.
  StreamKey stream;
  bool is_kernel = true;  // And not a copy by the driver.
  // Whether, with `launch_pdl`, it lets the next launch start before it has waited for the last.
  bool lets_through = false;
  std::vector<Use> uses;
};

// Mirrored by `Cause` in _runtime/races.py.
enum class Cause : Index { kStreams, kHost, kReuse, kDependentLaunch, kSharedPool };

// Why a race is only a hazard. Mirrored by `Excuse` in _runtime/races.py.
enum class Excuse : Index { kNone, kSameValues, kOtherSize, kDroppedResult, kOtherRank };

// Mirrored by `RawSide` in binding.py. The host's has no label.
struct Side {
  const char* label = nullptr;
  Index argument = -1;
  Lines lines;
  Index is_replayed = false;
  Mode mode = Mode::kRead;
  Index device = 0, stream = 0, branch = 0;
};

// Mirrored by `RawRace` in binding.py.
struct Race {
  Cause cause;
  Excuse excuse;
  Side earlier, later;
};

// The graph that this thread is replaying, if any.
struct Replay {
  Timeline* stream = nullptr;
  Line line;
  Timeline* branch = nullptr;  // Of the step that is running.
  Origin origin;
};
inline thread_local Replay replay;

// These need the lock to be held.

// Where this thread's work on the stream goes.
inline Timeline& timeline_for(StreamKey stream) {
  return replay.branch ? *replay.branch : timeline_of(stream);
}

inline Index moment = 0;  // See `Origin`.

Side side_of(const Access& access);
void file(const Race& race);

// The allocator's part, in reuse.cpp.
void hand_out(Block& block, Index graph);
void take_back(Block& block);

// These take the lock.

void check(Work work);
// Tell Python of the races that have been filed. It raises if one is a fault.
void report_races();

bool has_rival(const Block& block, StreamKey stream);
void record_stream(const c10::DataPtr& pointer, StreamKey stream);
void make_wait(StreamKey waiter, StreamKey other);

// The host has waited.
void host_waited_for(const Clock& event);
void host_waited_for(StreamKey stream);
void host_waited_for_gpu(c10::DeviceIndex device);

}  // namespace emulator::order
