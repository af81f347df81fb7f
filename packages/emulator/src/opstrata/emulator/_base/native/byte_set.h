// A set of addresses, which stays small for the bytes of a strided tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace footprint {

using Index = std::int64_t;

struct Interval {
  Index begin, end;

  bool operator==(const Interval&) const = default;
};

// `count` teeth of `length` bytes, one every `stride`.
struct Comb {
  Index begin, length, stride, count;

  Index end() const { return begin + stride * (count - 1) + length; }
  bool operator==(const Comb&) const = default;
};

class ByteSet {
 public:
  ByteSet() = default;
  ByteSet(Index begin, Index end) { append(begin, end); }

  // It must lie after all that the set holds.
  void append(const Comb& comb) { combs_.push_back(comb); }

  // It must not begin before the latest interval that was appended.
  void append(Index begin, Index end) {
    if (!combs_.empty() && combs_.back().count == 1) {
      Comb& last = combs_.back();
      if (begin <= last.end()) {
        last.length = last.stride = std::max(end, last.end()) - last.begin;
        return;
      }
      fold_last();
    }
    combs_.push_back({begin, end - begin, end - begin, 1});
  }

  const std::vector<Comb>& combs() const { return combs_; }
  bool empty() const { return combs_.empty(); }
  Interval hull() const { return {combs_.front().begin, combs_.back().end()}; }
  bool operator==(const ByteSet&) const = default;

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Comb& comb : combs_) {
      for (Index i = 0, begin = comb.begin; i < comb.count; ++i, begin += comb.stride)
        visit(begin, begin + comb.length);
    }
  }

  // The first tooth that ends after this address.
  std::optional<Interval> next_after(Index address) const {
    const auto is_before = [&](const Comb& each) { return each.end() <= address; };
    const auto comb = std::partition_point(combs_.begin(), combs_.end(), is_before);
    if (comb == combs_.end()) return std::nullopt;
    const Index past_first = address - comb->begin - comb->length;
    const Index tooth = past_first < 0 ? 0 : past_first / comb->stride + 1;
    const Index begin = comb->begin + tooth * comb->stride;
    return Interval{begin, begin + comb->length};
  }

  bool holds(Index address) const {
    const auto tooth = next_after(address);
    return tooth && tooth->begin <= address;
  }

  bool overlaps(const ByteSet& other) const {
    for (auto own = next_after(0); own;) {
      const auto theirs = other.next_after(own->begin);
      if (!theirs) return false;
      if (theirs->begin < own->end) return true;
      own = next_after(theirs->begin);
    }
    return false;
  }

  // False where that would take a search to show.
  bool plainly_covers(const ByteSet& other) const {
    if (combs_.size() > 1 || combs_.front().count > 1) return *this == other;
    return hull().begin <= other.hull().begin && other.hull().end <= hull().end;
  }

  ByteSet united_with(const ByteSet& other) const {
    ByteSet both;
    auto own = next_after(0), theirs = other.next_after(0);
    while (own || theirs) {
      if (own && (!theirs || own->begin <= theirs->begin)) {
        both.append(own->begin, own->end);
        own = next_after(own->end);
      } else {
        both.append(theirs->begin, theirs->end);
        theirs = other.next_after(theirs->end);
      }
    }
    return both;
  }

 private:
  // The last interval becomes a tooth of the comb before it, if it fits.
  void fold_last() {
    if (combs_.size() < 2) return;
    const Comb last = combs_.back();
    Comb& comb = combs_[combs_.size() - 2];
    if (comb.length != last.length) return;
    if (comb.count == 1) comb.stride = last.begin - comb.begin;
    if (last.begin != comb.begin + comb.stride * comb.count) return;
    ++comb.count;
    combs_.pop_back();
  }

  std::vector<Comb> combs_;  // In order, and apart.
};

}  // namespace footprint
