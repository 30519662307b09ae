// The "sim" devices: two accelerators as torch sees them, which compute with the CPU's kernels.
//
// Their memory is ordinary memory with another label. An op looks at its arguments through CPU tensors over the
// same bytes, so it copies nothing, and writes that its schema leaves out (BatchNorm's statistics) arrive.
//
// Every op runs at once, so memory always holds the true results. A side stream only seems to lag: what it
// writes is noted on the storage, and an op whose stream has not waited for that write is shown garbage there.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

namespace {

using at::Tensor;
using c10::IValue;
using std::optional;
using torch::jit::Stack;

constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex DEVICES = 2;
const c10::DispatchKeySet SIM_KEYS(c10::DispatchKey::PrivateUse1), CPU_KEYS(c10::DispatchKey::CPU);

std::atomic<int64_t> launches, waits, bytes_held, peak_bytes;
std::atomic<bool> capturing;  // For the whole process, so that it reaches autograd's threads.

// Devices and streams

thread_local c10::DeviceIndex current_index = 0;
thread_local c10::StreamId current_stream_ids[DEVICES] = {};  // 0 is a device's default stream.

// No index, which torch writes as -1, means the current device.
c10::Device device_at(c10::DeviceIndex index = -1) {
  TORCH_CHECK(index < DEVICES, "sim error: invalid device ordinal ", int(index));
  return {SIM, index < 0 ? current_index : index};
}

c10::Stream current_stream(c10::DeviceIndex index = -1) {
  const auto device = device_at(index);
  return c10::Stream(c10::Stream::UNSAFE, device, current_stream_ids[device.index()]);
}

// How many of each side stream's writes are known to be done. Each stream has such a vector clock, and so has
// the host, whose knowledge holds for all streams. An event is a copy of a clock, and to wait is to merge it in.
using Clock = std::unordered_map<c10::Stream, int64_t>;

std::mutex ordering;  // Guards the clocks, and each Block's writes.
std::unordered_map<c10::Stream, Clock> stream_clocks;
Clock host_clock;

Clock clock_of(c10::Stream stream) {
  std::lock_guard lock(ordering);
  return stream_clocks[stream];
}

void merge(Clock& known, const Clock& done) {
  for (auto [writer, count] : done) known[writer] = std::max(known[writer], count);
}

// Without a stream, it is the host that learns.
void learn(const Clock& done, optional<c10::Stream> stream = {}) {
  std::lock_guard lock(ordering);
  merge(stream ? stream_clocks[*stream] : host_clock, done);
}

void host_waits_for(const Clock& done) {
  TORCH_CHECK(!capturing, "sim error: operation not permitted when stream is capturing");
  ++waits;
  learn(done);
}

// The bytes that a side stream wrote, as a strided view of their storage, so that slices stay independent.
struct Write {
  c10::Stream stream;
  int64_t number;
  std::vector<int64_t> sizes, strides;
  int64_t offset;
  bool is_bool;

  Tensor within(const Tensor& bytes) const { return bytes.as_strided(sizes, strides, offset); }
};

// Memory

// A caching allocator's books, kept as CUDA's is: it reserves segments, serves a request from the smallest free
// piece that fits, and can give a segment back only when all of it is free. So it fragments when sizes vary.
class Cache {
  struct Piece {
    int64_t size, segment;
    bool is_free;
  };
  std::map<int64_t, Piece> pieces_;  // by address
  int64_t end_ = 0;
  std::mutex lock_;

  bool is_whole(std::map<int64_t, Piece>::iterator it) {
    const auto next = std::next(it);
    return it->first == it->second.segment && (next == pieces_.end() || next->second.segment != it->first);
  }

  void release_free_segments() {
    for (auto it = pieces_.begin(); it != pieces_.end();) {
      const auto next = std::next(it);
      if (it->second.is_free && is_whole(it)) reserved -= it->second.size, pieces_.erase(it);
      it = next;
    }
  }

 public:
  int64_t capacity = 0, reserved = 0, retries = 0;  // Without a capacity it keeps no books.

  int64_t take(int64_t size) {
    std::lock_guard lock(lock_);
    if (!capacity || !size) return -1;
    auto best = pieces_.end();
    for (auto it = pieces_.begin(); it != pieces_.end(); ++it)
      if (it->second.is_free && it->second.size >= size && (best == pieces_.end() || it->second.size < best->second.size) &&
          (it->second.size < LARGE) == (size < LARGE))
        best = it;
    if (best == pieces_.end()) {
      if (reserved + size > capacity) ++retries, release_free_segments();
      TORCH_CHECK_WITH(OutOfMemoryError, reserved + size <= capacity, "sim out of memory. Tried to allocate ", size,
                       " bytes; ", bytes_held.load(), " are allocated and ", reserved, " reserved, of ", capacity);
      best = pieces_.emplace(end_, Piece{size, end_, true}).first;
      end_ += size, reserved += size;
    }
    if (const int64_t rest = best->second.size - size; rest >= LARGE) {
      pieces_.emplace(best->first + size, Piece{rest, best->second.segment, true});
      best->second.size = size;
    }
    best->second.is_free = false;
    return best->first;
  }

  void give_back(int64_t address) {
    std::lock_guard lock(lock_);
    auto it = pieces_.find(address);
    if (it == pieces_.end()) return;
    it->second.is_free = true;
    const auto joins = [&](auto other) { return other->second.is_free && other->second.segment == it->second.segment; };
    if (auto next = std::next(it); next != pieces_.end() && joins(next)) it->second.size += next->second.size, pieces_.erase(next);
    if (it != pieces_.begin() && joins(std::prev(it))) std::prev(it)->second.size += it->second.size, pieces_.erase(it);
  }

  // Free bytes of segments that are partly in use: CUDA's `inactive_split_bytes`.
  int64_t stranded() {
    std::lock_guard lock(lock_);
    int64_t bytes = 0;
    for (auto it = pieces_.begin(); it != pieces_.end(); ++it)
      if (it->second.is_free && !is_whole(it)) bytes += it->second.size;
    return bytes;
  }

  // What is held already counts as reserved for good.
  void reset(int64_t bytes) {
    std::lock_guard lock(lock_);
    pieces_.clear();
    capacity = bytes, reserved = bytes_held, retries = 0;
  }

  static constexpr int64_t LARGE = 4096;  // Smaller requests have a pool of their own, and split no large piece.
};
Cache& cache = *new Cache;  // Never destroyed, since tensors may be freed at exit.

// Owns bytes of the host on the device's behalf, and counts them.
struct Block {
  c10::Storage host;
  std::vector<Write> writes;

  int64_t address;

  explicit Block(c10::Storage storage) : host(std::move(storage)), address(cache.take(host.nbytes())) {
    const int64_t held = bytes_held += host.nbytes();
    for (int64_t peak = peak_bytes; peak < held && !peak_bytes.compare_exchange_weak(peak, held);) {
    }
  }
  ~Block() { bytes_held -= host.nbytes(), cache.give_back(address); }
};

void free_block(void* block) { delete static_cast<Block*>(block); }

// The bytes go to the current device.
c10::DataPtr relabelled(const c10::Storage& host) {
  return {host.mutable_data(), new Block(host), free_block, device_at()};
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

Block* block_of(const Tensor& tensor) {
  return on_device(tensor) ? tensor.storage().data_ptr().cast_context<Block>(free_block) : nullptr;
}

// The current stream has written `tensor`. A default stream's work is done at once, and needs no note.
void note_write(const Tensor& tensor) {
  const auto stream = current_stream();
  Block* block = block_of(tensor);
  if (!stream.id() || !block || !tensor.numel()) return;
  std::lock_guard lock(ordering);
  const int64_t width = tensor.element_size();
  Write write{stream, ++stream_clocks[stream][stream], tensor.sizes().vec(), tensor.strides().vec(),
              tensor.storage_offset() * width, tensor.scalar_type() == at::kBool};
  for (auto& stride : write.strides) stride *= width;
  write.sizes.push_back(width);
  write.strides.push_back(1);
  std::erase_if(block->writes, [&](const Write& old) {
    return old.stream == stream && old.offset == write.offset && old.sizes == write.sizes &&
           old.strides == write.strides;
  });
  block->writes.push_back(std::move(write));
}

// The writes to `tensor`'s storage that neither the current stream nor the host has waited for.
std::vector<Write> unfinished_writes(const Tensor& tensor) {
  std::vector<Write> found;
  std::lock_guard lock(ordering);
  if (Block* block = block_of(tensor))
    for (const auto& write : block->writes)
      if (write.number > std::max(host_clock[write.stream], stream_clocks[current_stream()][write.stream]))
        found.push_back(write);
  return found;
}

// Pairs the device's tensors and storages with the host's for the length of one op, and makes the op's device
// the current one.
class Bridge {
 public:
  explicit Bridge(c10::Device device) : guard_(device) {}

  // `to_host` for an op that uses the values. Where a write is unfinished, bools are inverted and other bytes
  // are 0xFF: NaN, or -1. Only an op that `changes` the tensor leaves that garbage in its memory.
  Tensor read(const Tensor& tensor, bool changes = false) {
    const Tensor host = to_host(tensor);
    const auto writes = unfinished_writes(tensor);
    if (writes.empty()) return host;
    const Tensor bytes = at::empty({0}, at::kByte).set_(host.storage()), spoilt = bytes.clone();
    for (const auto& write : writes)
      write.is_bool ? write.within(spoilt).copy_(write.within(bytes) ^ 1) : write.within(spoilt).fill_(0xFF);
    const Tensor seen = twin(host, spoilt.storage(), CPU_KEYS);
    return changes ? host.copy_(seen) : seen;
  }

  // `to_device` for a result that the op has computed.
  Tensor result(const Tensor& host) {
    const Tensor tensor = to_device(host);
    note_write(tensor);
    return tensor;
  }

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

  c10::DeviceGuard guard_;
  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

// Random numbers

struct Generator final : c10::GeneratorImpl {
  at::Generator host;

  explicit Generator(c10::Device device, at::Generator source = at::detail::createCPUGenerator())
      : GeneratorImpl(device, SIM_KEYS), host(std::move(source)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.getIntrusivePtr()->get_state(); }
  Generator* clone_impl() const override { return new Generator(device(), host.clone()); }
};

auto* const default_generators = new at::Generator[DEVICES];  // Never destroyed: Python is gone by then.

at::Generator host_generator(const optional<at::Generator>& given) {
  const auto& generator = given && given->defined() ? *given : default_generators[current_index];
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

// An op runs where its tensors are, and one without tensors where its `device` argument says.
c10::Device device_of(c10::ArrayRef<IValue> arguments) {
  optional<c10::Device> found, named;
  for (const auto& value : arguments) {
    if (value.isDevice() && value.toDevice().type() == SIM) named = value.toDevice();
    with_tensors(value, [&](const Tensor& tensor) {
      if (!found && on_device(tensor)) found = tensor.device();
      return tensor;
    });
  }
  return found.value_or(named.value_or(device_at()));
}

// An op that only describes memory neither reads nor writes values, so streams mean nothing to it.
enum class Kind { DESCRIBES, COMPUTES, MAKES_THE_HOST_WAIT };

template <Kind kind>
void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  constexpr bool computes = kind != Kind::DESCRIBES;
  const auto& parameters = op.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  Bridge bridge(device_of(torch::jit::last(*stack, parameters.size())));
  if (kind == Kind::MAKES_THE_HOST_WAIT) host_waits_for(clock_of(current_stream()));
  const auto expect = [&](bool fits, c10::Device device) {
    TORCH_CHECK(fits || device == device_at(), "Expected all tensors to be on the same device, but ",
                op.schema().name(), " got ", device_at(), " and ", device);
  };
  std::vector<Tensor> changed;
  for (size_t at = 0; at < parameters.size(); ++at) {
    IValue& value = (*stack)[first + at];
    if (parameters[at].name() == "generator") {
      value = host_generator(value.toOptional<at::Generator>());
    } else if (value.isDevice()) {
      value = c10::Device(at::kCPU);
    } else if (value.isStorage()) {
      expect(value.toStorage().device_type() != SIM, value.toStorage().device());
      value = bridge.to_host(value.toStorage());
    } else {
      const bool changes = parameters[at].alias_info() && parameters[at].alias_info()->isWrite();
      value = with_tensors(value, [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        expect(!on_device(tensor) && (!tensor.dim() || parameters[at].name() == "indices"), tensor.device());
        if (!computes) return bridge.to_host(tensor);
        if (changes) changed.push_back(tensor);
        return bridge.read(tensor, changes);
      });
    }
  }
  op.redispatchBoxed(CPU_KEYS, stack);
  bridge.write_back();
  for (const auto& tensor : changed) note_write(tensor);
  for (size_t at = first; at < stack->size(); ++at)
    (*stack)[at] = with_tensors((*stack)[at], [&](const Tensor& tensor) {
      return computes ? bridge.result(tensor) : bridge.to_device(tensor);
    });
}

// The host needs a result to go on: a Python number, or the size of an output.
// `index` has that tag for the sake of masks, which torch has turned into positions with `nonzero` by then.
bool makes_the_host_wait(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

void launch(const c10::OperatorHandle& op, Stack* stack) {
  ++launches;
  (makes_the_host_wait(op) ? run_on_host<Kind::MAKES_THE_HOST_WAIT> : run_on_host<Kind::COMPUTES>)(op, stack);
}

// As on CUDA, a copy between host and device blocks in either direction unless it is asked not to. One between
// two devices runs on the source's current stream, and the target's current stream is ordered around it.
Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  Bridge bridge((on_device(source) ? source : target).device());
  const auto stream = current_stream(), targets = on_device(target) ? current_stream(target.get_device()) : stream;
  const bool within_devices = on_device(source) == on_device(target), blocks = !within_devices && !non_blocking;
  blocks ? host_waits_for(clock_of(stream)) : void(++launches);
  if (within_devices) learn(clock_of(targets), stream);
  at::AutoDispatchBelowADInplaceOrView unrecorded;
  bridge.to_host(target).copy_(bridge.read(source));
  if (!blocks) note_write(target);
  if (within_devices) learn(clock_of(stream), targets);
  return target;
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, optional<bool> train) {
  ++launches;
  Bridge bridge(input.device());
  const Tensor x = bridge.read(input), kept = at::ones_like(x, at::kBool);
  const bool drops = train.value_or(true);
  if (drops) kept.bernoulli_(1 - p, host_generator({}));
  return {bridge.result(x * kept * (drops && p < 1 ? 1 / (1 - p) : 1)), bridge.result(kept)};
}

int64_t attention_backend(const Tensor& query, const Tensor& key, const Tensor& value, const optional<Tensor>& mask,
                          double p, bool causal, optional<double> scale, bool grouped) {
  if (mask && mask->defined() && mask->requires_grad()) return 0;  // Only the unfused kind has that gradient.
  Bridge bridge(query.device());
  return at::native::_fused_sdp_choice_cpp(bridge.to_host(query), bridge.to_host(key), bridge.to_host(value),
                                           mask ? optional(bridge.to_host(*mask)) : mask, p, causal, scale, grouped);
}

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &memory, SIM_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &memory, SIM_KEYS, c10::dtype_or_default(dtype));
}

// No stream is still using memory when it is freed, so there is nothing to hold back.
void record_stream(Tensor&, c10::Stream) {}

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

// The runtime, through which autograd, `torch.accelerator`, `torch.Stream` and `torch.Event` reach the devices.

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  c10::Device getDevice() const override { return device_at(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return device_at(std::exchange(current_index, device_at(device.index()).index()));
  }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { exchangeDevice(device); }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device_at(device.index()));
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last;
    return c10::Stream(c10::Stream::UNSAFE, device_at(device.index()), ++last);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto previous = current_stream(stream.device_index());
    current_stream_ids[previous.device_index()] = stream.id();
    return previous;
  }
  bool isStreamCapturing(const c10::Stream&) const { return capturing; }  // Overrides where torch has it.

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock*>(std::exchange(*event, new Clock(clock_of(stream))));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void block(void* event, const c10::Stream& stream) const override { learn(*static_cast<Clock*>(event), stream); }

  // A query finds the work done, so that a loop that polls comes to an end.
  bool queryEvent(void* event) const override { return learn(*static_cast<Clock*>(event)), true; }
  bool queryStream(const c10::Stream& stream) const override { return learn(clock_of(stream)), true; }

  void synchronizeEvent(void* event) const override { host_waits_for(*static_cast<Clock*>(event)); }
  void synchronizeStream(const c10::Stream& stream) const override { host_waits_for(clock_of(stream)); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Clock done;
    std::unique_lock lock(ordering);
    for (auto& [stream, clock] : stream_clocks)
      if (stream.device() == device_at(index)) merge(done, clock);
    lock.unlock();
    host_waits_for(done);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(device_at(index));
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generators[device_at(index).index()];
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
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
  m.impl("_local_scalar_dense", boxed<run_on_host<Kind::MAKES_THE_HOST_WAIT>>());
  m.impl("record_stream", record_stream);
  // These only describe memory.
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  for (auto name : {"resize_", "set_", "set_.source_Tensor", "set_.source_Storage",
                    "set_.source_Storage_storage_offset", "is_set_to"})
    m.impl(name, boxed<run_on_host<Kind::DESCRIBES>>());
  // A GPU has one kernel for each of these, which torch would take apart or refuse on an unknown device.
  for (auto name : {"native_layer_norm", "native_group_norm", "convolution", "convolution_backward"})
    m.impl(name, boxed<launch>());
}

// `copy` resolves a conjugate view itself. torch's fallback would do that by copying, and so never end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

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
  default_generators[generator->device().index()] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int sim_is_capturing() { return capturing; }
int sim_exchange_capturing(int now) { return capturing.exchange(now); }

int64_t sim_launches() { return launches; }
int64_t sim_waits() { return waits; }
int64_t sim_bytes_held() { return bytes_held; }
int64_t sim_peak_bytes() { return peak_bytes; }
void sim_set_capacity(int64_t bytes) { cache.reset(bytes); }
int64_t sim_capacity() { return cache.capacity; }
int64_t sim_reserved() { return cache.capacity ? cache.reserved : bytes_held.load(); }
int64_t sim_retries() { return cache.retries; }
int64_t sim_stranded() { return cache.stranded(); }
void sim_reset_peak() { peak_bytes = bytes_held.load(); }
}
