// A CUDA build of torch registers its allocator's options as it loads. torch_npu aborts if one of its own is taken.
#include <dlfcn.h>

#include <string>
#include <unordered_set>

namespace {

using Options = std::unordered_set<std::string>;
Options hidden;

// c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys(), which an older torch lacks.
Options& registered() {
  static Options none;
  void* c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  void* get = dlsym(c10, "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev");
  return get ? reinterpret_cast<Options& (*)()>(get)() : none;
}

}  // namespace

extern "C" void fake_cann_hide_allocator_options() { hidden.swap(registered()); }
extern "C" void fake_cann_restore_allocator_options() { registered().merge(hidden); }
