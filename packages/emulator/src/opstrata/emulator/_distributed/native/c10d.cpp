// The parts of c10d's CUDA side that cannot be written in Python.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/Event.h>
#include <torch/headeronly/version.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace emulator {
namespace {

using c10::ivalue::Future;
using torch::jit::Stack;

constexpr auto kOwnKey = c10::DispatchKey::PrivateUse3;  // BODY_KEY in Python.

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);
}

// ProcessGroupNCCL's Work, for what the current stream has been given so far. One that is written
// in Python dies with its last Python reference, though C++ may hold it, as `wait_tensor` does.
class StreamWork final : public c10d::Work {
 public:
  StreamWork(c10::Device device, int64_t lane, int64_t ticket, std::vector<at::Tensor> outputs,
             bool is_barrier)
      : device_(device),
        lane_(lane),
        ticket_(ticket),
        is_barrier_(is_barrier),
        outputs_(std::move(outputs)),
        future_(c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::vector{device})) {
    event_.record(current_stream(device));
    future_->markCompleted(outputs_);
  }

  void synchronize() override {
    land(true);
    event_.block(current_stream(device_));
  }

  void blockCurrentStream() override { synchronize(); }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout != kNoTimeout) {
      event_.synchronize();
    } else if (is_barrier_) {
      current_stream(device_).synchronize();
    }
    return true;
  }

  bool isCompleted() override { return land(false) && event_.query(); }

  std::vector<at::Tensor> result() override { return outputs_; }

  // Whoever has the future can use the results without calling this object again.
  c10::intrusive_ptr<Future> getFuture() override {
    land(true);
    return future_;
  }

 private:
  // Whether the results are in memory. See `_land` in lanes.py.
  bool land(bool blocks) const {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_emulator::land", "");
    Stack stack{lane_, ticket_, blocks};
    op.callBoxedForDispatchKey(kOwnKey, stack);
    return stack.back().toBool();
  }

  const c10::Device device_;
  const int64_t lane_, ticket_;
  const bool is_barrier_;
  const std::vector<at::Tensor> outputs_;
  const c10::intrusive_ptr<Future> future_;
  c10::Event event_{c10::kCUDA};
};

void stream_work(const c10::OperatorHandle&, Stack* stack) {
  const Stack values = torch::jit::pop(*stack, 5);
  c10::intrusive_ptr<c10d::Work> work =
      c10::make_intrusive<StreamWork>(values[0].toDevice(), values[1].toInt(), values[2].toInt(),
                                      values[3].toTensorVector(), values[4].toBool());
  stack->emplace_back(std::move(work));
}

// Python cannot read it from a ReduceOp that has come through the dispatcher.
void premul_factor(const c10::OperatorHandle&, Stack* stack) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
  using Supplement = c10d::NCCLPreMulSumSupplement;
#else
  using Supplement = c10d::PreMulSumSupplement;
#endif
  const auto op = torch::jit::pop(*stack).toCustomClass<c10d::ReduceOp>();
  const auto& factor = *static_cast<const Supplement*>(op->supplement_.get());
  stack->push_back(factor.tensor_factor.defined() ? c10::IValue(factor.tensor_factor)
                                                  : c10::IValue(factor.double_factor));
}

// DistributedDataParallel needs one. torch's CPU build has none for CUDA, and a CUDA build's calls
// the driver.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

void register_for_good(const char* name, c10::KernelFunction kernel) {
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      {name, ""}, kOwnKey, std::move(kernel), std::nullopt, nullptr, "opstrata's emulator"));
}

}  // namespace

EXPORTED void register_timer() {
  const auto make = [](c10::Device) { return std::make_unique<Timer>(); };
  c10d::TimerRegistry()->Register(c10::kCUDA, make, c10::REGISTRY_PREFERRED);
}

// For the ops that binding.py defines.
EXPORTED void register_kernels() {
  using Kernel = c10::KernelFunction;
  register_for_good("_emulator::stream_work", Kernel::makeFromBoxedFunction<stream_work>());
  register_for_good("_emulator::premul_factor", Kernel::makeFromBoxedFunction<premul_factor>());
}

}  // namespace emulator
