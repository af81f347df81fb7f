// The memory of the GPUs, and pinned host memory.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "order/history.h"
#include "state.h"

namespace emulator {

constexpr c10::DeviceIndex kPinned = -1;

// One allocation. It is "in use" while a storage owns it, and "mapped" while the GPU can reach it,
// which in a graph's pool is for as long as the pool lives. Its host memory stays until the last
// reference is gone, so that no tensor ever points at nothing.
struct Block : c10::intrusive_ptr_target {
  ~Block() override;

  char* begin = nullptr;
  Index size = 0;      // What was asked for.
  Index capacity = 0;  // What counts against the GPU's memory.
  Index serial = 0;    // No later block at this address has the same.
  Index pool = 0;
  Index other_owners = 0;  // Views of it on the GPU, if it is the host's.
  c10::DeviceIndex device = 0;
  bool is_in_use = false;
  bool is_poisoned = false;  // Whether a part of it may never have been written.
  bool is_captured = false;
  c10::Storage lender;  // Whose memory this is, if it is not the allocator's own.
  order::History history;
  order::Tenancy tenancy;
};

using BlockRef = c10::intrusive_ptr<Block>;

// Each allocates on the current GPU.
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();

// The mapped block that holds this address, or null.
BlockRef block_at(const void* address);
// Also one that is no longer mapped, if the storage keeps its memory.
BlockRef block_of(const c10::Storage& storage);

// The bytes of a result of the CPU's kernel, as memory of the current GPU.
c10::DataPtr adopt(const c10::Storage& result);
// Let the current GPU reach a storage, at no cost to its own memory. The host's is kept in use.
c10::DataPtr lend(const c10::Storage& storage);
// A pointer that keeps the block's host memory, and does not keep it in use.
c10::DataPtr borrow(BlockRef block, void* address, c10::Device device);

// Beside a real GPU, the emulated storages are listed, so that they can be emptied afterwards.
void list_storage(const c10::Storage& storage);

}  // namespace emulator
