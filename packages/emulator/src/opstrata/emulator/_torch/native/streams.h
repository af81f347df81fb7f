// torch's view of devices, streams and events. Work runs as soon as it is launched, so a wait only
// moves a clock, or in a capture becomes a step.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "order/work.h"

namespace emulator {

struct Event {
  std::chrono::steady_clock::time_point time;
  Capture capture;   // The one in which it was last recorded.
  Index record = 0;  // A number for that record, if it was in one.
  order::Clock clock;
};

// As in torch, each GPU has 32 streams of each priority, which are handed out in turn.
constexpr int kPooledStreams = 32, kPriorities = 4;
inline std::array<std::atomic<unsigned>, kMostDevices * kPriorities> streams_handed_out;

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

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    const int pool =
        resolved(device.index()) * kPriorities + std::clamp(-priority, 0, kPriorities - 1);
    return stream_on(device,
                     1 + pool * kPooledStreams + streams_handed_out[pool]++ % kPooledStreams);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_urgent) const override {
    return getNewStream(device, is_urgent ? -kPriorities : 0);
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

  // The answer is always that the work is done, and so the host then knows that.
  bool queryStream(const c10::Stream& stream) const override {
    if (const Index capture = capture_on(key(stream)).number) tell("forbidden", capture);
    order::host_waited_for(key(stream));
    return true;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    announce_wait(key(stream));
    order::host_waited_for(key(stream));
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    order::record_stream(data, key(stream));
  }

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
    order::host_waited_for_gpu(device);
  }

  void record(void** slot, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    static std::atomic<Index> records;
    if (!*slot) *slot = new Event;
    Event& event = *static_cast<Event*>(*slot);
    event.time = std::chrono::steady_clock::now();
    event.capture = capture_on(key(stream));
    if (event.capture.number) {
      event.record = ++records;
      return tell("record", event.capture.number, "", event.record, stream.id());
    }
    const std::lock_guard held(lock);
    event.clock = order::timeline_for(key(stream)).record();
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  // A stream that waits for an event of a capture joins that capture.
  void block(void* handle, const c10::Stream& stream) const override {
    if (!handle) return;
    const Event& event = *static_cast<Event*>(handle);
    const Index own = capture_on(key(stream)).number;
    if (own && own != event.capture.number) tell("outside wait", own, "", 0, stream.id());
    if (!is_running(event.capture)) {
      const std::lock_guard held(lock);
      return order::timeline_for(key(stream)).seen.join(event.clock);
    }
    tell("wait for record", event.capture.number, "", event.record, stream.id());
    const std::lock_guard held(lock);
    captures[key(stream)] = event.capture;
  }

  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  void synchronizeEvent(void* handle) const override {
    if (!handle) return;
    const Event& event = *static_cast<Event*>(handle);
    if (is_running(event.capture)) tell("captured event", event.capture.number);
    order::host_waited_for(event.clock);
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    tell("timed");
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace emulator
