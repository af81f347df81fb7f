#include "checks/barriers.h"

#include <bit>

namespace {

// A window of the latest half million elements bounds the log's memory, at 8 MiB.
constexpr std::size_t kMostPages = 2048;
constexpr std::size_t kMostLanePairs = 1 << 14;
constexpr std::uint32_t kEveryThread = 1u << 31;  // As lane 0 of a size that nothing has.

Index lane_of(std::uint32_t holder) { return holder - std::bit_floor(holder); }

void add_lanes(Meeting& meeting, Index earlier, Index later) {
  if (meeting.latest_partner[later] == earlier || meeting.lanes.size() == kMostLanePairs) return;
  meeting.latest_partner[later] = earlier;
  meeting.lanes.insert({earlier, later});
}

}  // namespace

void BarrierLog::touch(const Program& program, const Instruction& instruction, const Run& run,
                       bool writes, bool is_read_by_all) {
  const int unit_shift = std::countr_zero<std::uint64_t>(run.view->allocation->unit);
  const int lane_shift = std::countr_zero<std::uint64_t>(run.width) - unit_shift;
  const Index first = run.address >> unit_shift, count = run.bytes() >> unit_shift;
  const Holder first_holder = is_read_by_all ? kEveryThread : instruction.in[0].lanes + run.lane;
  const std::uint32_t number = instruction.number;
  for (Index done = 0; done < count;) {
    Page& page = page_for((first + done) / kPageUnits, unit_shift);
    const Index start = (first + done) % kPageUnits;
    const std::uint32_t length = std::min(kPageUnits - start, count - done), before = done;
    const auto holder = [=](std::uint32_t i) {
      return first_holder + ((before + i) >> lane_shift);
    };

    const auto meet = [&](const Visits& earlier) {
      const Holder* theirs = earlier.holders + start;
      std::uint32_t any = 0;
      for (std::uint32_t i = 0; i < length; ++i) any |= (theirs[i] != 0) & (theirs[i] != holder(i));
      Meeting* meeting = nullptr;
      for (std::uint32_t i = 0, met = 0; any && i < length; ++i) {
        if (theirs[i] == 0 || theirs[i] == holder(i)) continue;
        if (!meeting || met != earlier.instructions[start + i]) {
          met = earlier.instructions[start + i];
          meeting = &meeting_of(program, met, instruction, run, (first + done + i) << unit_shift);
        }
        add_lanes(*meeting, lane_of(theirs[i]), lane_of(holder(i)));
      }
    };
    meet(page.stores);
    if (writes) meet(page.loads);

    Visits& own = writes ? page.stores : page.loads;
    Holder* holders = own.holders + start;
    for (std::uint32_t i = 0; i < length; ++i) holders[i] = holder(i);
    std::fill_n(own.instructions + start, length, number);
    done += length;
  }
}

BarrierLog::Page& BarrierLog::page_for(Index page, int unit_shift) {
  const Index key = page << 2 | unit_shift;
  if (latest_ && key == latest_key_) return *latest_;
  if (pages_.size() == kMostPages && !pages_.count(key)) pages_.clear();
  Page*& found = pages_[key];
  if (!found) {
    if (pool_.size() < pages_.size()) pool_.push_back(std::make_unique<Page>());
    found = pool_[pages_.size() - 1].get();
    std::fill_n(found->loads.holders, kPageUnits, 0);
    std::fill_n(found->stores.holders, kPageUnits, 0);
  }
  latest_key_ = key;
  latest_ = found;
  return *found;
}

Meeting& BarrierLog::meeting_of(const Program& program, Index earlier, const Instruction& later,
                                const Run& run, Address address) {
  const auto [entry, is_new] = meetings.try_emplace({earlier, later.number});
  if (is_new) {
    entry->second = {program.number, run.view->number, address, {}, {}};
    entry->second.latest_partner.assign(later.in[0].lanes, -1);
  }
  return entry->second;
}
