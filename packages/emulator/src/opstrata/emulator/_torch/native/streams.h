// torch's view of devices, streams and events. Work runs as soon as it is launched, so streams and
// events matter only to a capture.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "state.h"

namespace emulator {

struct Event {
  std::chrono::steady_clock::time_point time;
  Capture capture;  // The one in which it was last recorded.
};

inline bool is_running(const Capture& capture) {
  if (!capture.number) return false;
  const std::lock_guard held(lock);
  for (const auto& [stream, each] : captures) {
    if (each.number == capture.number) return true;
  }
  return false;
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  static StreamKey key(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

  static c10::Stream stream_on(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, resolved(device.index())}, id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return settings.device_count; }
  c10::Device getDevice() const override { return {c10::kCUDA, thread.device}; }
  void setDevice(c10::Device device) const override { thread.device = resolved(device.index()); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) thread.device = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, thread.streams[resolved(device.index())]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> latest;
    return stream_on(device, ++latest);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    thread.streams[before.device_index()] = stream.id();
    return before;
  }

  // These two are not in the interface of every supported torch, and so do not say `override`.
  void* getStreamNativeHandle(const c10::Stream stream) const {
    return reinterpret_cast<void*>(stream.id());
  }

  bool isStreamCapturing(const c10::Stream& stream) const { return capture_on(key(stream)).number; }

  bool queryStream(const c10::Stream& stream) const override {
    if (const Index capture = capture_on(key(stream)).number) tell("forbidden", capture);
    return true;
  }

  void synchronizeStream(const c10::Stream& stream) const override { wait_for(key(stream)); }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    device = resolved(device);
    Index capture = 0;
    if (is_any_capturing) {
      const std::lock_guard held(lock);
      for (const auto& [stream, each] : captures) {
        if (stream.first == device) capture = each.number;
      }
    }
    if (capture) tell("forbidden", capture);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {std::chrono::steady_clock::now(), capture_on(key(stream))};
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  // A stream that waits for an event of a capture joins that capture.
  void block(void* event, const c10::Stream& stream) const override {
    if (!event || !is_running(static_cast<Event*>(event)->capture)) return;
    const std::lock_guard held(lock);
    captures[key(stream)] = static_cast<Event*>(event)->capture;
  }

  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event && is_running(static_cast<Event*>(event)->capture))
      tell("captured event", static_cast<Event*>(event)->capture.number);
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    tell("timed");
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace emulator
