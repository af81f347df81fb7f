// Which work of other programs a program is sure to come after.
//
// A release (an atomic that changes memory) ends a program's current segment, and adds a link to
// the chain of releases at that address. An acquire (an atomic or volatile load whose result is
// acted on) learns that chain, and through it all that its releasers had learnt. Vector clocks
// would take time in the square of the grid, so the graph is searched only when two accesses clash.
#pragma once

#include <queue>
#include <unordered_map>
#include <unordered_set>

#include "core/address_space.h"

using Segment = std::uint32_t;

// Relaxed atomics and plain flags order nothing in the memory model, though they often seem to.
enum class Order { kNone, kWeak, kStrong };

// A release by one thread, while the program's other threads may still be storing.
struct EarlySignal {
  Index instruction;
  Index view;
  Address address;
  Index store;
};

class Ordering {
 public:
  void start(Index program) { programs_[program].segment = new_segment(program, kNothing); }
  void finish(Index program) { programs_.erase(program); }

  Segment segment_of(Index program) { return programs_[program].segment; }
  Index program_of(Segment segment) const { return segments_[segment].program; }

  void acquire(Index program, Address address, Order order) {
    const auto chain = chains_.find(address);
    if (chain == chains_.end()) return;
    Knowledge& knowledge = programs_[program];
    auto& acquired = segments_[knowledge.segment].acquired;
    const Acquired latest{chain->second, order};
    if (!acquired.empty() && acquired.back() == latest) return;
    acquired.push_back(latest);
    knowledge.weak.add(latest);
    knowledge.strong.add(latest);
    knowledge.timely.add(latest);
  }

  // Publishes the current segment at this address. `end_segment` must follow the last of these.
  void release(Index program, Address address, Order order, const EarlySignal* early = nullptr) {
    const Segment segment = segment_of(program);
    const Index link = links_.size();
    Index& latest = chains_.try_emplace(address, kNothing).first->second;
    links_.push_back({segment, latest, order, early != nullptr});
    if (early) early_signals_.try_emplace(segment, *early);
    latest = link;
    if (segments_[segment].first_link == kNothing) segments_[segment].first_link = link;
  }

  void end_segment(Index program) {
    Segment& segment = programs_[program].segment;
    if (segments_[segment].first_link != kNothing) segment = new_segment(program, segment);
  }

  Order order_after(Index program, Segment earlier) {
    Knowledge& knowledge = programs_[program];
    if (finds(knowledge.strong, earlier)) return Order::kStrong;
    return finds(knowledge.weak, earlier) ? Order::kWeak : Order::kNone;
  }

  // For a segment that the program comes after: the signal that says so, if it came too early.
  const EarlySignal* early_signal_from(Index program, Segment earlier) {
    const auto found = early_signals_.find(earlier);
    if (found == early_signals_.end() || finds(programs_[program].timely, earlier)) return nullptr;
    return &found->second;
  }

 private:
  static constexpr Index kNothing = -1;

  struct Acquired {
    Index link;
    Order order;
    bool operator==(const Acquired&) const = default;
  };

  struct SegmentFacts {
    Index program;
    Index previous;
    Index first_link = kNothing;
    std::vector<Acquired> acquired = {};
  };

  struct Link {
    Segment segment;
    Index previous;
    Order order;
    bool is_early;
  };

  // A search back in time along edges of at least this order. It resumes where it stopped.
  struct Search {
    Order least;
    bool skips_early_links = false;
    std::priority_queue<Index> frontier = {};
    std::unordered_set<Index> seen_links = {};
    std::unordered_set<Index> known_segments = {};

    void add(Acquired edge) {
      if (edge.link == kNothing || edge.order < least) return;
      if (seen_links.insert(edge.link).second) frontier.push(edge.link);
    }
  };

  struct Knowledge {
    Segment segment;
    Search weak{Order::kWeak};
    Search strong{Order::kStrong};
    Search timely{Order::kWeak, true};
  };

  Segment new_segment(Index program, Index previous) {
    segments_.push_back({program, previous});
    return segments_.size() - 1;
  }

  bool finds(Search& search, Segment wanted) {
    const Index published = segments_[wanted].first_link;
    if (published == kNothing) return false;
    while (!search.known_segments.count(wanted)) {
      // An older link cannot lead to a segment that had not yet been published.
      if (search.frontier.empty() || search.frontier.top() < published) return false;
      const Link link = links_[search.frontier.top()];
      search.frontier.pop();
      search.add({link.previous, Order::kStrong});
      if (link.order < search.least || (link.is_early && search.skips_early_links)) continue;
      for (Index segment = link.segment; segment != kNothing;
           segment = segments_[segment].previous) {
        if (!search.known_segments.insert(segment).second) break;
        for (const Acquired& edge : segments_[segment].acquired) search.add(edge);
      }
    }
    return true;
  }

  std::vector<SegmentFacts> segments_;
  std::vector<Link> links_;
  std::unordered_map<Address, Index> chains_;  // The latest link at each address.
  std::unordered_map<Index, Knowledge> programs_;
  std::unordered_map<Segment, EarlySignal> early_signals_;
};
