// Device memory and pinned memory. Both are ordinary host memory.
#pragma once
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

#include "guard.h"

class Blocks {
 public:
  void* take(size_t bytes) {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard lock(mutex_);
    if (data) sizes_[static_cast<const char*>(data)] = bytes;
    used.increase(bytes);
    return data;
  }
  void give_back(void* data) {
    std::lock_guard lock(mutex_);
    used.decrease(sizes_.extract(static_cast<const char*>(data)).mapped());
    c10::free_cpu(data);
  }
  bool holds(const void* data) {
    std::lock_guard lock(mutex_);
    auto after = sizes_.upper_bound(static_cast<const char*>(data));
    return after != sizes_.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
  c10::CachingAllocator::Stat used;

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

// Never destroyed: tensors are still freed while the process exits.
inline Blocks& device_blocks = *new Blocks;
inline Blocks& pinned_blocks = *new Blocks;

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto device = npu();
    void* data = device_blocks.take(bytes);
    return {data, data, [](void* data) { device_blocks.give_back(data); }, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = device_blocks.used;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override { device_blocks.used.reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex) override { device_blocks.used.reset_peak(); }
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = pinned_blocks.take(bytes);
    return {data, data, [](void* data) { pinned_blocks.give_back(data); }, c10::DeviceType::CPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

inline DeviceMemory& device_memory = *new DeviceMemory;
inline PinnedMemory& pinned_memory = *new PinnedMemory;

// Gives a device storage new memory, which starts with the first bytes of `source`.
inline void refill(const c10::Storage& storage, size_t bytes, const c10::Storage& source) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  auto data = device_memory.allocate(bytes);
  data.unsafe_set_device(storage.device());
  if (size_t kept = std::min(bytes, source.nbytes())) std::memcpy(data.get(), source.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}
