#include "order/work.h"

#include "order/guards.h"
#include "order/strided.h"

namespace emulator::order {
namespace {

auto& filed = *new std::deque<Race>;
std::atomic<bool> has_filed;

bool conflict(Mode one, Mode other) {
  return one != other || one == Mode::kWrite || one == Mode::kRewrite;
}

Excuse excuse_for(const Access& earlier, const Access& later) {
  if (earlier.mode == Mode::kRead && earlier.is_dropped && *earlier.is_dropped)
    return Excuse::kDroppedResult;
  if (earlier.is_far_fetched) return Excuse::kOtherSize;
  // A write of the values that are there already matters only if something changes them later.
  if (later.mode == Mode::kRewrite && earlier.mode != Mode::kAtomic) return Excuse::kSameValues;
  if (earlier.mode == Mode::kRewrite && later.mode == Mode::kRead) return Excuse::kSameValues;
  return Excuse::kNone;
}

bool changed_hands(const Block& block, const Access& one, const Access& other) {
  const auto [first, last] = std::minmax(one.origin.moment, other.origin.moment);
  const auto& moments = block.tenancy.moments;
  const auto next = std::upper_bound(moments.begin(), moments.end(), first);
  return next != moments.end() && *next <= last;
}

void find_races(const Block& block, const Access& later, bool is_early) {
  for (const Access& earlier : block.history.accesses()) {
    const bool overlaps = is_early && earlier.timeline == later.timeline &&
                          earlier.work >= later.timeline->overlaps_from && !earlier.is_before(host);
    if (!overlaps && earlier.is_before(*later.timeline)) continue;
    if (!conflict(earlier.mode, later.mode) || !earlier.bytes.overlaps(later.bytes)) continue;
    Cause cause = changed_hands(block, earlier, later) ? Cause::kReuse : Cause::kStreams;
    if (overlaps) cause = Cause::kDependentLaunch;
    file({cause, excuse_for(earlier, later), side_of(earlier), side_of(later)});
  }
}

// A graph's scratch memory may since have become the result of a later graph of the same pool.
void check_pool(Block& block, const Access& access) {
  Tenancy& tenancy = block.tenancy;
  if (!block.is_in_use || tenancy.is_shared_on_purpose) return;
  const bool is_own_graph = access.origin.graph == tenancy.graph;
  if (!is_own_graph && access.origin.moment < tenancy.moments.back()) {
    if (access.mode == Mode::kWrite) tenancy.overwriter = access;
  } else if (is_own_graph || access.mode == Mode::kWrite || access.mode == Mode::kRewrite) {
    tenancy.overwriter.reset();
  } else if (tenancy.overwriter && tenancy.overwriter->bytes.overlaps(access.bytes)) {
    file({Cause::kSharedPool, Excuse::kNone, side_of(*tenancy.overwriter), side_of(access)});
  }
}

bool is_download(const Work& work) {
  return !work.is_kernel && std::ranges::any_of(work.uses, [](const Use& each) {
    return each.block->device == kPinned && each.part.mode != Mode::kRead;
  });
}

template <class Wait>
void as_host(const Wait& wait) {
  const std::lock_guard held(lock);
  judge_host_touches();
  wait();
  update_guards();
}

}  // namespace

Side side_of(const Access& access) {
  const Timeline& timeline = *access.timeline;
  return {access.label, access.argument,       access.origin.lines,    access.origin.graph != 0,
          access.mode,  timeline.stream.first, timeline.stream.second, timeline.branch};
}

void file(const Race& race) {
  filed.push_back(race);
  has_filed = true;
}

void check(Work work) {
  Origin origin = replay.branch ? replay.origin : Origin{users_lines()};
  const std::lock_guard held(lock);
  if (!replay.branch) origin.moment = moment;
  judge_host_touches();
  Timeline& timeline = timeline_for(work.stream);
  const Index number = ++timeline.latest_work;
  std::vector<Access> accesses;
  accesses.reserve(work.uses.size());
  const auto is_dropped = is_download(work) ? std::make_shared<bool>() : nullptr;
  for (auto& [block, part] : work.uses) {
    accesses.push_back({work.label, part.argument, origin, &timeline, timeline.epoch, number,
                        part.mode, std::move(part.bytes), false, is_dropped});
    find_races(*block, accesses.back(), part.is_early);
    if (block->pool) check_pool(*block, accesses.back());
  }
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    const BlockRef& block = work.uses[i].block;
    block->history.add(std::move(accesses[i]));
    if (block->device == kPinned) guard(block);
  }
  if (!work.lets_through) timeline.overlaps_from = work.is_kernel ? number : number + 1;
}

void report_races() {
  if (has_filed) tell("races");
}

bool has_rival(const Block& block, StreamKey stream) {
  const std::lock_guard held(lock);
  const Timeline& timeline = timeline_for(stream);
  return std::ranges::any_of(block.history.accesses(),
                             [&](const Access& each) { return !each.is_before(timeline); });
}

void make_wait(StreamKey waiter, StreamKey other) {
  const std::lock_guard held(lock);
  timeline_of(waiter).seen.join(timeline_of(other).record());
}

void host_waited_for(const Clock& event) {
  as_host([&] { host.join(event); });
  report_races();
}

void host_waited_for(StreamKey stream) {
  as_host([&] { host.join(timeline_of(stream).record()); });
  report_races();
}

void host_waited_for_gpu(c10::DeviceIndex device) {
  as_host([&] {
    for (Timeline& each : timelines) {
      if (each.stream.first == device) host.advance(each.number, each.epoch++);
    }
    // What its streams have waited for is over too.
    for (const Timeline& each : timelines) {
      if (each.stream.first == device) host.join(each.seen);
    }
  });
  report_races();
}

// For the start and the end of an emulate() block.
EXPORTED void finish_all_work() {
  as_host([] {
    for (Timeline& each : timelines) host.advance(each.number, each.epoch++);
  });
}

// Takes the oldest race that Python has not yet seen. False if there is none.
EXPORTED bool next_race(Race* race) {
  as_host([] {});
  const std::lock_guard held(lock);
  has_filed = !filed.empty();
  if (filed.empty()) return false;
  *race = filed.front();
  filed.pop_front();
  return true;
}

// The next two are for work that Python runs. Each check gives whether there are races to take.

EXPORTED bool check_launch(const char* label, int device, Index stream, bool is_dependent,
                           const footprint::Footprint* touched) {
  Work work{interned(label), {device, stream}};
  work.lets_through = is_dependent && !touched->holds_back;
  for (footprint::Part part : touched->parts) {
    part.is_early &= is_dependent;
    if (BlockRef block = block_at(reinterpret_cast<const void*>(part.bytes.hull().begin)))
      work.uses.push_back({std::move(block), std::move(part)});
  }
  check(std::move(work));
  return has_filed;
}

// Each tensor is given as its mode, address, item size and rank, and then its sizes and strides.
EXPORTED bool check_work(const char* label, int device, Index stream, const Index* tensors,
                         Index count) {
  Work work{interned(label), {device, stream}};
  for (; count > 0; --count, tensors += 4 + 2 * tensors[3]) {
    const std::size_t rank = tensors[3];
    const c10::IntArrayRef sizes(tensors + 4, rank), strides(tensors + 4 + rank, rank);
    ByteSet bytes = strided_bytes(tensors[1], tensors[2], sizes, strides);
    if (BlockRef block = block_at(reinterpret_cast<const void*>(tensors[1])))
      work.uses.push_back({std::move(block), {-1, Mode{tensors[0]}, false, std::move(bytes)}});
  }
  check(std::move(work));
  return has_filed;
}

// As a collective starts on this stream.
EXPORTED void show_to_other_ranks(int device, Index stream) {
  const std::lock_guard held(lock);
  judge_host_touches();
  other_ranks.join(timeline_for({device, stream}).record());
}

EXPORTED void find_origin(Index graph, Origin* origin) {
  *origin = {users_lines(), 0, graph};
  const std::lock_guard held(lock);
  origin->moment = moment;
}

// No launch overlaps with another across the edge of a graph.
EXPORTED void begin_replay(int device, Index stream) {
  replay.line = users_lines()[0];
  const std::lock_guard held(lock);
  replay.stream = &timeline_of({device, stream});
  replay.stream->overlaps_from = replay.stream->latest_work + 1;
}

EXPORTED void begin_step(const Origin* origin, Index branch) {
  replay.origin = *origin;
  replay.origin.lines[1] = replay.line;
  const std::lock_guard held(lock);
  replay.branch = branch ? &timeline_of(replay.stream->stream, branch) : replay.stream;
}

EXPORTED void end_replay() {
  const std::lock_guard held(lock);
  for (Timeline& each : timelines) {
    if (each.stream == replay.stream->stream) each.overlaps_from = each.latest_work + 1;
  }
  replay = {};
}

}  // namespace emulator::order
