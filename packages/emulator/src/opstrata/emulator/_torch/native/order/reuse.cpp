// torch's allocator gives a freed block at once to the next tensor on the block's own stream.
//
// Here freed memory goes back to the host. So that a race over it still shows, a new block starts
// with the unfinished accesses of those that it might have been. A graph's pool really is reused.
#include <bit>

#include "order/guards.h"
#include "order/work.h"

namespace emulator::order {
namespace {

// The allocator serves tensors of up to this size from other memory than larger ones.
constexpr Index kMostSmall = 1 << 20;

// An access to a block that has been freed. It has no bytes.
struct Leftover {
  Access access;
  Index capacity;
};

// By the stream that owns the memory. Each has one for each timeline and each power of two in size.
auto& leftovers = *new std::map<const Timeline*, std::vector<Leftover>>;

bool are_alike(Index one, Index other) {
  return std::bit_width<std::uint64_t>(one - 1) == std::bit_width<std::uint64_t>(other - 1);
}

void leave(std::vector<Leftover>& known, const Access& access, Index capacity) {
  Leftover left{{access.label,
                 access.argument,
                 access.origin,
                 access.timeline,
                 access.epoch,
                 access.work,
                 access.mode == Mode::kRewrite ? Mode::kWrite : access.mode,
                 {},
                 false,
                 access.is_dropped},
                capacity};
  for (Leftover& each : known) {
    if (each.access.timeline != access.timeline || !are_alike(each.capacity, capacity)) continue;
    if (each.access.work <= access.work) each = std::move(left);
    return;
  }
  known.push_back(std::move(left));
}

void inherit_leftovers(Block& block) {
  const Timeline& stream = *block.tenancy.stream;
  std::vector<Leftover>& known = leftovers[&stream];
  std::erase_if(known, [&](const Leftover& each) {
    return each.access.is_before(host) || each.access.is_before(stream.seen);
  });
  for (const auto& [access, capacity] : known) {
    const bool fits =
        block.capacity <= capacity && (block.capacity > kMostSmall) == (capacity > kMostSmall);
    // The stream's own work matters only if another stream is the first to write the new block.
    const bool is_own = access.timeline == &stream;
    if (is_own && !(fits && are_alike(block.capacity, capacity))) continue;
    Access inherited = access;
    const Index begin = reinterpret_cast<Index>(block.begin);
    inherited.bytes = ByteSet(begin, begin + block.size);
    inherited.is_far_fetched = !fits;
    block.history.inherit(std::move(inherited));
  }
}

// What has not landed in a pinned block by the time that it is freed is never read.
void drop_downloads(const Block& block) {
  const auto is_read = [](const Access& each) { return each.mode == Mode::kRead; };
  if (std::ranges::any_of(block.history.accesses(), is_read)) return;
  for (const Access& access : block.history.accesses()) {
    if (access.is_dropped) *access.is_dropped = true;
  }
}

}  // namespace

void hand_out(Block& block, Index graph) {
  // Pinned memory is not reused until its copies are done, and lent memory is not the allocator's.
  if (block.device == kPinned || !block.capacity) return;
  Tenancy& tenancy = block.tenancy;
  tenancy.stream = &timeline_of(current_stream(block.device));
  tenancy.recorded.clear();
  tenancy.moments.push_back(++moment);
  tenancy.graph = graph;
  tenancy.overwriter.reset();
  if (!block.pool) inherit_leftovers(block);
}

void take_back(Block& block) {
  if (block.device == kPinned) {
    drop_downloads(block);
    return unguard(block);
  }
  const Tenancy& tenancy = block.tenancy;
  for (const Timeline* recorded : tenancy.recorded)
    block.history.forget_if([&](const Access& each) { return each.is_before(*recorded); });
  if (!tenancy.stream || block.pool) return;
  for (const Access& access : block.history.accesses()) {
    const bool is_inherited = access.origin.moment < tenancy.moments.back();
    if (!is_inherited && !access.is_before(host))
      leave(leftovers[tenancy.stream], access, block.capacity);
  }
}

void record_stream(const c10::DataPtr& pointer, StreamKey stream) {
  const BlockRef block = block_at(pointer.get());
  if (!block) return;
  const std::lock_guard held(lock);
  Timeline* timeline = &timeline_of(stream);
  std::vector<Timeline*>& recorded = block->tenancy.recorded;
  if (timeline != block->tenancy.stream && std::ranges::find(recorded, timeline) == recorded.end())
    recorded.push_back(timeline);
}

}  // namespace emulator::order
