// The accesses to one block that the host has not yet waited for. All of it needs the lock.
#pragma once

#include <memory>
#include <optional>

#include "footprint.h"
#include "order/clocks.h"
#include "order/lines.h"

namespace emulator::order {

using footprint::ByteSet;
using footprint::Mode;

// When and where a piece of work was asked for. A graph's step keeps that of its capture.
// Mirrored by `Origin` in binding.py.
struct Origin {
  Lines lines;
  Index moment = 0;  // How many blocks had been handed out by then.
  Index graph = 0;   // The capture's number, or 0.
};

// What one piece of work did to some bytes of a block.
struct Access {
  const char* label;  // The work's name and then those of its arguments, between spaces.
  Index argument;     // Negative for a result.
  Origin origin;      // In a replay, its second line is the replay's.
  Timeline* timeline;
  Index epoch;
  Index work;
  Mode mode;
  ByteSet bytes;
  // Whether it was to memory that was then freed, but that does not plainly suit this block.
  bool is_far_fetched = false;
  // Both accesses of a download share this. It is set if the host drops the result unread.
  std::shared_ptr<bool> is_dropped;

  bool is_before(const Clock& clock) const { return epoch <= clock[timeline->number]; }

  bool is_before(const Timeline& later) const {
    return timeline == &later || is_before(later.seen) || is_before(host);
  }
};

class History {
 public:
  const std::vector<Access>& accesses() const { return accesses_; }

  template <class Predicate>
  void forget_if(const Predicate& predicate) {
    std::erase_if(accesses_, predicate);
  }

  void inherit(Access access) { accesses_.push_back(std::move(access)); }

  void add(Access access) {
    forget_if([&](const Access& old) { return old.is_before(host) || replaces(access, old); });
    accesses_.push_back(std::move(access));
    if (accesses_.size() >= limit_) shorten();
  }

 private:
  static constexpr std::size_t kLeastLimit = 256;

  // Whether all that would race with `old` races with `fresh` too.
  static bool replaces(const Access& fresh, const Access& old) {
    const bool is_as_strong = fresh.mode == Mode::kWrite || fresh.mode == old.mode;
    // A download may turn out not to matter.
    if (fresh.is_dropped && fresh.mode == Mode::kRead && !old.is_dropped) return false;
    return is_as_strong && old.is_before(*fresh.timeline) && fresh.bytes.plainly_covers(old.bytes);
  }

  // Accesses of one line become one. Within an epoch that loses nothing. Across epochs the earlier
  // is kept, which can miss a race that is over a hundred accesses old, and never invents one.
  void shorten() {
    merge_pairs(accesses_.size(), /*across_epochs=*/false);
    if (accesses_.size() > limit_ * 3 / 4) merge_pairs(accesses_.size() / 2, true);
    limit_ = std::max(kLeastLimit, accesses_.size() * 5 / 4);
  }

  void merge_pairs(std::size_t count, bool across_epochs) {
    for (std::size_t i = 0; i < count; ++i) {
      Access& first = accesses_[i];
      for (std::size_t j = i + 1; j < count && !first.bytes.empty(); ++j) {
        Access& second = accesses_[j];
        if (!are_alike(first, second) || (first.epoch != second.epoch && !across_epochs)) continue;
        first.bytes = first.bytes.united_with(std::exchange(second.bytes, {}));
        first.is_dropped = nullptr;
        break;
      }
    }
    forget_if([](const Access& each) { return each.bytes.empty(); });
  }

  static bool are_alike(const Access& first, const Access& second) {
    return !second.bytes.empty() && second.work < second.timeline->overlaps_from &&
           first.timeline == second.timeline && first.mode == second.mode &&
           first.label == second.label && first.origin.lines == second.origin.lines;
  }

  std::vector<Access> accesses_;  // The oldest first.
  std::size_t limit_ = kLeastLimit;
};

// What torch's caching allocator would know of a block, and what follows from that.
struct Tenancy {
  Timeline* stream = nullptr;       // On which it was allocated.
  std::vector<Timeline*> recorded;  // By `record_stream`.
  std::vector<Index> moments;       // At which it was handed out. In a pool there may be several.
  Index graph = 0;                  // In whose capture that last happened.
  Index freed_in = 0;               // The capture in which it was last freed.
  // Whether the program keeps its own books of who may write here, as with weak references.
  bool is_shared_on_purpose = false;
  // An older graph's write, for which the present owner has not yet made up.
  std::optional<Access> overwriter;
};

}  // namespace emulator::order
