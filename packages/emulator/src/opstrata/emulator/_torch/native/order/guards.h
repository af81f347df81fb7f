// Catch the host at pinned memory that the GPU's unfinished work reads or writes.
//
// The host may come through NumPy or a bare pointer, so such pages are protected, and the signal
// that a touch raises is handled. That cannot raise in Python, so the next call to the GPU does.
#pragma once

#include "memory.h"

namespace emulator::order {

// These need the lock to be held.

// Protect the block as its history requires, from now on.
void guard(const BlockRef& block);
void unguard(Block& block);
// File the races among the host's touches since the last call, and make memory whole again.
void judge_host_touches();
void update_guards();

// These take it.

// Between the two, the GPU's work on this thread may touch the block.
void open_to_gpu(const BlockRef& block);
void close_to_gpu();

}  // namespace emulator::order
