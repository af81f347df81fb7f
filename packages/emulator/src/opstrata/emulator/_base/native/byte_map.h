// Gathers a ByteSet from intervals that come in any order, and many times over.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <unordered_map>

#include "byte_set.h"

namespace footprint {

class ByteMap {
 public:
  void mark(Index begin, Index end) {
    if (begin < latest_.begin || begin > latest_.end) {
      flush();
      latest_ = {begin, end};
    }
    latest_.end = std::max(latest_.end, end);
  }

  bool empty() const { return latest_.begin == latest_.end; }

  ByteSet gathered() {
    if (pages_.empty()) return empty() ? ByteSet() : ByteSet(latest_.begin, latest_.end);
    flush();
    std::vector<std::pair<Index, const Bits*>> sorted;
    for (const auto& [page, bits] : pages_) sorted.emplace_back(page, bits.get());
    std::sort(sorted.begin(), sorted.end());
    ByteSet all;
    for (const auto& [page, bits] : sorted) {
      if (!bits) all.append(page, page + kPage);
      for (Index i = 0; bits && i < kWords; ++i) append_word(all, page + 64 * i, (*bits)[i]);
    }
    return all;
  }

 private:
  static constexpr Index kWords = 64, kPage = 64 * kWords;
  using Bits = std::array<std::uint64_t, kWords>;  // One for each byte of a page.

  // The bits from `first` up to `end`, which is more.
  static std::uint64_t ones(int first, int end) {
    return ~std::uint64_t{0} >> (64 - (end - first)) << first;
  }

  static void append_word(ByteSet& set, Index address, std::uint64_t word) {
    while (word) {
      const int first = std::countr_zero(word), end = first + std::countr_one(word >> first);
      set.append(address + first, address + end);
      word &= ~ones(first, end);
    }
  }

  void flush() {
    for (Index begin = latest_.begin; begin < latest_.end;) {
      const Index page = begin & -kPage, end = std::min(latest_.end, page + kPage);
      if (end - begin == kPage) {
        pages_[page] = nullptr;
        recent_page_ = -1;
      } else if (Bits* bits = bits_of(page)) {
        set(*bits, begin - page, end - page);
      }
      begin = end;
    }
  }

  Bits* bits_of(Index page) {
    if (page != recent_page_) {
      const auto [entry, is_new] = pages_.try_emplace(page);
      if (is_new) entry->second = std::make_unique<Bits>();
      recent_page_ = page;
      recent_bits_ = entry->second.get();
    }
    return recent_bits_;
  }

  static void set(Bits& bits, Index begin, Index end) {
    for (Index word = begin & -64; word < end; word += 64)
      bits[word >> 6] |= ones(std::max<Index>(begin - word, 0), std::min<Index>(end - word, 64));
  }

  Interval latest_{};
  std::unordered_map<Index, std::unique_ptr<Bits>> pages_;  // Null for one that is full.
  Index recent_page_ = -1;
  Bits* recent_bits_ = nullptr;
};

}  // namespace footprint
