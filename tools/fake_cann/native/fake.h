// What the parts of the fake share. Every function of CANN returns 0 for success.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <string>

// A function that has nothing to do without a card. Its arguments are ignored.
#define SUCCEEDS(name) \
  extern "C" int name() { return 0; }

// A function that makes an object at which the fake never looks.
#define MAKES_HANDLE(name) \
  extern "C" void* name() { return fake::new_handle(); }

namespace fake {

inline std::atomic<int> syncs, launches;
inline thread_local std::string last_error;

// Gives an error code, and leaves the message that torch_npu adds to its exception.
inline int fail(const std::string& message) {
  last_error = "fake CANN: " + message;
  return 500000;  // ACL_ERROR_INTERNAL_ERROR
}

inline void* new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<void*>(last += 16);
}

// Counts a kernel's launch, which computes nothing. It fails unless Python is about to fill in the values.
int launch(const char* kernel);

// The end of some work that goes on after its call has returned. It is empty if there is none.
using Pending = std::shared_future<void>;

inline void wait_for(const Pending& pending) {
  if (pending.valid()) pending.wait();
}

inline bool is_done(const Pending& pending) {
  return !pending.valid() || pending.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// Gives the end of what was enqueued on a stream.
Pending end_of(void* stream);

// Runs the work on a thread, after `first` and the stream's earlier work. The next wait reports its exception.
Pending enqueue(void* stream, Pending first, std::function<void()> work);

}  // namespace fake
