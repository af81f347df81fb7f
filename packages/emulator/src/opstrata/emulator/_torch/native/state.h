// What the CUDA runtime would keep: the GPUs, each thread's place on them, and the captures.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <string>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace emulator {

using Index = std::int64_t;

constexpr int kMostDevices = 64;

// Python sets these. Mirrored by `Settings` in binding.py.
struct Settings {
  Index device_count;  // Zero outside any block.
  Index memory_bytes;  // Of each GPU.
  Index reports_waits;
  Index skips_work;     // Results get their shapes and no values.
  Index is_estimating;  // Large ops are skipped, and Python is told of each op. See estimating.h.
};
inline Settings settings;

struct ThreadState {
  c10::DeviceIndex device = 0;
  std::array<c10::StreamId, kMostDevices> streams{};
  Index pool = 0;  // Where its new memory goes outside a capture, or 0.
};
inline thread_local ThreadState thread;

// Guards the tables of this library. No call leaves the library while it is held.
inline std::mutex& lock = *new std::mutex;

// Tell Python, which may raise. See `_hear` in events.py.
void tell(const char* event, Index number = 0, const std::string& text = "", Index handle = 0,
          Index stream = 0);

[[noreturn]] inline void unsupported(const std::string& reason) {
  tell("unsupported", 0, reason);
  TORCH_CHECK(false, reason);
}

// A GPU's index, where a negative one means the current GPU.
inline c10::DeviceIndex resolved(c10::DeviceIndex device) {
  if (device < 0) return thread.device;
  // A tensor that has outlived its block may be on any.
  if (device >= (settings.device_count ? settings.device_count : kMostDevices)) {
    constexpr int kInvalidDevice = 101;
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, kInvalidDevice,
                                "CUDA error: invalid device ordinal");
  }
  return device;
}

class OnDevice {
 public:
  explicit OnDevice(c10::DeviceIndex device) : before_(thread.device) { thread.device = device; }
  ~OnDevice() { thread.device = before_; }

 private:
  c10::DeviceIndex before_;
};

// A graph that is being captured, by Python's number for it. Zero means none.
struct Capture {
  Index number = 0;
  Index pool = 0;
};

using StreamKey = std::pair<c10::DeviceIndex, c10::StreamId>;
inline std::map<StreamKey, Capture>& captures = *new std::map<StreamKey, Capture>;
inline std::atomic<bool> is_any_capturing;

inline StreamKey current_stream(c10::DeviceIndex device) {
  return {device, thread.streams[device]};
}

inline Capture capture_on(StreamKey stream) {
  if (!is_any_capturing) return {};
  const std::lock_guard held(lock);
  const auto found = captures.find(stream);
  return found == captures.end() ? Capture{} : found->second;
}

// The host is about to wait for the stream, as in `.item()`, which a capture refuses.
inline void announce_wait(StreamKey stream) {
  const Index capture = capture_on(stream).number;
  if (capture || settings.reports_waits) tell("wait", capture);
}

}  // namespace emulator
