// Cuts an access into runs of neighbouring addresses, and stops it before it leaves its tensor.
#pragma once

#include <optional>

#include "core/launch.h"

// Every instruction that touches memory has its pointers first and its mask second.
class Access {
 public:
  Access(Program& program, const Instruction& instruction, Index width, bool writes)
      : program_(program),
        instruction_(instruction),
        pointers_(program.lanes<Pointer>(instruction.in[0])),
        mask_(instruction.in[1] ? program.lanes<Byte>(instruction.in[1]) : nullptr),
        lanes_(instruction.in[0].lanes),
        width_(width),
        writes_(writes) {
    const Sink sink = writes ? Sink::kResult : Sink::kLoadAddress;
    program.launch.report_marks(program, instruction, instruction.in[1], nullptr, sink);
    program.launch.report_marks(program, instruction, instruction.in[0], mask_, sink);
    if (mask_ && !std::memchr(mask_, 0, lanes_)) mask_ = nullptr;
    given_mask_ = mask_;
    if (program.launch.settings.tracks_overflow) check_wrapped_offsets();
    if (program.launch.settings.allowed_codes) turn_off_stray_lanes();
  }

  // Null if every lane is on.
  const Byte* mask() const { return mask_; }
  // The kernel's own mask, in which the stray lanes are still on.
  const Byte* given_mask() const { return given_mask_; }
  // The lanes that are skipped, because they make a fault that is allowed.
  const std::vector<Index>& stray_lanes() const { return stray_lanes_; }

  // Calls `visit` with each run, once it is known to lie inside its tensor.
  template <class Visit>
  void for_each_run(Visit visit) {
    for (Index lane = first_on(0); lane < lanes_;) {
      const Index end = end_of_run(lane);
      const Run run = run_of(lane, end);
      if (!is_plainly_inside(run.view, run.address, run.address + run.bytes())) {
        if (const auto fault = fault_in(run)) program_.launch.stop(program_, *fault);
      }
      visit(run);
      lane = first_on(end);
    }
  }

  // For an access whose lanes are scattered: the one tensor that plainly holds them all, if any.
  View* view_if_scattered() const {
    const Index first = first_on(0);
    if (lanes_ - first < kBlock || end_of_run(first) - first > 2) return nullptr;
    const Pointer start = pointers_[first];
    Index low = 0, high = 0, all_bits = 0;
    for (Index lane = first; lane < lanes_; ++lane) {
      const Index distance = !mask_ || mask_[lane] ? pointers_[lane] - start : 0;
      low = std::min(low, distance);
      high = std::max(high, distance);
      all_bits |= distance;
    }
    const Index reach = Index{1} << kTagShift;
    if (all_bits % width_ || low < -reach || high > reach) return nullptr;
    View* view = program_.launch.memory.view_of(start);
    const Address address = address_of(start);
    if (is_plainly_inside(view, address + low, address + high + width_)) return view;
    return view && first == 0 && holds_transposed_tile(*view) ? view : nullptr;
  }

 private:
  static constexpr Index kBlock = 16;

  Index first_on(Index lane) const {
    if (!mask_ || lane == lanes_ || mask_[lane]) return lane;
    const void* found = std::memchr(mask_ + lane, 1, lanes_ - lane);
    return found ? static_cast<const Byte*>(found) - mask_ : lanes_;
  }

  Run run_of(Index lane, Index end) const {
    const Pointer pointer = pointers_[lane];
    return {program_.launch.memory.view_of(pointer), address_of(pointer), lane, end - lane, width_};
  }

  Index end_of_run(Index start) const {
    const Pointer* pointers = pointers_;
    const Pointer width = width_;
    const auto continues = [&](Index lane) {
      return lane < lanes_ && pointers[lane] - pointers[lane - 1] == width &&
             (!mask_ || mask_[lane]);
    };
    Index end = start + 1;
    if (!continues(end)) return end;
    // Whole stretches are compared without a branch, so that the compiler vectorises them. Each is
    // as long as the run so far, since runs mostly end at a power of two.
    for (Index length = kBlock - 1; end + length <= lanes_ && continues(end);
         length = end - start) {
      Pointer stray = 0;
      for (Index i = end; i < end + length; ++i) stray |= (pointers[i] - pointers[i - 1]) ^ width;
      if (stray || (mask_ && std::memchr(mask_ + end, 0, length))) break;
      end += length;
    }
    while (continues(end)) ++end;
    return end;
  }

  bool is_plainly_inside(const View* view, Address begin, Address end) const {
    if (!view || view->extents.empty() || (begin & (width_ - 1))) return false;
    const Extent& extent = view->extents.front();
    if (writes_ && !extent.is_writable) return false;
    if (extent.steps.empty()) return begin >= extent.begin && end <= extent.end;
    return end <= extent.end && extent.room_at(begin) >= end - begin;
  }

  // Each column of such a tile is a run, as where attention loads its keys from a paged cache.
  bool holds_transposed_tile(const View& view) const {
    Index columns = 1;
    while (columns < lanes_ && pointers_[columns] != pointers_[0] + width_) columns *= 2;
    if (columns >= lanes_) return false;
    Pointer stray = 0;
    for (Index lane = columns; lane < lanes_; ++lane)
      stray |= (pointers_[lane] - pointers_[lane - columns]) ^ width_;
    if (stray) return false;
    for (Index column = 0; column < columns; ++column) {
      bool is_on = !mask_;
      for (Index lane = column; lane < lanes_ && !is_on; lane += columns) is_on = mask_[lane];
      const Address top = address_of(pointers_[column]);
      if (is_on && !is_plainly_inside(&view, top, top + lanes_ / columns * width_)) return false;
    }
    return true;
  }

  // It also files the run's hazards.
  std::optional<Finding> fault_in(const Run& run) const {
    if (!run.view) return finding("wild_pointer", nullptr, run.address);
    const Address end = run.address + run.bytes();
    bool has_strayed = false;
    for (Address address = run.address; address < end;) {
      const auto holds = [&](const Extent& extent) { return extent.room_at(address) > 0; };
      const auto extent = std::find_if(run.view->extents.begin(), run.view->extents.end(), holds);
      if (extent == run.view->extents.end()) {
        const Index lane = (address - run.address) / width_;
        const Address element = run.address + lane * width_;
        if (const char* code = code_for_stray(*run.view, run.lane + lane, element, address))
          return finding(code, run.view, element);
        if (!std::exchange(has_strayed, true)) {
          const char* code = writes_ ? "store_to_padding" : "load_from_padding";
          program_.launch.hazard(program_, finding(code, run.view, element));
        }
        address = element + width_;
        continue;
      }
      if (writes_ && !extent->is_writable) return finding("read_only", run.view, address);
      address += extent->room_at(address);
    }
    if (run.address & (width_ - 1)) return finding("misaligned", run.view, run.address);
    return std::nullopt;
  }

  // For an element that leaves its tensor at `outside`: its fault, or null if it is only a hazard.
  const char* code_for_stray(const View& view, Index lane, Address element, Address outside) const {
    if (has_wrapped(lane, Index{1} << 32)) return "overflow";
    if (element < view.spare_begin || element + width_ > view.spare_end) return "out_of_bounds";
    if (!writes_ || view.may_overwrite_spare) return nullptr;
    const Byte* poison = reinterpret_cast<const Byte*>(&kPoison) + (outside & 1);
    const Index size = std::min<Index>(element + width_ - outside, 7);
    const bool is_unwritten =
        view.allocation->was_poisoned && !std::memcmp(bytes_at(outside), poison, size);
    return is_unwritten ? nullptr : "overwrites_neighbour";
  }

  void turn_off_stray_lanes() {
    for (Index first = first_on(0); first < lanes_;) {
      const Index end = end_of_run(first);
      if (fault_in(run_of(first, end))) report_stray_lanes(first, end);
      first = first_on(end);
    }
    if (stray_lanes_.empty()) return;
    narrowed_mask_.assign(lanes_, 1);
    if (mask_) std::copy_n(mask_, lanes_, narrowed_mask_.begin());
    for (const Index lane : stray_lanes_) narrowed_mask_[lane] = 0;
    mask_ = narrowed_mask_.data();
  }

  void report_stray_lanes(Index first, Index end) {
    for (Index lane = first; lane < end; ++lane) {
      if (const auto fault = fault_in(run_of(lane, lane + 1))) {
        program_.launch.fault(program_, *fault);
        stray_lanes_.push_back(lane);
      }
    }
  }

  // An offset that wraps all the way round lands inside its tensor, on the wrong element.
  void check_wrapped_offsets() const {
    if (!program_.marks(instruction_.in[0])) return;
    for (Index lane = first_on(0); lane < lanes_; lane = first_on(lane + 1)) {
      if (has_wrapped(lane, width_ << 32)) {
        const Run run = run_of(lane, lane + 1);
        program_.launch.fault(program_, finding("overflow", run.view, run.address));
      }
    }
  }

  // Whether 32-bit arithmetic overflowed on the way to this lane's address, and the tensor holds
  // another address that is the same but for a multiple of `period`.
  bool has_wrapped(Index lane, Index period) const {
    const Mark* marks = program_.marks(instruction_.in[0]);
    const View* view = program_.launch.memory.view_of(pointers_[lane]);
    if (!marks || marks[lane] != kOverflowed || !view) return false;
    const Address address = address_of(pointers_[lane]);
    for (const Extent& extent : view->extents) {
      const Address first = extent.begin + ((address - extent.begin) & (period - 1));
      for (Address meant = first; meant < extent.end; meant += period) {
        if (meant != address && extent.room_at(meant)) return true;
      }
    }
    return false;
  }

  Finding finding(const char* code, const View* view, Address address) const {
    return {code, instruction_.number, view ? view->number : -1, address};
  }

  Program& program_;
  const Instruction& instruction_;
  const Pointer* pointers_;
  const Byte* mask_;
  const Byte* given_mask_;
  std::vector<Byte> narrowed_mask_;
  std::vector<Index> stray_lanes_;
  const Index lanes_;
  const Index width_;
  const bool writes_;
};
