// The current device and stream. Work is done at once, so streams have nothing to wait for and events only keep time.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

constexpr auto kNPU = c10::DeviceType::PrivateUse1;
inline int device_count = 0;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[128] = {};

inline c10::Device npu(c10::DeviceIndex index = -1) {
  index = index < 0 ? current_device : index;
  TORCH_CHECK(index < device_count, "there is no npu:", int(index), "; the stand-in has ", device_count, " devices");
  return {kNPU, index};
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  using Clock = std::chrono::steady_clock;

  c10::DeviceType type() const override { return kNPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kNPU, current_device}; }
  void setDevice(Device device) const override { current_device = npu(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex) const override {}

  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, npu(device.index()), id); }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[npu(device.index()).index()]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> last = 0;
    return stream(device, ++last);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}

  static Clock::time_point* time(void* event) { return static_cast<Clock::time_point*>(event); }
  void record(void** event, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    delete time(std::exchange(*event, new Clock::time_point(Clock::now())));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete time(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*time(end) - *time(start)).count();
  }
};
