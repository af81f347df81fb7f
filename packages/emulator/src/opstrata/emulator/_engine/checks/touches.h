// Notes the bytes that a launch touches, so that the device can hold it against other work.
#pragma once

#include "byte_map.h"
#include "core/address_space.h"
#include "footprint.h"

using footprint::Mode;

// In a transposed tile each column is a run that is all on or all off. Otherwise each lane counts
// as a column.
inline Index columns_of_tile(const Pointer* pointers, const Byte* mask, Index lanes, Index width) {
  Index columns = 1;
  while (columns < lanes && pointers[columns] != pointers[0] + width) columns *= 2;
  if (columns >= lanes || (mask && std::memcmp(mask, mask + columns, lanes - columns)))
    return lanes;
  Pointer stray = 0;
  for (Index lane = columns; lane < lanes; ++lane)
    stray |= (pointers[lane] - pointers[lane - columns]) ^ width;
  return stray ? lanes : columns;
}

class TouchLog {
 public:
  void note(const Program& program, const Run& run, Mode mode) {
    map_for(program, *run.view, mode).mark(run.address, run.address + run.bytes());
  }

  // For a load whose lanes lie apart, all in this view. `mask` is null if every lane is on.
  void note_scattered(const Program& program, const View& view, const Pointer* pointers,
                      const Byte* mask, Index lanes, Index width, Mode mode) {
    footprint::ByteMap& map = map_for(program, view, mode);
    const Index columns = columns_of_tile(pointers, mask, lanes, width);
    for (Index lane = 0; lane < columns; ++lane) {
      const Address address = address_of(pointers[lane]);
      if (!mask || mask[lane]) map.mark(address, address + lanes / columns * width);
    }
  }

  void wait_for_launch_before(Program& program) {
    program.has_waited = true;
    gathered_.holds_back |= !program.has_released;
  }

  // Once the launch has ended.
  const footprint::Footprint& gathered() {
    for (std::size_t i = 0; i < maps_.size(); ++i) {
      if (!maps_[i]) continue;
      const Index argument = i / kKinds, kind = i % kKinds;
      gathered_.parts.push_back({argument, Mode{kind / 2}, kind % 2 == 0, maps_[i]->gathered()});
    }
    maps_.clear();
    return gathered_;
  }

 private:
  static constexpr Index kKinds = 2 * footprint::kModes;  // Before the wait, and after.

  footprint::ByteMap& map_for(const Program& program, const View& view, Mode mode) {
    const std::size_t place =
        view.number * kKinds + 2 * static_cast<Index>(mode) + program.has_waited;
    if (place >= maps_.size()) maps_.resize(place + 1);
    if (!maps_[place]) maps_[place] = std::make_unique<footprint::ByteMap>();
    return *maps_[place];
  }

  std::vector<std::unique_ptr<footprint::ByteMap>> maps_;
  footprint::Footprint gathered_;
};
