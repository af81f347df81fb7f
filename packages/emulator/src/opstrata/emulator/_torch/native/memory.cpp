#include "memory.h"

#include <pthread.h>

#include <set>
#include <unordered_map>

#include "order/work.h"
#include "pages.h"

namespace emulator {
namespace {

// A smaller result is copied, which gives it the GPU's alignment.
constexpr std::size_t kLeastAdopted = 1 << 20;

// Mirrored by `Usage` in binding.py.
struct Usage {
  Index allocated, peak_allocated, reserved, peak_reserved, blocks;
};

// The memory of the graphs that share it. A block that is freed in one is used again in the next.
struct Pool {
  Index users = 0;
  std::multimap<Index, Block*> free;  // By capacity.
};

struct Tables {
  std::map<const char*, BlockRef> mapped;
  std::unordered_map<Index, Pool> pools;
  std::array<Usage, kMostDevices + 1> usage{};  // The last is pinned memory's.
  Index serials = 0;
  bool lists_storages = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
};

// Never destroyed, since tensors are freed while the process exits.
Tables& tables = []() -> Tables& {
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
  return *new Tables;
}();

}  // namespace

// How many blocks that a graph was captured with have been unmapped.
EXPORTED Index captured_blocks_freed;
Index captured_blocks_freed = 0;

namespace {

// The functions from here to `release` need the lock to be held.

Usage& usage_of(c10::DeviceIndex device) {
  return tables.usage[device == kPinned ? kMostDevices : device];
}

void set_in_use(Block& block, bool is_in_use) {
  if (block.is_in_use == is_in_use) return;
  block.is_in_use = is_in_use;
  Usage& usage = usage_of(block.device);
  usage.blocks += is_in_use ? 1 : -1;
  usage.allocated += is_in_use ? block.capacity : -block.capacity;
  usage.peak_allocated = std::max(usage.peak_allocated, usage.allocated);
}

void map(const BlockRef& block, Index graph = 0) {
  block->serial = ++tables.serials;
  tables.mapped.emplace(block->begin, block);
  Usage& usage = usage_of(block->device);
  usage.reserved += block->capacity;
  usage.peak_reserved = std::max(usage.peak_reserved, usage.reserved);
  set_in_use(*block, true);
  order::hand_out(*block, graph);
}

// The caller drops the reference once it has let go of the lock.
BlockRef unmap(Block& block) {
  usage_of(block.device).reserved -= block.capacity;
  captured_blocks_freed += block.is_captured;
  auto entry = tables.mapped.extract(block.begin);
  return entry ? std::move(entry.mapped()) : BlockRef();
}

BlockRef put_back(Block& block) {
  if (!block.is_in_use) return {};
  set_in_use(block, false);
  order::take_back(block);
  const auto pool = tables.pools.find(block.pool);
  if (pool == tables.pools.end()) return unmap(block);
  const auto capture = captures.find(block.tenancy.stream->stream);
  block.tenancy.freed_in = capture == captures.end() ? 0 : capture->second.number;
  pool->second.free.emplace(block.capacity, &block);
  return {};
}

// A block serves only the stream that it was made for. One that `record_stream` has given to
// another is not used again in the same capture.
BlockRef take_from(Pool& pool, c10::DeviceIndex device, Index capacity, Index graph) {
  for (auto each = pool.free.lower_bound(capacity); each != pool.free.end(); ++each) {
    Block* block = each->second;
    const order::Tenancy& tenancy = block->tenancy;
    if (tenancy.stream->stream != current_stream(device)) continue;
    if (graph && tenancy.freed_in == graph && !tenancy.recorded.empty()) continue;
    pool.free.erase(each);
    set_in_use(*block, true);
    order::hand_out(*block, graph);
    return BlockRef::reclaim_copy(block);
  }
  return {};
}

// The deleter of a storage that owns its block.
void release(void* context) {
  const BlockRef block = BlockRef::reclaim(static_cast<Block*>(context));
  const std::lock_guard held(lock);
  if (block->other_owners > 0) {
    --block->other_owners;
  } else {
    put_back(*block);
  }
}

// The deleter of one that has only borrowed it.
void give_back(void* context) { BlockRef::reclaim(static_cast<Block*>(context)); }

c10::Device torch_device(c10::DeviceIndex device) {
  return device == kPinned ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, device);
}

c10::DataPtr owning(BlockRef block) {
  Block* raw = block.release();
  return {raw->begin, raw, release, torch_device(raw->device)};
}

void require_room(c10::DeviceIndex device, Index capacity) {
  if (device == kPinned || !settings.memory_bytes) return;
  const Index free = settings.memory_bytes - usage_of(device).reserved;
  using c10::CachingAllocator::format_size;
  TORCH_CHECK_WITH(OutOfMemoryError, capacity <= free, "CUDA out of memory. Tried to allocate ",
                   format_size(capacity), ". GPU ", int{device}, " has a total capacity of ",
                   format_size(settings.memory_bytes), " of which ", format_size(free),
                   " is free.");
}

BlockRef new_block(c10::DeviceIndex device, std::size_t size) {
  // Pinned memory has pages of its own, so that they can be protected.
  const Index alignment = device == kPinned ? getpagesize() : pages::kAlignment;
  const Index capacity = pages::rounded_up(size, alignment);
  Capture capture;
  Index pool = 0;
  if (device != kPinned) {
    capture = capture_on(current_stream(device));
    pool = capture.number ? capture.pool : thread.pool;
  }
  if (pool) {
    const std::lock_guard held(lock);
    if (BlockRef block = take_from(tables.pools[pool], device, capacity, capture.number)) {
      block->size = size;
      return block;
    }
  }
  require_room(device, capacity);
  char* begin = pages::allocate(capacity, alignment);
  if (!begin) unsupported("the host has too little memory to emulate this");
  BlockRef block = c10::make_intrusive<Block>();
  block->begin = begin;
  block->size = size;
  block->capacity = capacity;
  block->device = device;
  block->pool = pool;
  const std::lock_guard held(lock);
  map(block, capture.number);
  return block;
}

c10::DataPtr over_host_storage(const c10::Storage& host, Index capacity) {
  BlockRef block = c10::make_intrusive<Block>();
  block->begin = static_cast<char*>(host.mutable_data());
  block->size = host.nbytes();
  block->capacity = capacity;
  block->device = thread.device;
  block->lender = host;
  const std::lock_guard held(lock);
  map(block);
  return owning(std::move(block));
}

struct BlockAllocator final : c10::Allocator {
  static constexpr std::size_t kMostScrubbed = 1 << 16;

  explicit BlockAllocator(bool is_pinned) : is_pinned(is_pinned) {}

  c10::DataPtr allocate(std::size_t size) override {
    const c10::DeviceIndex device = is_pinned ? kPinned : thread.device;
    if (size == 0) return {nullptr, torch_device(device)};
    BlockRef block = new_block(device, size);
    block->is_poisoned = !is_pinned && !settings.skips_work && !settings.is_estimating;
    // Memory that comes back from a pool may hold what an earlier graph has computed.
    if (block->is_poisoned && !block->is_captured)
      pages::poison(block->begin, pages::rounded_up(size, pages::kAlignment));
    // Or a download would seem to change nothing, where the block still holds an earlier one.
    if (is_pinned && size <= kMostScrubbed) pages::poison(block->begin, block->capacity);
    return owning(std::move(block));
  }

  void copy_data(void* target, const void* source, std::size_t size) const override {
    default_copy_data(target, source, size);
  }

  const bool is_pinned;
};

}  // namespace

Block::~Block() {
  if (!lender) pages::free(begin, capacity);
}

c10::Allocator* device_allocator() {
  static auto* allocator = new BlockAllocator(false);
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new BlockAllocator(true);
  return allocator;
}

BlockRef block_at(const void* address) {
  const char* wanted = static_cast<const char*>(address);
  const std::lock_guard held(lock);
  const auto after = tables.mapped.upper_bound(wanted);
  if (after == tables.mapped.begin()) return {};
  const BlockRef& block = std::prev(after)->second;
  return wanted - block->begin < std::max(block->size, block->pool ? block->capacity : 0)
             ? block
             : BlockRef();
}

BlockRef block_of(const c10::Storage& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  if (pointer.get_deleter() != release && pointer.get_deleter() != give_back)
    return block_at(pointer.get());
  return BlockRef::reclaim_copy(static_cast<Block*>(pointer.get_context()));
}

c10::DataPtr adopt(const c10::Storage& result) {
  const std::size_t size = result.nbytes();
  if (!size || !result.data()) return {nullptr, torch_device(thread.device)};
  if (size >= kLeastAdopted && !thread.pool && !block_at(result.data())) {
    const Index capacity = pages::rounded_up(size, pages::kAlignment);
    require_room(thread.device, capacity);
    return over_host_storage(result, capacity);
  }
  BlockRef block = new_block(thread.device, size);
  block->is_poisoned = false;
  std::memcpy(block->begin, result.data(), size);
  return owning(std::move(block));
}

c10::DataPtr lend(const c10::Storage& storage) {
  const c10::Device device = torch_device(thread.device);
  if (!storage.nbytes()) return {nullptr, device};
  BlockRef block = block_of(storage);
  if (storage.device().is_cuda()) {
    TORCH_CHECK(block, "this tensor is not in the emulated GPU's memory");
    block->tenancy.is_shared_on_purpose = true;
    return borrow(std::move(block), storage.mutable_data(), device);
  }
  if (!block) return over_host_storage(storage, 0);
  const std::lock_guard held(lock);
  ++block->other_owners;
  return {storage.mutable_data(), block.release(), release, device};
}

c10::DataPtr borrow(BlockRef block, void* address, c10::Device device) {
  return {address, block.release(), give_back, device};
}

void list_storage(const c10::Storage& storage) {
  if (!tables.lists_storages) return;
  const std::lock_guard held(lock);
  auto& listed = tables.storages;
  if (listed.size() == listed.capacity())
    std::erase_if(listed, [](const auto& each) { return each.expired(); });
  listed.push_back(storage.getWeakStorageImpl());
}

// What Python is told of a block. Mirrored by `BlockFacts` in binding.py.
struct BlockFacts {
  Index begin, end, is_poisoned, device, serial, pool;
};

EXPORTED bool find_block(const void* address, BlockFacts* facts) {
  const BlockRef block = block_at(address);
  if (!block) return false;
  const Index begin = reinterpret_cast<Index>(block->begin);
  // A graph may have been captured with more of a pool's block than its latest owner has.
  const Index size = block->pool ? block->capacity : block->size;
  *facts = {begin, begin + size, block->is_poisoned, block->device, block->serial, block->pool};
  return true;
}

EXPORTED Index latest_serial() {
  const std::lock_guard held(lock);
  return tables.serials;
}

// It then holds what new memory does.
EXPORTED void poison_block(const void* address) {
  const BlockRef block = block_at(address);
  if (!block || block->device == kPinned) return;
  pages::poison(block->begin, block->size);
  block->is_poisoned = true;
}

EXPORTED void mark_captured(const void* address) {
  if (const BlockRef block = block_at(address)) block->is_captured = true;
}

EXPORTED Usage* memory_usage(int device) { return &usage_of(device); }

EXPORTED void use_pool(Index pool) {
  const std::lock_guard held(lock);
  ++tables.pools[pool].users;
}

EXPORTED void release_pool(Index number) {
  std::vector<BlockRef> unmapped;
  const std::lock_guard held(lock);
  Pool& pool = tables.pools[number];
  if (--pool.users > 0) return;
  for (const auto& [capacity, block] : pool.free) unmapped.push_back(unmap(*block));
  tables.pools.erase(number);
}

EXPORTED void set_thread_pool(Index pool) { thread.pool = pool; }

// Inductor's CUDA graphs keep a pool's books themselves, with the next five functions.
EXPORTED void visit_blocks_in_use(Index pool, void (*visit)(const void*)) {
  std::vector<const void*> addresses;
  {
    const std::lock_guard held(lock);
    for (const auto& [address, block] : tables.mapped) {
      if (block->pool != pool) continue;
      block->tenancy.is_shared_on_purpose = true;
      if (block->is_in_use) addresses.push_back(address);
    }
  }
  for (const void* address : addresses) visit(address);
}

EXPORTED void set_block_in_use(const void* address, bool is_in_use) {
  const BlockRef block = block_at(address);
  if (!block) return;
  const std::lock_guard held(lock);
  if (!is_in_use) {
    put_back(*block);
    return;
  }
  std::erase_if(tables.pools[block->pool].free,
                [&](const auto& entry) { return entry.second == block.get(); });
  set_in_use(*block, true);
}

EXPORTED bool owns_its_block(c10::StorageImpl* storage) {
  return storage->data_ptr().get_deleter() == release;
}

EXPORTED void set_owns_its_block(c10::StorageImpl* storage, bool owns) {
  BlockRef block = block_at(storage->data());
  if (!block || owns == owns_its_block(storage)) return;
  storage->set_data_ptr_noswap(owns ? owning(std::move(block))
                                    : borrow(block, block->begin, storage->device()));
}

EXPORTED void forbid_storage(c10::StorageImpl* storage, const char* message) {
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

EXPORTED void list_storages() { tables.lists_storages = true; }

EXPORTED void forbid_listed_storages(const char* message) {
  tables.lists_storages = false;
  for (const auto& listed : std::exchange(tables.storages, {})) {
    if (const auto storage = listed.lock()) {
      storage->set_data_ptr_noswap({nullptr, storage->device()});
      forbid_storage(storage.get(), message);
    }
  }
}

}  // namespace emulator
