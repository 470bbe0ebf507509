// Memory, streams and events. Device memory is host memory.
// Only sends and receives go on after their call returns. The host does all other work itself, so it stands in for any
// stream that has to wait for them.
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "fake.h"

namespace {

struct Event {
  std::chrono::steady_clock::time_point recorded;
  fake::Pending pending;
};

// It is never destroyed, as a receive's thread may outlive main.
struct Streams {
  std::mutex mutex;  // guards each event too, which torch_npu's watchdog queries from its own thread
  std::map<void*, fake::Pending> ends;
  std::string error;
}& streams = *new Streams;

fake::Pending end_of(const Event* event) {
  std::lock_guard lock(streams.mutex);
  return event->pending;
}

int finish(const fake::Pending& pending) {
  fake::wait_for(pending);
  std::lock_guard lock(streams.mutex);
  return streams.error.empty() ? 0 : fake::fail(std::exchange(streams.error, ""));
}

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

int host_sync(const fake::Pending& pending) {
  ++fake::syncs;
  return finish(pending);
}

int device_sync() {
  std::unique_lock lock(streams.mutex);
  const auto ends = streams.ends;
  lock.unlock();
  for (const auto& [stream, end] : ends) fake::wait_for(end);
  return host_sync({});
}

int status(int* out, int value) {
  *out = value;
  return 0;
}

}  // namespace

fake::Pending fake::end_of(void* stream) {
  std::lock_guard lock(streams.mutex);
  return streams.ends[stream];
}

fake::Pending fake::enqueue(void* stream, Pending first, std::function<void()> work) {
  std::promise<void> promise;
  const Pending end = promise.get_future().share();
  std::lock_guard lock(streams.mutex);
  std::thread([first, work, earlier = std::exchange(streams.ends[stream], end), promise = std::move(promise)]() mutable {
    wait_for(first);
    wait_for(earlier);
    try {
      work();
    } catch (const std::exception& error) {
      std::lock_guard lock(streams.mutex);
      streams.error = std::string("a send or a receive failed, as ") + error.what() + ".";
    }
    promise.set_value();
  }).detach();
  return end;
}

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

int aclrtRecordEvent(Event* event, void* stream) {
  std::lock_guard lock(streams.mutex);
  *event = {std::chrono::steady_clock::now(), streams.ends[stream]};
  return 0;
}

int aclrtEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return 0;
}

// "Complete" is 1 for the first of these, and 0 for the next two.
int aclrtQueryEventStatus(Event* event, int* out) { return status(out, fake::is_done(end_of(event))); }
int aclrtQueryEventWaitStatus(Event* event, int* out) { return status(out, !fake::is_done(end_of(event))); }
int aclrtStreamQuery(void* stream, int* out) { return status(out, !fake::is_done(fake::end_of(stream))); }
int aclmdlRICaptureGetInfo(void* /*stream*/, int* out) { return status(out, 0); }  // no graph is being captured

int aclrtStreamWaitEvent(void* /*stream*/, Event* event) { return finish(end_of(event)); }  // no sync on a card
int aclrtSynchronizeStream(void* stream) { return host_sync(fake::end_of(stream)); }
int aclrtSynchronizeStreamWithTimeout(void* stream) { return host_sync(fake::end_of(stream)); }
int aclrtSynchronizeDevice() { return device_sync(); }
int aclrtSynchronizeDeviceWithTimeout() { return device_sync(); }
int aclrtSynchronizeEvent(Event* event) { return host_sync(end_of(event)); }
}

SUCCEEDS(aclrtDestroyStream) SUCCEEDS(aclrtDestroyStreamForce) SUCCEEDS(aclrtResetEvent)
SUCCEEDS(aclrtSetStreamFailureMode) SUCCEEDS(aclrtSetStreamOverflowSwitch) SUCCEEDS(aclrtSetStreamAttribute)
