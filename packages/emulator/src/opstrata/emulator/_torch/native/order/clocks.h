// A vector clock for each stream and for the host. Everything here needs the lock to be held.
#pragma once

#include <deque>
#include <tuple>
#include <vector>

#include "state.h"

namespace emulator::order {

// For each timeline, by its number, the latest of its epochs that is known to be over.
class Clock {
 public:
  Index operator[](std::size_t timeline) const {
    return timeline < epochs_.size() ? epochs_[timeline] : 0;
  }

  void advance(std::size_t timeline, Index epoch) {
    if (timeline >= epochs_.size()) epochs_.resize(timeline + 1);
    epochs_[timeline] = std::max(epochs_[timeline], epoch);
  }

  void join(const Clock& other) {
    for (std::size_t i = 0; i < other.epochs_.size(); ++i) advance(i, other.epochs_[i]);
  }

 private:
  std::vector<Index> epochs_;
};

// Work that runs in order: a stream, or one branch of the graphs that are replayed on a stream.
// Each event that is recorded on it ends an epoch.
struct Timeline {
  std::size_t number;
  StreamKey stream;
  Index branch;  // For a branch, one more than the stream on which it was captured. Else 0.
  Clock seen;
  Index epoch = 1;
  Index latest_work = 0;  // Its work is numbered from 1.
  // The first work that may still be running when a launch with `launch_pdl` starts.
  Index overlaps_from = 1;

  Clock record() {
    Clock now = seen;
    now.advance(number, epoch++);
    return now;
  }
};

inline std::deque<Timeline>& timelines = *new std::deque<Timeline>;

// What the host has waited for, in any of its threads. All later work comes after that.
inline Clock& host = *new Clock;

// What came before a collective. Another rank's host may have waited for that, and told this one.
inline Clock& other_ranks = *new Clock;

inline Timeline& timeline_of(StreamKey stream, Index branch = 0) {
  static auto& known = *new std::map<std::pair<StreamKey, Index>, Timeline*>;
  Timeline*& found = known[{stream, branch}];
  if (!found) found = &timelines.emplace_back(Timeline{timelines.size(), stream, branch});
  return *found;
}

}  // namespace emulator::order
