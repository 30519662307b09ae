// The "sim" device: an accelerator as torch sees one, which computes with the CPU's kernels.
//
// Its memory is ordinary memory with another label. An op looks at its arguments through CPU tensors over the
// same bytes, so it copies nothing, and writes that its schema leaves out (BatchNorm's statistics) arrive.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

namespace {

using at::Tensor;
using c10::IValue;
using std::optional;
using torch::jit::Stack;

constexpr auto SIM = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(SIM, 0);
const c10::DispatchKeySet SIM_KEYS(c10::DispatchKey::PrivateUse1), CPU_KEYS(c10::DispatchKey::CPU);

std::atomic<int64_t> launches, waits, bytes_held, peak_bytes;

// Memory

// Owns bytes of the host on the device's behalf, and counts them.
struct Block {
  c10::Storage host;

  explicit Block(c10::Storage storage) : host(std::move(storage)) {
    const int64_t held = bytes_held += host.nbytes();
    for (int64_t peak = peak_bytes; peak < held && !peak_bytes.compare_exchange_weak(peak, held);) {
    }
  }
  ~Block() { bytes_held -= host.nbytes(); }
};

c10::DataPtr relabelled(const c10::Storage& host) {
  return {host.mutable_data(), new Block(host), [](void* block) { delete static_cast<Block*>(block); }, DEVICE};
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    return relabelled(c10::Storage(c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator()));
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} memory;

void lay_out(const Tensor& tensor, const c10::Storage& storage, const Tensor& like) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
}

Tensor twin(const Tensor& like, const c10::Storage& storage, c10::DispatchKeySet keys) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, like.dtype());
  lay_out(tensor, storage, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == SIM; }

// Pairs the device's tensors and storages with the host's for the length of one op.
class Bridge {
 public:
  Tensor to_host(const Tensor& tensor) {
    if (!on_device(tensor)) return tensor;
    for (auto& [device, host] : tensors_)
      if (device.is_same(tensor)) return host;
    return tensors_.emplace_back(tensor, twin(tensor, to_host(tensor.storage()), CPU_KEYS)).second;
  }

  c10::Storage to_host(const c10::Storage& storage) {
    for (auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    c10::DataPtr borrowed(storage.mutable_data(), at::kCPU);
    c10::Storage host({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), storage.resizable());
    return storages_.emplace_back(storage, host).second;
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [device, host] : tensors_)
      if (host.is_same(tensor)) return device;
    return twin(tensor, to_device(tensor.storage()), SIM_KEYS);
  }

  // The kernel may have resized an argument, or given it another storage.
  void write_back() {
    for (auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(relabelled(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      const auto storage = to_device(host.storage());
      if (!storage.is_alias_of(device.storage()) || host.sizes() != device.sizes() ||
          host.strides() != device.strides() || host.storage_offset() != device.storage_offset())
        lay_out(device, storage, host);
    }
  }

 private:
  c10::Storage to_device(const c10::Storage& storage) {
    for (auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    return storages_.emplace_back(c10::Storage({}, storage.nbytes(), relabelled(storage), &memory, true), storage)
        .first;
  }

  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

// Random numbers

struct Generator final : c10::GeneratorImpl {
  at::Generator host;

  explicit Generator(at::Generator source = at::detail::createCPUGenerator())
      : GeneratorImpl(DEVICE, SIM_KEYS), host(std::move(source)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.getIntrusivePtr()->get_state(); }
  Generator* clone_impl() const override { return new Generator(host.clone()); }
};

at::Generator& default_generator = *new at::Generator;  // Never destroyed: Python is gone by then.

at::Generator host_generator(const optional<at::Generator>& given) {
  const auto& generator = given && given->defined() ? *given : default_generator;
  TORCH_CHECK(generator.device().type() == SIM, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->host;
}

// Ops

template <class Change>
IValue with_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, with_tensors(list.get(at), change));
  return list;
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  Bridge bridge;
  const auto& parameters = op.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  for (size_t at = 0; at < parameters.size(); ++at) {
    IValue& value = (*stack)[first + at];
    if (parameters[at].name() == "generator") {
      value = host_generator(value.toOptional<at::Generator>());
    } else if (value.isDevice()) {
      value = c10::Device(at::kCPU);
    } else if (value.isStorage()) {
      value = bridge.to_host(value.toStorage());
    } else {
      value = with_tensors(value, [&](const Tensor& tensor) {
        TORCH_CHECK(!tensor.defined() || on_device(tensor) || !tensor.dim() || parameters[at].name() == "indices",
                    "Expected all tensors to be on the same device, but ", op.schema().name(), " got sim:0 and ",
                    tensor.device());
        return bridge.to_host(tensor);
      });
    }
  }
  op.redispatchBoxed(CPU_KEYS, stack);
  bridge.write_back();
  for (size_t at = first; at < stack->size(); ++at)
    (*stack)[at] = with_tensors((*stack)[at], [&](const Tensor& tensor) { return bridge.to_device(tensor); });
}

// The host needs a result to go on: a Python number, or the size of an output.
// `index` has that tag for the sake of masks, which torch has turned into positions with `nonzero` by then.
bool makes_the_host_wait(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

void launch(const c10::OperatorHandle& op, Stack* stack) {
  ++launches;
  waits += makes_the_host_wait(op);
  run_on_host(op, stack);
}

void read_number(const c10::OperatorHandle& op, Stack* stack) {
  ++waits;
  run_on_host(op, stack);
}

// As on CUDA, a copy between host and device blocks in either direction unless it is asked not to.
Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  ++(on_device(source) == on_device(target) || non_blocking ? launches : waits);
  Bridge bridge;
  at::AutoDispatchBelowADInplaceOrView unrecorded;
  bridge.to_host(target).copy_(bridge.to_host(source));
  return target;
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, optional<bool> train) {
  ++launches;
  Bridge bridge;
  const Tensor x = bridge.to_host(input), kept = at::ones_like(x, at::kBool);
  const bool drops = train.value_or(true);
  if (drops) kept.bernoulli_(1 - p, host_generator({}));
  return {bridge.to_device(x * kept * (drops && p < 1 ? 1 / (1 - p) : 1)), bridge.to_device(kept)};
}

int64_t attention_backend(const Tensor& query, const Tensor& key, const Tensor& value, const optional<Tensor>& mask,
                          double p, bool causal, optional<double> scale, bool grouped) {
  if (mask && mask->defined() && mask->requires_grad()) return 0;  // Only the unfused kind has that gradient.
  Bridge bridge;
  return at::native::_fused_sdp_choice_cpp(bridge.to_host(query), bridge.to_host(key), bridge.to_host(value),
                                           mask ? optional(bridge.to_host(*mask)) : mask, p, causal, scale, grouped);
}

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, SIM_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &memory, SIM_KEYS, c10::dtype_or_default(dtype));
}

// `parameter.data = ...` may move a dense tensor between the host and a GPU.
bool can_take_data(const Tensor& tensor, const Tensor& data) {
  return tensor.layout() == data.layout() && !tensor.is_meta() && !data.is_meta();
}

template <bool lower>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const auto dtype = lower ? at::autocast::get_autocast_dtype(SIM) : at::kFloat;
  for (size_t at = stack->size() - op.schema().arguments().size(); at < stack->size(); ++at)
    (*stack)[at] = with_tensors((*stack)[at], [&](const Tensor& t) { return at::autocast::cached_cast(dtype, t, SIM); });
  op.callBoxed(stack);
}

// "pow, Tensor_Scalar" in torch's lists is "pow.Tensor_Scalar" to the dispatcher.
std::string op_name(std::string listed) {
  const auto comma = listed.find(", ");
  return comma == std::string::npos ? listed : listed.replace(comma, 2, ".");
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

// The runtime: one device with one stream, whose work is always done already.

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(DEVICE); }
  c10::Stream getNewStream(c10::Device, int) const override { return getStream(DEVICE); }
  c10::Stream exchangeStream(c10::Stream) const override { return getStream(DEVICE); }
  bool queryStream(const c10::Stream&) const override { return true; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { ++waits; }
  void synchronizeStream(const c10::Stream&) const override { ++waits; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++waits; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = memory.allocate(size);
    if (const auto kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(boxed<launch>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy);
  m.impl("native_dropout", dropout);
  m.impl("_has_compatible_shallow_copy_type", can_take_data);
  m.impl("_local_scalar_dense", boxed<read_number>());
  // These only describe memory.
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  for (auto name : {"resize_", "set_", "set_.source_Tensor", "set_.source_Storage",
                    "set_.source_Storage_storage_offset", "is_set_to"})
    m.impl(name, boxed<run_on_host>());
  // A GPU has one kernel for each of these, which torch would take apart or refuse on an unknown device.
  for (auto name : {"native_layer_norm", "native_group_norm", "convolution", "convolution_backward"})
    m.impl(name, boxed<launch>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

// CUDA's lists of the ops that run in half precision, and in float32.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define IN_HALF(...) m.impl(op_name(#__VA_ARGS__).c_str(), boxed<autocast<true>>());
#define IN_FLOAT(...) m.impl(op_name(#__VA_ARGS__).c_str(), boxed<autocast<false>>());
  AT_FORALL_LOWER_PRECISION_FP(IN_HALF)
  AT_FORALL_FP32(IN_FLOAT)
  AT_FORALL_FP32_SET_OPT_DTYPE(IN_FLOAT)
}

extern "C" {

void sim_start() {
  c10::SetAllocator(SIM, &memory);
  c10::impl::DeviceGuardImplRegistrar(SIM, new Runtime);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(attention_backend);
}

void sim_set_default_generator(c10::GeneratorImpl* generator) {
  default_generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int64_t sim_launches() { return launches; }
int64_t sim_waits() { return waits; }
int64_t sim_bytes_held() { return bytes_held; }
int64_t sim_peak_bytes() { return peak_bytes; }
void sim_reset_peak() { peak_bytes = bytes_held.load(); }
}
