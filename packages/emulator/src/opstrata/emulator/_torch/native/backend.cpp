// Put the emulated GPU where torch looks for CUDA, and put back what was there.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>

#include "attention.h"
#include "generators.h"
#include "memory.h"
#include "streams.h"

// From torch/csrc/utils/device_lazy_init.h, which would need Python's own headers.
namespace torch::utils {
void set_requires_device_init(c10::DeviceType device_type, bool value);
}

namespace emulator {
namespace {

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return settings.device_count; }
  c10::DeviceIndex deviceCount() const override { return settings.device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return thread.device; }
  c10::DeviceIndex current_device() const override { return thread.device; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  std::string showConfig() const override { return "  - An emulated GPU\n"; }

  void deviceSynchronize(c10::DeviceIndex device) const override {
    DeviceGuard().synchronizeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(device);
  }

  bool isPinnedPtr(const void* address) const override {
    const BlockRef block = block_at(address);
    return block && block->device == kPinned;
  }

  c10::Device getDeviceFromPtr(void* address) const override {
    const BlockRef block = block_at(address);
    return {c10::kCUDA, resolved(block ? block->device : kPinned)};
  }
};

auto& guard_slot() { return c10::impl::device_guard_impl_registry[static_cast<int>(c10::kCUDA)]; }

// torch makes its hooks once and for all, so their class is what changes. They hold no data.
static_assert(sizeof(Hooks) == sizeof(void*));
void* hooks_slot() { return const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks()); }

// What torch had before.
struct {
  char hooks[sizeof(Hooks)];
  const c10::impl::DeviceGuardImplInterface* guard;
  c10::Allocator* allocator;
} original;

}  // namespace

EXPORTED Settings* device_settings() { return &settings; }

// With a real GPU, its hooks must be started first, since torch only ever starts one set.
EXPORTED void replace_cuda(bool has_real_gpu) {
  static const auto* guard = new DeviceGuard;
  if (has_real_gpu && at::detail::getCUDAHooks().hasCUDA()) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    original.allocator = c10::GetAllocator(c10::kCUDA);
  }
  original.guard = guard_slot().exchange(guard);
  c10::SetAllocator(c10::kCUDA, device_allocator());
  std::memcpy(original.hooks, hooks_slot(), sizeof(Hooks));
  new (hooks_slot()) Hooks;
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

// With no real GPU, the guard and the allocator stay for the tensors that outlive their block.
EXPORTED void restore_cuda(bool has_real_gpu) {
  std::memcpy(hooks_slot(), original.hooks, sizeof(Hooks));
  if (has_real_gpu) {
    guard_slot().store(original.guard);
    if (original.allocator) c10::SetAllocator(c10::kCUDA, original.allocator);
  }
}

// The next tensor that is made on "cuda" calls `torch.cuda._lazy_init` again.
EXPORTED void require_initialisation() { torch::utils::set_requires_device_init(c10::kCUDA, true); }

// A second call undoes the first.
EXPORTED void exchange_attention_choice() {
  static void* other = reinterpret_cast<void*>(choose_attention);
  // The stub has a setter and no getter. Its one member is its table.
  auto& stub = at::native::_fused_sdp_choice_stub;
  static_assert(sizeof(stub) == sizeof(at::native::DispatchStubImpl));
  std::swap(reinterpret_cast<at::native::DispatchStubImpl&>(stub).cuda_dispatch_ptr, other);
}

EXPORTED void set_default_generator(int device, c10::GeneratorImpl* generator) {
  default_generators[device] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// So that a program's streams are the same ones in each emulate() block.
EXPORTED void restart_stream_pools() {
  for (auto& count : streams_handed_out) count = 0;
}

EXPORTED int get_device() { return thread.device; }
EXPORTED void set_device(int device) { thread.device = device; }
EXPORTED Index get_stream(int device) { return thread.streams[device]; }
EXPORTED void set_stream(int device, Index stream) { thread.streams[device] = stream; }

EXPORTED Index capture_on_stream(int device, Index stream) {
  return capture_on({device, stream}).number;
}

EXPORTED void begin_capture(int device, Index stream, Index number, Index pool) {
  const std::lock_guard held(lock);
  captures[{device, stream}] = {number, pool};
  is_any_capturing = true;
}

EXPORTED void end_capture(Index number) {
  const std::lock_guard held(lock);
  std::erase_if(captures, [&](const auto& entry) { return entry.second.number == number; });
  is_any_capturing = !captures.empty();
}

}  // namespace emulator
