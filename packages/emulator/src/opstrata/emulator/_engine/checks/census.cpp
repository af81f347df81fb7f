// Programs run here one after another, and on a GPU side by side. So each has a clock, which starts
// when a place on the GPU is free for it and ticks once for each sector that it asks for. How far
// apart two touches of a sector are on those clocks decides whether a cache still holds it.
#include "checks/census.h"

#include <bit>

#include "core/launch.h"

namespace {

constexpr int kSectorShift = 5;
constexpr int kSectorsInLineShift = 2;
constexpr Index kGroup = 16;  // So many lanes are looked at together.

// Written by `survey_of` in _lowering/survey.py.
struct NoteOptions {
  Index number;
  Index width;
  Index writes;
  Index is_carried_out;  // Whether the write itself follows.
};

struct LastTouch {
  std::uint32_t program : 31;  // One more than its number, or zero for none.
  std::uint32_t is_dirty : 1;
  std::uint32_t time;
};

// Two buckets for each doubling.
Index bucket_of(std::uint32_t distance) {
  if (distance < 2) return distance;
  const int top = std::bit_width(distance) - 1;
  return 2 * top + (distance >> (top - 1) & 1);
}

// Counts the sectors of one access, each of them once.
class SectorCounter {
 public:
  SectorCounter(Program& program, AccessCounts& counts, bool writes)
      : memory_(program.launch.memory),
        counts_(counts),
        writes_(writes),
        program_(program.number + 1),
        now_(program.clock),
        reach_of_l1_(program.launch.settings.survey.sectors_in_l1) {}

  void touch(Pointer pointer, Index bytes) {
    counts_.requests += ((bytes - 1) >> kSectorShift) + 1;
    if (pointer == std::exchange(previous_, pointer)) return;
    const View* view = memory_.view_of(pointer);
    const Address begin = address_of(pointer), end = begin + bytes;
    bytes_ += bytes;
    if (!view || begin < view->allocation->begin || end > view->allocation->end) {
      const Index count = ((bytes - 1) >> kSectorShift) + 1;
      counts_.strays += count;
      counts_.first_touches += count;
      sectors_ += count;
      return;
    }
    const auto holds = [&](const Extent& own) { return begin >= own.begin && end <= own.end; };
    counts_.strays += writes_ && std::ranges::none_of(view->extents, holds);
    counts_.view = view->number;
    Allocation& allocation = *view->allocation;
    const Index base = allocation.begin >> kSectorShift;
    const Index count = (allocation.end >> kSectorShift) - base + 1;
    auto* table = reinterpret_cast<LastTouch*>(allocation.last_touches.cells(2 * count));
    for (Index sector = begin >> kSectorShift; sector <= (end - 1) >> kSectorShift; ++sector)
      touch_sector(sector, table[sector - base]);
  }

  // Gives the number of sectors.
  Index finish() {
    counts_.sectors += sectors_;
    counts_.bytes += std::min(bytes_, sectors_ << kSectorShift);
    return sectors_;
  }

 private:
  void touch_sector(Index sector, LastTouch& last) {
    const bool is_own = last.program == program_;
    if (is_own && last.time == now_) return;
    ++sectors_;
    const Index line = sector >> kSectorsInLineShift;
    counts_.cache_lines += line != std::exchange(previous_line_, line);
    const std::uint32_t distance = std::max(now_, last.time) - std::min(now_, last.time);
    if (!last.program || (writes_ && !last.is_dirty)) {
      ++counts_.first_touches;
    } else if (is_own && !writes_ && !last.is_dirty && distance <= reach_of_l1_) {
      ++counts_.from_l1;
    } else {
      ++counts_.distances[bucket_of(distance)];
    }
    last = {program_, writes_ || last.is_dirty, now_};
  }

  AddressSpace& memory_;
  AccessCounts& counts_;
  const bool writes_;
  const std::uint32_t program_, now_;
  const Index reach_of_l1_;
  Pointer previous_ = 0;
  Index previous_line_ = -1, bytes_ = 0, sectors_ = 0;
};

void touch_by_rows(SectorCounter& counter, const Pointer* pointers, const Byte* mask, Index lanes,
                   Index width) {
  for (Index first = 0; first < lanes; first += kGroup) {
    const Index count = std::min(kGroup, lanes - first);
    Index on = mask ? 0 : count;
    for (Index lane = first; mask && lane < first + count; ++lane) on += mask[lane];
    if (on == count && pointers[first + count - 1] - pointers[first] == (count - 1) * width) {
      counter.touch(pointers[first], count * width);
      continue;
    }
    for (Index lane = first; on && lane < first + count; ++lane) {
      if (!mask || mask[lane]) counter.touch(pointers[lane], width);
    }
  }
}

}  // namespace

Census::~Census() {
  for (auto each = overwritten_.rbegin(); each != overwritten_.rend(); ++each)
    std::memcpy(bytes_at(each->address), &each->bytes, each->width);
}

void Census::start(Program& program) {
  program.clock = program.weight = 0;
  if (program.number < program.launch.settings.resident_programs || free_at_.empty()) return;
  program.clock = free_at_.top();
  free_at_.pop();
}

void Census::finish(const Program& program) {
  free_at_.push(program.clock);
  heaviest_program = std::max(heaviest_program, program.weight);
}

void Census::note_block(Program& program, const Instruction& note) {
  const Index number = note.options[0];
  if (number >= std::ssize(blocks)) blocks.resize(number + 1);
  ++blocks[number];
  program.weight += note.options[1];
}

void Census::note_access(Program& program, const Instruction& note) {
  const auto& options = *reinterpret_cast<const NoteOptions*>(note.options);
  const Pointer* pointers = program.lanes<Pointer>(note.in[0]);
  const Byte* mask = note.in[1] ? program.lanes<Byte>(note.in[1]) : nullptr;
  const Index lanes = note.in[0].lanes, width = options.width;
  program.launch.report_marks(program, note, note.in[1], nullptr, Sink::kLoadAddress);
  program.launch.report_marks(program, note, note.in[0], mask, Sink::kLoadAddress);
  if (options.is_carried_out) save(program, note, width);

  if (options.number >= std::ssize(accesses)) accesses.resize(options.number + 1);
  SectorCounter counter(program, accesses[options.number], options.writes);
  const bool starts_with_a_row = lanes == 1 || pointers[1] - pointers[0] == width;
  const Index columns = starts_with_a_row ? lanes : columns_of_tile(pointers, mask, lanes, width);
  if (columns == lanes) {
    touch_by_rows(counter, pointers, mask, lanes, width);
  } else {
    for (Index lane = 0; lane < columns; ++lane) {
      if (!mask || mask[lane]) counter.touch(pointers[lane], lanes / columns * width);
    }
  }
  program.clock += counter.finish();
}

void Census::save(Program& program, const Instruction& note, Index width) {
  const Pointer* pointers = program.lanes<Pointer>(note.in[0]);
  const Byte* mask = note.in[1] ? program.lanes<Byte>(note.in[1]) : nullptr;
  for (Index lane = 0; lane < note.in[0].lanes; ++lane) {
    if (mask && !mask[lane]) continue;
    const View* view = program.launch.memory.view_of(pointers[lane]);
    const Address address = address_of(pointers[lane]);
    if (!view || address < view->allocation->begin || address + width > view->allocation->end)
      continue;
    Overwritten& saved = overwritten_.emplace_back(Overwritten{address, width});
    std::memcpy(&saved.bytes, bytes_at(address), width);
  }
}

void define_notes() {
  define("note_block", [](Program& program, const Instruction& note) {
    program.launch.census.note_block(program, note);
  });
  define("note_access", [](Program& program, const Instruction& note) {
    program.launch.census.note_access(program, note);
  });
}
