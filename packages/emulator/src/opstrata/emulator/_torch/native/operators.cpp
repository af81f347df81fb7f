// The kernels that torch's dispatcher runs for the CUDA key.
#include <c10/core/InferenceMode.h>

#include "attention.h"
#include "outline.h"
#include "placement.h"
#include "streams.h"

namespace emulator {
namespace {

Stack pop_arguments(const c10::OperatorHandle& op, Stack* stack) {
  const std::size_t count = op.schema().arguments().size();
  if (count == stack->size()) return std::move(*stack);
  return torch::jit::pop(*stack, count);
}

void push_results(Stack* stack, Stack results) {
  if (stack->empty()) {
    *stack = std::move(results);
  } else {
    stack->insert(stack->end(), results.begin(), results.end());
  }
}

// The CPU's kernel, or a body in Python, on aliases of the tensors.
class HostKernel final : public c10::OperatorKernel {
 public:
  explicit HostKernel(Rule rule) : rule_(std::move(rule)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    Stack values = pop_arguments(op, stack);
    const OnDevice on_device(device_of_call(schema, rule_, values));
    const Tensor* first = first_tensor(values);
    TORCH_CHECK_NOT_IMPLEMENTED(!rule_.refused.has(first), "\"", op.operator_name(),
                                "\" not implemented on CUDA for '",
                                first ? first->scalar_type() : c10::ScalarType::Undefined, "'");
    const Unobserved unobserved;
    const StreamKey stream = current_stream(thread.device);
    const Index capture = capture_on(stream).number;
    const bool waits = host_waits(schema, rule_, values, capture);
    if (waits) announce_wait(stream);

    if (settings.skips_work) {
      values = skip(op, values);
    } else if (capture) {
      values = record(op, values, capture);
    } else if (settings.is_estimating) {
      values = estimate(op, values, waits);
    } else if (!settings.device_count) {
      run(op, values);
    } else {
      run_in_order(op, values, waits);
    }
    push_results(stack, std::move(values));
  }

 private:
  void run_in_order(const c10::OperatorHandle& op, Stack& values, bool waits) const {
    const StreamKey stream = current_stream(thread.device);
    // An op that waits to learn its result's shape still has that result to write.
    const bool waits_for_result =
        rule_.is_copy ? waits || lands_at_once(values) : waits && rule_.gives_number;
    if (waits && !waits_for_result) order::host_waited_for(stream);
    // A copy between two GPUs waits for the current stream of each, and each waits for it.
    const std::optional<StreamKey> peer = rule_.is_copy ? peer_stream(values) : std::nullopt;
    if (peer) order::make_wait(stream, *peer);
    {
      order::OpWork work(op.schema(), rule_, values, /*are_aliases=*/false);
      run(op, values);
      work.finish(values);
    }
    if (peer) order::make_wait(*peer, stream);
    if (waits_for_result) order::host_waited_for(stream);
    order::report_races();
  }

  static bool lands_at_once(const Stack& copy) {
    const Tensor &target = copy[0].toTensor(), &source = copy[1].toTensor();
    return target.is_cpu() && target.numel() && !order::is_deferred(target, source);
  }

  static std::optional<StreamKey> peer_stream(const Stack& copy) {
    const Tensor& source = copy[1].toTensor();
    if (!source.is_cuda() || source.get_device() == thread.device) return std::nullopt;
    return current_stream(source.get_device());
  }

  void run(const c10::OperatorHandle& op, Stack& values) const {
    HostView view;
    c10::SmallVector<IValue, 2> written;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (is_written(op.schema().arguments()[i])) written.push_back(values[i]);
      values[i] = view.to_host(values[i]);
    }
    // It may move what was never written. A fill moves nothing, and `overwrite` sees to a copy.
    const bool spreads_poison = view.has_poisoned_storage && !rule_.is_fill && !rule_.is_copy;
    compute(op, rule_, values);
    view.update_arguments();
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool is_argument = is_written(op.schema().returns()[i]);
      values[i] = map_tensors(
          values[i], [&](const Tensor& result) { return view.to_device(result, is_argument); });
    }
    if (!spreads_poison) return;
    for (const IValue& each : written) mark_as_maybe_unwritten(each);
    for (const IValue& each : values) mark_as_maybe_unwritten(each);
  }

  Stack record(const c10::OperatorHandle& op, const Stack& arguments, Index capture) const {
    Stack results = Outline(op, rule_, arguments).results();
    auto* step = new Step(op, rule_, arguments, results);  // Python's from here on.
    tell("step", capture, c10::toString(op.operator_name()), reinterpret_cast<Index>(step),
         thread.streams[thread.device]);
    return results;
  }

  // What the host waits for is always computed, since the host goes on by it.
  Stack estimate(const c10::OperatorHandle& op, const Stack& arguments, bool waits) const {
    const bool is_upload = rule_.is_copy && arguments[0].toTensor().is_cuda();
    bool is_computed = waits && !is_upload;
    Stack results;
    if (!is_computed) {
      results = Outline(op, rule_, arguments).results();
      is_computed = is_worth_computing(op.schema(), rule_, arguments, results);
    }
    if (is_computed) {
      try {
        Stack computed = arguments;
        run_in_order(op, computed, waits);
        results = std::move(computed);
      } catch (const c10::Error&) {
        // An op may refuse values that were made up, as probabilities that do not sum to one.
        if (!waits && tell_of_op(op, arguments, results, false, waits)) return results;
        throw;
      }
    }
    tell_of_op(op, arguments, results, is_computed, waits);
    return results;
  }

  Stack skip(const c10::OperatorHandle& op, const Stack& arguments) const {
    const bool is_upload = rule_.is_copy && arguments[0].toTensor().is_cuda();
    const bool reads =
        rule_.is_copy ? !is_upload : host_waits(op.schema(), rule_, arguments, false);
    if (reads) tell("needs values", 0, c10::toString(op.operator_name()));
    return Outline(op, rule_, arguments).results();
  }

  const Rule rule_;
};

// For a kernel that is the same on any device: it makes a view, or only calls other ops.
void run_directly(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor* first = first_tensor(torch::jit::last(*stack, op.schema().arguments().size()));
  const OnDevice on_device(first && first->is_cuda() ? first->get_device() : thread.device);
  call_on_cpu(op, *stack);
}

// A `_foreach_` op runs here as one op for each tensor, and on a GPU as one kernel for many.
void run_foreach(const c10::OperatorHandle& op, Stack* stack) {
  if (!settings.is_estimating) return run_directly(op, stack);
  tell("foreach begins");
  run_directly(op, stack);
  tell("foreach ends", 0, op.schema().name());
}

void refuse(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack*) {
  const bool is_dense = keys.highestPriorityTypeId() == DispatchKey::CUDA;
  unsupported(c10::str("torch has ", op.operator_name(), is_dense ? "" : " for such a tensor",
                       " only as compiled GPU code"));
}

// `empty` and `empty_strided`, whose arguments differ by the strides and the memory format.
void allocate(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = pop_arguments(op, stack);
  const bool has_strides = arguments[1].isList();
  const IValue* options = &arguments[has_strides ? 2 : 1];
  const IValue &dtype = options[0], &device = options[2], &pins = options[3];
  TORCH_CHECK(pins.isNone() || !pins.toBool(), "Only dense CPU tensors can be pinned");
  const OnDevice on_device(resolved(device.isNone() ? -1 : device.toDevice().index()));
  const c10::ScalarType type = c10::dtype_or_default(dtype.toOptional<c10::ScalarType>());
  const auto sizes = arguments[0].toDimVector();
  if (has_strides) {
    push_results(stack, {empty_on_device(sizes, arguments[1].toDimVector(), type)});
    return;
  }
  Tensor made =
      at::detail::empty_generic(sizes, device_allocator(), c10::DispatchKeySet(DispatchKey::CUDA),
                                type, options[4].toOptional<c10::MemoryFormat>());
  list_storage(made.storage());
  if (settings.is_estimating) make_up_values(made);
  push_results(stack, {std::move(made)});
}

// `set_()` with no argument.
void drop_storage(const c10::OperatorHandle&, Stack* stack) {
  const Tensor& tensor = stack->back().toTensor();
  c10::TensorImpl& fields = *tensor.unsafeGetTensorImpl();
  fields.set_storage_keep_dtype(device_storage({nullptr, tensor.device()}, 0));
  fields.set_sizes_and_strides(c10::IntArrayRef{0}, c10::IntArrayRef{1}, 0);
}

void record_stream(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = pop_arguments(op, stack);
  const c10::Stream stream = arguments[1].toStream();
  order::record_stream(arguments[0].toTensor().storage().data_ptr(),
                       {stream.device_index(), stream.id()});
}

// The emulator's own ops, which binding.py defines.
void replay(const c10::OperatorHandle&, Stack* stack) {
  const c10::InferenceMode inference;  // Whatever mode its tensors were made in.
  const Unobserved unobserved;
  reinterpret_cast<const Step*>(torch::jit::pop(*stack).toInt())->replay();
}

void resize_storage(const c10::OperatorHandle&, Stack* stack) {
  const Index size = torch::jit::pop(*stack).toInt();
  const c10::Storage storage = torch::jit::pop(*stack).toStorage();
  TORCH_CHECK(size >= 0, "a storage cannot have ", size, " bytes");
  const OnDevice on_device(storage.device().index());
  c10::DataPtr data = device_allocator()->allocate(size);
  if (const std::size_t kept = std::min<std::size_t>(size, storage.nbytes()))
    std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

void synchronize(const c10::OperatorHandle&, Stack* stack) {
  DeviceGuard().synchronizeDevice(torch::jit::pop(*stack).toInt());
}

void view_on_gpu(const c10::OperatorHandle&, Stack* stack) {
  const OnDevice on_device(resolved(torch::jit::pop(*stack).toInt()));
  const Tensor tensor = torch::jit::pop(*stack).toTensor();
  const c10::Storage& storage = tensor.storage();
  stack->push_back(
      tensor_over(device_storage(lend(storage), storage.nbytes()), DispatchKey::CUDA, tensor));
}

bool makes_a_view(const c10::FunctionSchema& schema) {
  const auto& results = schema.returns();
  return !results.empty() && results[0].alias_info() && !is_written(results[0]);
}

c10::KernelFunction kernel_named(const std::string& name, Rule rule) {
  using Kernel = c10::KernelFunction;
  if (name == "direct") return Kernel::makeFromBoxedFunction<run_directly>();
  if (name == "foreach") return Kernel::makeFromBoxedFunction<run_foreach>();
  if (name == "unsupported") return Kernel::makeFromBoxedFunction<refuse>();
  if (name == "allocate") return Kernel::makeFromBoxedFunction<allocate>();
  if (name == "drop_storage") return Kernel::makeFromBoxedFunction<drop_storage>();
  if (name == "record_stream") return Kernel::makeFromBoxedFunction<record_stream>();
  if (name == "choose_attention") return Kernel::makeFromBoxedFunction<run_attention_choice>();
  if (name == "replay") return Kernel::makeFromBoxedFunction<replay>();
  if (name == "resize_storage") return Kernel::makeFromBoxedFunction<resize_storage>();
  if (name == "synchronize") return Kernel::makeFromBoxedFunction<synchronize>();
  if (name == "view_on_gpu") return Kernel::makeFromBoxedFunction<view_on_gpu>();
  return Kernel::makeFromBoxedFunctor(std::make_unique<HostKernel>(std::move(rule)));
}

// torch warns of the first kernel that is replaced, and the user has done nothing to earn that.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void tell(const char* event, Index number, const std::string& text, Index handle, Index stream) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_emulator::hear", "");
  const Unobserved unobserved;
  Stack stack{event, number, text, handle, stream};
  op.callBoxedForDispatchKey(kBodyKey, stack);
}

// It stays registered until its handle is given to `unregister_kernel`. Null means that this
// torch has no such op.
EXPORTED c10::RegistrationHandleRAII* register_kernel(const char* name, const char* overload,
                                                      const char* key, const char* kernel,
                                                      const char* traits, const char* refused,
                                                      const char* widened, const char* with_body) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchema({name, overload});
  if (!op) return nullptr;
  const bool is_view = std::string(kernel) == "host" && makes_a_view(op->schema());
  return new c10::RegistrationHandleRAII(dispatcher.registerImpl(
      {name, overload}, c10::parseDispatchKey(key),
      kernel_named(is_view ? "direct" : kernel, Rule(*op, traits, refused, widened, with_body)),
      std::nullopt, nullptr, "registered by opstrata's emulator"));
}

EXPORTED void unregister_kernel(c10::RegistrationHandleRAII* handle) { delete handle; }

EXPORTED const void* step_address(const Step* step, std::size_t number) {
  return number < step->addresses.size() ? step->addresses[number] : nullptr;
}

EXPORTED void destroy_step(Step* step) { delete step; }

EXPORTED void forbid_tensor(c10::TensorImpl* tensor, const char* message) {
  tensor->release_storage_and_set_meta_custom_data_ptr_error_msg_(message);
}

}  // namespace emulator
