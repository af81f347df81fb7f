// Random number generators whose state is a seed and an offset, as CUDA's is.
//
// The two seed one of the CPU's for each op. So a state gives the same numbers on every run, but
// not a real GPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include "state.h"

namespace emulator {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({c10::kCUDA, device}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // The seed for the numbers of one op.
  std::uint64_t draw() {
    const std::lock_guard held(mutex_);
    const std::uint64_t drawn = mixed(mixed(state_->seed) + state_->offset);
    state_->offset += kNumbersInAStep;
    return drawn;
  }

  void set_current_seed(std::uint64_t seed) override { *state_ = {seed, 0}; }
  std::uint64_t current_seed() const override { return state_->seed; }
  std::uint64_t get_offset() const override { return state_->offset; }

  void set_offset(std::uint64_t offset) override {
    TORCH_CHECK(offset % kNumbersInAStep == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }

  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  // A state with no offset is taken too.
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    const std::size_t size = bytes.numel();
    TORCH_CHECK(size == sizeof(State) || size == sizeof(State::seed), "RNG state is wrong size");
    State state{};
    std::memcpy(static_cast<void*>(&state), bytes.data(), size);
    set_current_seed(state.seed);
    set_offset(state.offset);
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto sharer = c10::make_intrusive<Generator>(device_.index());
    sharer->state_ = state_;
    return sharer;
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    const auto* own_kind = dynamic_cast<const Generator*>(other.get());
    TORCH_CHECK(own_kind, "Expected a CUDA Generator");
    state_ = own_kind->state_;
  }

 private:
  static constexpr std::uint64_t kNumbersInAStep = 4;  // Of Philox.

  struct State {
    std::uint64_t seed = c10::default_rng_seed_val;
    std::uint64_t offset = 0;
  };

  // The finaliser of SplitMix64.
  static std::uint64_t mixed(std::uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  Generator* clone_impl() const override {
    auto* twin = new Generator(device_.index());
    *twin->state_ = *state_;
    return twin;
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Python makes them, when CUDA is started in a block.
inline auto& default_generators = *new std::array<at::Generator, kMostDevices>;

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  at::Generator& generator = default_generators[resolved(device)];
  if (!generator.defined()) generator = at::make_generator<Generator>(resolved(device));
  return generator;
}

// While it lives, the CPU's default generator has this seed. For an op that takes no generator.
class SeededDefault {
 public:
  explicit SeededDefault(std::uint64_t seed) : saved_(host_.get_state()) {
    host_.set_current_seed(seed);
  }
  ~SeededDefault() { host_.set_state(saved_); }

 private:
  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  at::Tensor saved_;
};

}  // namespace emulator
