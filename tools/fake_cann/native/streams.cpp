// Memory, streams and events. Device memory is host memory, and all work is done by the time a call returns.
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "fake.h"

namespace {

struct Event {
  std::chrono::steady_clock::time_point recorded;
};

int allocate(void** memory, size_t bytes) {
  return posix_memalign(memory, 512, bytes + 32) ? 207001 /* ACL_ERROR_RT_MEMORY_ALLOCATION */ : 0;
}

int release(void* memory) {
  std::free(memory);
  return 0;
}

int copy(void* to, size_t room, const void* from, size_t bytes) {
  if (bytes > room) return fake::fail("a copy is larger than its destination.");
  std::memmove(to, from, bytes);
  return 0;
}

int set(void* to, size_t /*room*/, int value, size_t bytes) {
  std::memset(to, value, bytes);
  return 0;
}

int new_stream(void** stream) {
  *stream = fake::new_handle();
  return 0;
}

int new_event(Event** event) {
  *event = new Event;
  return 0;
}

int host_sync() {
  ++fake::syncs;
  return 0;
}

int status(int* out, int value) {
  *out = value;
  return 0;
}

}  // namespace

extern "C" {
int aclrtMalloc(void** memory, size_t bytes) { return allocate(memory, bytes); }
int aclrtMallocAlign32(void** memory, size_t bytes) { return allocate(memory, bytes); }
int aclrtMallocHost(void** memory, size_t bytes) { return allocate(memory, bytes); }
int aclrtMallocHostWithCfg(void** memory, size_t bytes) { return allocate(memory, bytes); }
int aclrtFree(void* memory) { return release(memory); }
int aclrtFreeHost(void* memory) { return release(memory); }

int aclrtGetMemInfo(int /*kind*/, size_t* free, size_t* total) {
  *free = *total = size_t{64} << 30;
  return 0;
}

// The cube, vector, AI CPU and memory units are all idle, as the host does their work.
int aclrtGetDeviceUtilizationRate(int /*device*/, int* percentages) {
  for (int unit = 0; unit < 4; ++unit) percentages[unit] = 0;
  return 0;
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes) { return copy(to, room, from, bytes); }
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes) { return copy(to, room, from, bytes); }
int aclrtMemcpyAsyncWithCondition(void* to, size_t room, const void* from, size_t bytes) { return copy(to, room, from, bytes); }
int aclrtMemset(void* to, size_t room, int value, size_t bytes) { return set(to, room, value, bytes); }
int aclrtMemsetAsync(void* to, size_t room, int value, size_t bytes) { return set(to, room, value, bytes); }

int aclrtCreateStream(void** stream) { return new_stream(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return new_stream(stream); }
int aclrtCreateEventWithFlag(Event** event) { return new_event(event); }
int aclrtCreateEventExWithFlag(Event** event) { return new_event(event); }

int aclrtDestroyEvent(Event* event) {
  delete event;
  return 0;
}

int aclrtRecordEvent(Event* event) {
  event->recorded = std::chrono::steady_clock::now();
  return 0;
}

int aclrtEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return 0;
}

// Each of these values means "complete", and the last that no graph is being captured.
int aclrtQueryEventStatus(void* /*event*/, int* out) { return status(out, 1); }
int aclrtQueryEventWaitStatus(void* /*event*/, int* out) { return status(out, 0); }
int aclrtStreamQuery(void* /*stream*/, int* out) { return status(out, 0); }
int aclmdlRICaptureGetInfo(void* /*stream*/, int* out) { return status(out, 0); }

int aclrtSynchronizeStream() { return host_sync(); }
int aclrtSynchronizeStreamWithTimeout() { return host_sync(); }
int aclrtSynchronizeDevice() { return host_sync(); }
int aclrtSynchronizeDeviceWithTimeout() { return host_sync(); }
int aclrtSynchronizeEvent() { return host_sync(); }
}

SUCCEEDS(aclrtDestroyStream) SUCCEEDS(aclrtDestroyStreamForce) SUCCEEDS(aclrtStreamWaitEvent) SUCCEEDS(aclrtResetEvent)
SUCCEEDS(aclrtSetStreamFailureMode) SUCCEEDS(aclrtSetStreamOverflowSwitch) SUCCEEDS(aclrtSetStreamAttribute)
