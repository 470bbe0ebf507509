// As on the real device, the random state is a seed and an offset, and a seed gives other numbers than the CPU's.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "guard.h"

class NpuGenerator final : public c10::GeneratorImpl {
 public:
  explicit NpuGenerator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }
  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    TORCH_CHECK(given.numel() == sizeof(state_), "RNG state is wrong size");
    std::memcpy(&state_, given.data(), sizeof(state_));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(state_)}, at::kByte);
    std::memcpy(bytes.data_ptr(), &state_, sizeof(state_));
    return bytes.getIntrusivePtr();
  }

  // A CPU generator for one operator call. It takes only 32 bits of a seed, so all 128 are mixed into them.
  at::Generator next() {
    std::lock_guard lock(mutex_);
    state_.offset += 4;
    return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(state_.seed) + state_.offset));
  }

 private:
  NpuGenerator* clone_impl() const override {
    auto* copy = new NpuGenerator(device());
    copy->state_ = state_;
    return copy;
  }
  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto& generators = *[] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < device_count; ++index) made->push_back(at::make_generator<NpuGenerator>(npu(index)));
    return made;
  }();
  return generators[npu(index).index()];
}
