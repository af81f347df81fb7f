// The memory that a launch may touch.
//
// A pointer carries the number of its view in its top 16 bits, which no real address uses. One that
// strays into a neighbouring tensor is therefore still known to have strayed.
#pragma once

#include <sys/mman.h>

#include <deque>
#include <map>
#include <new>

#include "core/machine.h"

using Pointer = std::uint64_t;
using Address = std::int64_t;

constexpr int kTagShift = 48;
constexpr Index kMostTags = 65535;
inline Address address_of(Pointer pointer) { return pointer & ((Pointer{1} << kTagShift) - 1); }
inline Byte* bytes_at(Address address) { return reinterpret_cast<Byte*>(address); }

// What torch.empty holds under the emulator: NaN in each float type of two bytes or more.
constexpr std::uint64_t kPoison = OPSTRATA_POISON * 0x0001000100010001;

// A table of zeros, of which only the pages that are touched take memory.
class ZeroTable {
 public:
  std::uint32_t* cells(Index count) {
    if (!cells_) allocate(count);
    return cells_.get();
  }

 private:
  void allocate(Index count) {
    const std::size_t bytes = count * sizeof(std::uint32_t);
    if (bytes <= 1 << 20) {
      cells_.reset(new std::uint32_t[count](), std::default_delete<std::uint32_t[]>());
      return;
    }
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    cells_.reset(static_cast<std::uint32_t*>(pages), [bytes](void* all) { munmap(all, bytes); });
  }

  std::shared_ptr<std::uint32_t> cells_;
};

// One storage, which several tensors may share.
struct Allocation {
  Address begin;
  Address end;
  Index unit;          // The narrowest access that the kernel makes to it, in bytes.
  bool is_written;     // If not, no access to it can race.
  bool is_revisited;   // Whether two instructions reach it, and so may need a barrier between them.
  bool holds_signals;  // Whether programs may tell each other something through it.
  bool was_poisoned;   // Whether it came from torch.empty.
  ZeroTable history;
  ZeroTable first_readers;
  ZeroTable last_touches;
};

// The bytes of one strided tensor: stretches of `run` bytes, repeated along each of `steps`.
struct Extent {
  struct Step {
    Index stride;
    Index count;
  };

  Address begin;
  Address end;
  Index run;
  std::vector<Step> steps;  // The longest stride first.
  bool is_writable;

  // How many bytes from `address` on are the tensor's, without a gap.
  Index room_at(Address address) const {
    if (address < begin || address >= end) return 0;
    Index rest = address - begin;
    for (const Step& step : steps) {
      if (rest / step.stride >= step.count) return 0;
      rest %= step.stride;
    }
    return std::max<Index>(run - rest, 0);
  }
};

// What one pointer argument may reach. Each extent lies inside the allocation.
struct View {
  Index number;
  Allocation* allocation;
  std::vector<Extent> extents;
  // The rest of its storage, in which an access may be meant. See `Spare` in address_space.py.
  Address spare_begin, spare_end;
  bool may_overwrite_spare;
};

// Appends a view of the whole allocation that holds the address to Python's list, and gives the
// numbers that describe it, or null. See `AddressSpace._find` in address_space.py.
using Finder = const Index* (*)(Address);

// Its members do not move, since they point at each other.
struct AddressSpace {
  std::deque<Allocation> allocations;
  // The arguments' views. After them come whole allocations, for the pointers that a kernel makes
  // out of integers. Each is added when it is first met.
  std::deque<View> views;
  std::vector<View*> views_by_tag;  // The same, since each access looks one up.
  std::map<Address, View*> whole_views;
  Finder find = nullptr;

  // Reads the allocations and the views in a list of numbers. Defined in exports.cpp.
  void add(const Index* encoded);

  // The whole allocation that holds this address, or null.
  View* view_around(Address address) {
    const auto after = whole_views.upper_bound(address);
    if (after != whole_views.begin() && address < std::prev(after)->second->allocation->end)
      return std::prev(after)->second;
    const Index* found = find && address ? find(address) : nullptr;
    if (!found) return nullptr;
    add(found);
    return whole_views[views.back().allocation->begin] = &views.back();
  }

  View* view_of(Pointer pointer) {
    const Pointer tag = pointer >> kTagShift;
    if (tag == 0) return view_around(address_of(pointer));
    return tag <= views_by_tag.size() ? views_by_tag[tag - 1] : nullptr;
  }
};

// Neighbouring lanes of one access that touch neighbouring addresses.
struct Run {
  View* view;
  Address address;
  Index lane;
  Index lanes;
  Index width;

  Index bytes() const { return lanes * width; }
};
