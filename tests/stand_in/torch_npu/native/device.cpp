// Registers the device with torch. Python alone cannot give it an allocator, generators or more than one index.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "host_call.h"

namespace {
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::CppFunction;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<NpuGenerator>(npu(index));
  }
  at::Device getDeviceFromPtr(void*) const override { return npu(); }
  bool isPinnedPtr(const void* data) const override { return pinned_blocks.holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    refill(storage, bytes, storage);
  }
};

// The arguments of both: size, (stride,) dtype, layout, device, pin_memory(, memory_format).
template <bool is_strided>
void empty(const OperatorHandle&, c10::Stack* stack) {
  auto given = torch::jit::pop(*stack, 6);
  auto* options = given.data() + 1 + is_strided;
  TORCH_CHECK(!options[3].toOptional<bool>().value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(npu(options[2].isDevice() ? options[2].toDevice().index() : -1));
  auto size = given[0].toIntVector();
  auto dtype = c10::dtype_or_default(options[0].toOptional<at::ScalarType>());
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  stack->emplace_back(
      is_strided
          ? at::detail::empty_strided_generic(size, given[1].toIntVector(), &device_memory, keys, dtype)
          : at::detail::empty_generic(size, &device_memory, keys, dtype, given[5].toOptional<at::MemoryFormat>()));
}

void on_host(const OperatorHandle& op, c10::Stack* stack) {
  HostCall call(op.schema(), *stack);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  call.finish();
}

// For kernels that change only sizes and strides, and so take a device tensor as it is.
void as_it_is(const OperatorHandle& op, c10::Stack* stack) {
  const auto& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  c10::DeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// These take any shapes with the right numbers of elements, except in gloo.
bool takes_any_shape(const std::string& name) { return name.ends_with("_base_") && name != "c10d::alltoall_base_"; }

// The device's own kernel still picks the group's back end, so "hccl" refuses CPU tensors. That back end is gloo.
void collective(const OperatorHandle& op, DispatchKeySet keys, c10::Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (!keys.has(DispatchKey::PrivateUse1)) return op.redispatchBoxed(keys, stack);
  HostCall call(op.schema(), *stack);
  if (takes_any_shape(op.schema().name()))
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
      if (value->isTensor()) *value = value->toTensor().view(-1);
  op.redispatchBoxed(keys, stack);
  call.finish();
}

void give_default_generator(const OperatorHandle&, c10::Stack* stack) {
  stack->back() = default_generator(stack->back().toInt());
}

void register_kernels() {
  auto library = [](const char* name, DispatchKey key) {
    return new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
  };
  auto* aten = library("aten", DispatchKey::PrivateUse1);
  auto* c10d = library("c10d", DispatchKey::BackendSelect);
  aten->impl("empty.memory_format", CppFunction::makeFromBoxedFunction<empty<false>>());
  aten->impl("empty_strided", CppFunction::makeFromBoxedFunction<empty<true>>());

  const std::set<std::string> of_layout = {"aten::set_", "aten::resize_", "aten::is_set_to"};
  // These have one kernel for all devices, which looks at the device itself.
  const std::set<std::string> choosing = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  const std::set<std::string> in_python = {"aten::histc", "aten::native_dropout"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op) continue;
    auto full_name = c10::toString(name);
    if (name.name.starts_with("c10d::") && op->hasKernelForDispatchKey(DispatchKey::PrivateUse1))
      c10d->impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<collective>());
    if (!name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;
    if (in_python.count(full_name) || !(op->hasKernelForDispatchKey(DispatchKey::CPU) || choosing.count(full_name)))
      continue;
    const auto& results = op->schema().returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    aten->impl(full_name.c_str(), is_view || of_layout.count(name.name)
                                      ? CppFunction::makeFromBoxedFunction<as_it_is>()
                                      : CppFunction::makeFromBoxedFunction<on_host>());
  }
}
}  // namespace

extern "C" void start(int count) {
  device_count = count;
  c10::impl::DeviceGuardImplRegistrar(kNPU, new Guard);
  c10::SetAllocator(kNPU, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_kernels();
  (new torch::Library(torch::Library::DEF, "stand_in", std::nullopt, __FILE__, __LINE__))
      ->def("default_generator(int index) -> Generator", CppFunction::makeFromBoxedFunction<give_default_generator>());
}
