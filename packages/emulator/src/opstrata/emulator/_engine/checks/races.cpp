#include "checks/races.h"

#include "core/launch.h"

namespace {

constexpr Index kGranule = 16;

bool clashes(Touch earlier, Touch later) {
  if (earlier == Touch::kWrite || later == Touch::kWrite) return true;
  if (earlier == Touch::kAtomic || later == Touch::kAtomic) return earlier != later;
  return earlier == Touch::kRewrite && later == Touch::kRewrite;
}

const char* name_of(Touch touch) {
  if (touch == Touch::kRead) return "load";
  return touch == Touch::kAtomic ? "atomic" : "store";
}

}  // namespace

void RaceDetector::start(const Program& program) {
  if (launch_.settings.has_signals) ordering.start(program.number);
}

void RaceDetector::finish(const Program& program) {
  if (launch_.settings.has_signals) ordering.finish(program.number);
}

void RaceDetector::begin_access(Program& program, const Instruction& instruction,
                                bool follows_signal) {
  program_ = &program;
  instruction_ = instruction.number;
  follows_signal_ = follows_signal;
  latest_before_ = kNoCell;
  const Index segment =
      launch_.settings.has_signals ? ordering.segment_of(program.number) : program.number;
  if (segment >= kMostSegments) throw std::bad_alloc();
  segment_ = segment;
}

void RaceDetector::touch(const Run& run, Touch touch, const Byte* stored) {
  if (launch_.settings.is_sampled) return;
  if (touch != touch_) latest_before_ = kNoCell;
  touch_ = touch;
  stored_ = stored;
  Allocation& allocation = *run.view->allocation;
  const Address origin = allocation.begin / kGranule * kGranule;
  Cell* cells = allocation.history.cells((allocation.end - origin) / kGranule + 1);
  const Address end = run.address + run.bytes();
  Cell* cell = cells + (run.address - origin) / kGranule;
  Address granule = run.address / kGranule * kGranule;
  while (granule < end) {
    Index count = 1;
    if (granule >= run.address && granule + kGranule <= end && tag_of(*cell) != kSplit) {
      const Cell before = *cell, after = advanced(run, before, granule, granule + kGranule);
      // The step holds for each following cell with the same history, if it could be remembered.
      const Index most = before == latest_before_ ? (end - granule) / kGranule : 1;
      while (count < most && cell[count] == before) ++count;
      std::fill_n(cell, count, after);
    } else {
      touch_part(run, *cell, granule, std::max(granule, run.address),
                 std::min(granule + kGranule, end));
    }
    cell += count;
    granule += count * kGranule;
  }
}

void RaceDetector::touch_part(const Run& run, Cell& cell, Address granule, Address begin,
                              Address end) {
  const Index unit = run.view->allocation->unit;
  const int shift = __builtin_ctzll(unit);
  const Index count = kGranule >> shift;
  std::vector<Cell>& free_splits = free_splits_[count];
  if (tag_of(cell) != kSplit) {
    if (free_splits.empty()) {
      free_splits.push_back(cell_of(kSplit, split_cells_.size()));
      split_cells_.resize(split_cells_.size() + count);
    }
    std::fill_n(&split_cells_[payload_of(free_splits.back())], count, cell);
    cell = free_splits.back();
    free_splits.pop_back();
  }
  Cell* parts = &split_cells_[payload_of(cell)];
  for (Address address = begin; address < end; address += unit) {
    Cell& part = parts[(address - granule) >> shift];
    part = advanced(run, part, address, address + unit);
  }
  if (parts[0] == parts[count - 1] && std::equal(parts + 1, parts + count, parts)) {
    free_splits.push_back(cell);
    cell = parts[0];
  }
}

inline RaceDetector::Cell RaceDetector::advanced(const Run& run, Cell cell, Address begin,
                                                 Address end) {
  return cell == latest_before_ ? latest_after_ : advanced_afresh(run, cell, begin, end);
}

// The history of these bytes after the current access, which is reported if it races.
RaceDetector::Cell RaceDetector::advanced_afresh(const Run& run, Cell cell, Address begin,
                                                 Address end) {
  Verdict verdict = judge(cell, touch_);
  const bool depends_on_values = verdict.race && touch_ == Touch::kWrite;
  if (depends_on_values) {
    const Byte* stored = stored_ + (begin - run.address);
    const Byte* differs = std::mismatch(bytes_at(begin), bytes_at(end), stored).first;
    if (differs == bytes_at(end)) {
      verdict = judge(cell, Touch::kRewrite);
    } else {
      begin = reinterpret_cast<Address>(differs) / run.width * run.width;
    }
  }
  const auto finding = [&](const char* code, const Entry& other) {
    Finding found{code, instruction_, run.view->number, begin};
    // Where a shared entry names this program, the other one's number was not kept.
    if (program_of(other) != program_->number) found.other_program = program_of(other);
    found.other_access = name_of(other.touch);
    return found;
  };
  if (verdict.race) {
    launch_.fault(*program_, finding("race", *verdict.race));
    verdict.next = with_touch(cell, touch_);
  }
  if (verdict.repeated) launch_.hazard(*program_, finding("repeated_store", *verdict.repeated));
  if (verdict.weakly_ordered) {
    launch_.hazard(*program_, finding("weak_ordering", *verdict.weakly_ordered));
  }
  if (const EarlySignal* signal = verdict.early_signal) {
    launch_.hazard(*program_, {"early_signal", signal->instruction, signal->view, signal->address,
                               signal->store});
  }
  if (!depends_on_values) {
    latest_before_ = cell;
    latest_after_ = verdict.next;
  }
  return verdict.next;
}

RaceDetector::Verdict RaceDetector::judge(Cell cell, Touch touch) {
  Verdict verdict{};
  // A program that has itself stored the value reads the same, whoever else stores it too.
  bool has_rewritten = false;
  for (Cell rest = cell; rest != 0 && !verdict.race;) {
    const Node node = node_of(rest);
    const Entry& earlier = node.entry;
    const bool is_this_programs = program_of(earlier) == program_->number;
    has_rewritten |= is_this_programs && earlier.touch == Touch::kRewrite;
    if (!clashes(earlier.touch, touch)) {
      rest = node.rest_of_other_touch;
      continue;
    }
    rest = node.rest;
    if (is_own(earlier)) continue;
    if (touch == Touch::kRead && earlier.touch == Touch::kWrite && has_rewritten) continue;
    const Order order =
        follows_signal_ ? ordering.order_after(program_->number, earlier.segment) : Order::kNone;
    if (order == Order::kWeak) verdict.weakly_ordered = earlier;
    if (order != Order::kNone) {
      const bool is_store = earlier.touch == Touch::kWrite;
      if (is_store && !verdict.early_signal)
        verdict.early_signal = ordering.early_signal_from(program_->number, earlier.segment);
      if (touch == Touch::kRewrite && earlier.touch == touch) rest = node.rest_of_other_touch;
    } else if (touch == Touch::kRewrite && earlier.touch != Touch::kAtomic) {
      verdict.repeated = earlier;
      rest = node.rest_of_other_touch;
    } else {
      verdict.race = earlier;
    }
  }
  if (!verdict.race) verdict.next = with_touch(cell, touch);
  return verdict;
}

RaceDetector::Cell RaceDetector::with_touch(Cell cell, Touch touch) {
  const Entry own{segment_, touch, false};
  if (cell == 0 || touch == Touch::kWrite) return own.cell();
  const Node first = node_of(cell);
  const bool is_this_segments = first.entry.segment == segment_;
  if (is_this_segments && first.entry.touch == touch) return cell;
  if (is_this_segments && first.entry.touch == Touch::kWrite) return cell;
  if (is_this_segments && first.entry.touch == Touch::kRewrite && touch == Touch::kRead)
    return cell;
  if (is_own(first.entry) && first.entry.touch == Touch::kRead && touch == Touch::kRewrite &&
      first.rest == 0) {
    return own.cell();
  }

  if (launch_.settings.has_signals) return joined(own, cell);

  // With nothing to order programs, one entry for each kind of touch is enough.
  Entry merged = own;
  Cell others = 0;
  for (Cell rest = cell; rest != 0; rest = node_of(rest).rest) {
    const Entry entry = node_of(rest).entry;
    if (entry.touch == touch) {
      merged.is_shared = !is_own(entry);
    } else {
      others = joined(entry, others);
    }
  }
  return joined(merged, others);
}

RaceDetector::Cell RaceDetector::joined(const Entry& entry, Cell rest) {
  if (rest == 0) return entry.cell();
  const Node next = node_of(rest);
  nodes_.push_back(
      {entry, rest, next.entry.touch == entry.touch ? next.rest_of_other_touch : rest});
  return cell_of(kList, nodes_.size() - 1);
}

RaceDetector::Node RaceDetector::node_of(Cell cell) const {
  return tag_of(cell) == kList ? nodes_[payload_of(cell)] : Node{Entry::of(cell), 0, 0};
}

RaceDetector::Cell RaceDetector::cell_of(Tag tag, std::size_t payload) {
  if (payload >= 1u << 30) throw std::bad_alloc();
  return tag << 30 | payload;
}

Index RaceDetector::program_of(const Entry& entry) const {
  return launch_.settings.has_signals ? ordering.program_of(entry.segment) : entry.segment;
}

bool RaceDetector::is_own(const Entry& entry) const {
  return !entry.is_shared && program_of(entry) == program_->number;
}
