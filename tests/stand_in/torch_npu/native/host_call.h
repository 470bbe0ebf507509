// Runs an operator on CPU tensors that share the memory of its device operands.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include "generator.h"
#include "memory.h"

class HostCall {
 public:
  using Tensor = at::Tensor;

  // Replaces the arguments on the stack, and refuses those that a device would.
  HostCall(const c10::FunctionSchema& schema, c10::Stack& stack) : schema_(schema), stack_(stack) {
    auto* values = stack.data() + stack.size() - schema.arguments().size();
    const auto& arguments = schema.arguments();
    for (size_t n = 0; n < arguments.size(); ++n)
      values[n] = map(values[n], [&](const Tensor& tensor) { return to_host(tensor, arguments[n]); });
    for (size_t n = 0; n < arguments.size(); ++n) {
      if (values[n].isDevice() && values[n].toDevice().type() == kNPU) {
        device_ = npu(values[n].toDevice().index());
        values[n] = c10::Device(c10::kCPU);
      } else if (arguments[n].name() == "generator") {
        values[n] = host_generator(values[n]);
      }
    }
  }

  // Replaces the results on the stack, and passes on what was resized.
  void finish() {
    for (auto& [on_device, on_host] : storages_)
      if (on_host.data() != on_device.data()) refill(on_device, on_host.nbytes(), on_host);
    for (auto& [on_device, on_host] : written_)
      if (on_device.sizes() != on_host.sizes() || on_device.strides() != on_host.strides())
        on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides(),
                                                               on_host.storage_offset());
    for (size_t n = stack_.size() - schema_.returns().size(); n < stack_.size(); ++n)
      stack_[n] = map(stack_[n], [&](const Tensor& tensor) { return to_device(tensor); });
  }

 private:
  static c10::IValue map(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t n = 0; n < list.size(); ++n) list.set(n, map(list.get(n), change));
    return list;
  }

  static Tensor over(c10::Storage storage, c10::DispatchKey key, const Tensor& like) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    return tensor;
  }

  Tensor to_host(const Tensor& tensor, const c10::Argument& argument) {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_copy = schema_.name() == "aten::copy_" || schema_.name() == "aten::_foreach_copy_";
    if (tensor.device().type() != kNPU) {
      bool is_index = argument.name() == "indices" && argument.type()->kind() == c10::TypeKind::ListType;
      TORCH_CHECK(is_copy || is_index || (tensor.dim() == 0 && !is_written), kMixed, "npu and ", tensor.device(),
                  where(argument));
      return tensor;
    }
    TORCH_CHECK(is_copy || !device_ || *device_ == tensor.device(), kMixed, *device_, " and ", tensor.device(),
                where(argument));
    TORCH_CHECK(!tensor.numel() || tensor.storage().data(), "the tensor's memory has been freed", where(argument));
    device_ = tensor.device();
    for (auto& [on_device, on_host] : tensors_)
      if (on_device.is_same(tensor)) return is_written ? written_.emplace_back(on_device, on_host).second : on_host;
    auto alias = over(host_storage(tensor.storage()), c10::DispatchKey::CPU, tensor);
    if (is_written) written_.emplace_back(tensor, alias);
    return tensors_.emplace_back(tensor, alias).second;
  }

  c10::Storage host_storage(const c10::Storage& storage) {
    for (auto& [on_device, on_host] : storages_)
      if (on_device.is_alias_of(storage)) return on_host;
    // A collective goes on after the call, so the alias keeps the memory alive.
    auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, c10::kCPU);
    c10::Storage alias({}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true);
    return storages_.emplace_back(storage, alias).second;
  }

  at::Generator host_generator(const c10::IValue& given) {
    bool is_given = given.isGenerator() && given.toGenerator().defined();
    auto generator = is_given ? given.toGenerator() : default_generator(device().index());
    TORCH_CHECK(generator.device().type() == kNPU, "Expected a 'npu' device type for generator but found '",
                generator.device(), "'");
    return generator.get<NpuGenerator>()->next();
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [on_device, on_host] : tensors_)
      if (on_host.is_same(tensor)) return on_device;
    if (schema_.name() == "aten::copy_") return tensor;  // to the host
    for (auto& [on_device, on_host] : storages_)
      if (on_host.is_alias_of(tensor.storage())) return over(on_device, c10::DispatchKey::PrivateUse1, tensor);
    c10::Storage storage({}, 0, c10::DataPtr(nullptr, device()), &device_memory, /*resizable=*/true);
    refill(storage, tensor.storage().nbytes(), tensor.storage());
    return over(storage, c10::DispatchKey::PrivateUse1, tensor);
  }

  c10::Device device() const { return device_ ? *device_ : npu(); }
  std::string where(const c10::Argument& argument) const {
    return c10::str(" (argument ", argument.name(), " of ", schema_.name(), ")");
  }

  static constexpr const char* kMixed =
      "Expected all tensors to be on the same device, but found at least two devices, ";
  const c10::FunctionSchema& schema_;
  c10::Stack& stack_;
  std::optional<c10::Device> device_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<Tensor, Tensor>> tensors_, written_;
};
