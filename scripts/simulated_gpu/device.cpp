// Gives a CPU build of PyTorch two CUDA devices, whose memory is the host's.
//
// An operator on them checks its arguments by CUDA's rules, relabels them as the CPU's, runs the
// CPU kernel, and labels arguments and results back. So only one thread may compute at a time.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using Names = std::set<std::string>;

constexpr DeviceIndex DEVICE_COUNT = 2;
const Device HOST(c10::kCPU);

// As in CUDA, each thread has a current device of its own, and starts on the first.
thread_local DeviceIndex current_index = 0;

Device current_device() { return Device(c10::kCUDA, current_index); }

// Tells Python that the host would wait for the device here.
void (*report_wait)(const char* cause) = nullptr;

// ---- Memory

// Never destroyed, as tensors are still being freed while the process exits.
struct Memory {
  std::mutex lock;
  std::map<void*, int64_t> on_device;
  std::map<const char*, size_t> pinned;
  int64_t allocated = 0, peak = 0, capacity = 85'000'000'000;
}& memory = *new Memory;

void free_on_device(void* address) {
  {
    std::lock_guard guard(memory.lock);
    memory.allocated -= memory.on_device.extract(address).mapped();
  }
  c10::free_cpu(address);
}

// Counts a block of the CPU's allocator as the device's, until it is freed.
void charge(c10::DataPtr& block, int64_t bytes) {
  auto free_on_host = c10::GetDefaultCPUAllocator()->raw_deleter();
  if (!block.get() || !block.compare_exchange_deleter(free_on_host, free_on_device)) return;
  std::lock_guard guard(memory.lock);
  memory.on_device[block.get()] = bytes;
  memory.allocated += bytes;
  TORCH_CHECK_WITH(OutOfMemoryError, memory.allocated <= memory.capacity, "CUDA out of memory");
  memory.peak = std::max(memory.peak, memory.allocated);
}

// All bits set is a NaN in every float type, so a read of unwritten memory shows.
void poison(void* address, size_t bytes) {
  if (bytes) std::memset(address, 0xFF, bytes);
}

struct HostBacked : c10::Allocator {
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct DeviceAllocator : HostBacked {
  c10::DataPtr allocate(size_t bytes) override {
    auto block = c10::GetDefaultCPUAllocator()->allocate(bytes);
    poison(block.get(), bytes);
    charge(block, bytes);
    block.unsafe_set_device(current_device());
    return block;
  }
} device_allocator;

// FSDP's offload trains on stale weights unless `is_pinned` tells the truth.
struct PinnedAllocator : HostBacked {
  static void release(void* address) {
    std::lock_guard guard(memory.lock);
    memory.pinned.erase(static_cast<const char*>(address));
    c10::free_cpu(address);
  }

  static bool holds(const void* address) {
    std::lock_guard guard(memory.lock);
    auto after = memory.pinned.upper_bound(static_cast<const char*>(address));
    if (after == memory.pinned.begin()) return false;
    auto [start, bytes] = *std::prev(after);
    return address < start + bytes;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* address = c10::alloc_cpu(bytes + 1);
    std::lock_guard guard(memory.lock);
    memory.pinned[static_cast<const char*>(address)] = bytes + 1;
    return {address, address, release, HOST};
  }
} pinned_allocator;

// ---- Labels. PyTorch keeps these members protected, so subclasses reach them.

struct LabelledTensor : c10::TensorImpl {
  void label(Device device) {
    _change_backend_component_keys(device);
    device_opt_ = device;
  }
};

struct LabelledGenerator : at::CPUGeneratorImpl {
  void label(Device device) { device_ = device; }
};

void label_storage(const c10::Storage& storage, Device device) {
  auto* impl = storage.unsafeGetStorageImpl();
  auto& block = impl->_mutable_data_ptr_no_checks();
  block.unsafe_set_device(device);
  impl->set_allocator(device.is_cuda() ? &device_allocator : c10::GetDefaultCPUAllocator());
}

void label(const IValue& value, Device device) {
  if (value.isGenerator()) return value.toGenerator().get<LabelledGenerator>()->label(device);
  if (value.isStorage()) return label_storage(value.toStorage(), device);
  const Tensor& tensor = value.toTensor();
  static_cast<LabelledTensor*>(tensor.unsafeGetTensorImpl())->label(device);
  if (tensor.has_storage()) label_storage(tensor.storage(), device);
}

at::Generator new_generator(DeviceIndex index) {
  auto generator = at::make_generator<LabelledGenerator>();
  label(generator, index < 0 ? current_device() : Device(c10::kCUDA, index));
  return generator;
}

at::Generator* default_generators = new at::Generator[DEVICE_COUNT];  // made in Python

const at::Generator& default_generator(DeviceIndex index) {
  return default_generators[index < 0 ? current_index : index];
}

// ---- What PyTorch asks of a CUDA build. Streams and events do nothing, as work is done at once.

struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  using Stream = c10::Stream;
  DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(current_index, device.index()));
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override { report_wait("synchronize"); }
} device_guard;

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  // Only once `start` has run, as `import torch` would look for the rest of a CUDA build.
  bool hasCUDA() const override { return report_wait != nullptr; }
  bool isBuilt() const override { return hasCUDA(); }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICE_COUNT; }
  DeviceIndex deviceCount() const override { return DEVICE_COUNT; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::holds(address); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// ---- Operators

namespace {

// Their result, or its size, is read back to the host.
const Names READ_BACK = {
    "aten::_local_scalar_dense", "aten::equal",       "aten::nonzero",
    "aten::masked_select",       "aten::_unique2",    "aten::unique_dim",
    "aten::unique_consecutive",  "aten::bincount",    "aten::repeat_interleave",
    "aten::_linalg_eigh",        "aten::_linalg_svd",
};
// Most CPUs emulate bf16 slowly. Like tensor cores, these then add in fp32 and round once.
const Names PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution"};
// They have no CPU kernel of their own, but one for every device that would look for CUDA's.
const Names FOR_ANY_DEVICE = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};

template <class Visit>
void for_each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList()) {
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

// One call's arguments. While `on_host` lasts, those of a device are labelled as the CPU's.
class Call {
 public:
  Call(const c10::FunctionSchema& schema, c10::Stack& stack)
      : schema_(schema), name_(schema.name()), arguments_(&stack.back() + 1 - count()) {
    for (size_t i = 0; i < count(); i++) inspect(schema.arguments()[i], arguments_[i]);
    for (size_t i = 0; i < count(); i++) {
      if (schema.arguments()[i].name() == "generator") take_generator(arguments_[i]);
    }
    if (is_copy()) check_copy();
    if (READ_BACK.count(name_)) report_wait(name_.c_str());
  }

  Device device() const { return device_.value_or(current_device()); }

  template <class Work>
  void on_host(Work work) {
    for (auto& [value, _] : of_device_) label(value, HOST);
    auto label_back = c10::make_scope_exit([&] {
      for (auto& [value, device] : of_device_) label(value, device);
    });
    work();
  }

  bool came_from_host(const Tensor& tensor) const {
    return of_host_.count(tensor.unsafeGetTensorImpl());
  }

  // True if the products' operands were all bf16, and are now fp32.
  bool widen() {
    if (!PRODUCTS.count(name_) || !schema_.overload_name().empty()) return false;
    bool all_narrow = true;
    for (auto& [value, _] : of_device_) all_narrow &= value.toTensor().dtype() == at::kBFloat16;
    for (size_t i = 0; all_narrow && i < count(); i++) {
      if (arguments_[i].isTensor() && arguments_[i].toTensor().defined()) {
        arguments_[i] = arguments_[i].toTensor().to(at::kFloat);
      }
    }
    return all_narrow;
  }

 private:
  size_t count() const { return schema_.arguments().size(); }
  bool is_copy() const { return name_ == "aten::copy_"; }

  void inspect(const c10::Argument& argument, IValue& value) {
    for_each_tensor(value, [&](const Tensor& tensor) { inspect_tensor(argument, tensor); });
    if (value.isStorage()) take(value, value.toStorage().device());
    if (value.isDevice()) {
      meet(value.toDevice().has_index() ? value.toDevice() : current_device());
      value = HOST;
    }
  }

  void inspect_tensor(const c10::Argument& argument, const Tensor& tensor) {
    bool is_index = argument.name() == "indices" && name_.find("index") != std::string::npos;
    if (tensor.is_cuda()) {
      if (is_index && tensor.dtype() == at::kBool) report_wait("indexing by a mask");
      return take(tensor, tensor.device());
    }
    of_host_.insert(tensor.unsafeGetTensorImpl());
    if (is_index) return report_wait("upload of an index");
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_a_number = tensor.dim() == 0 && !is_written && name_ != "aten::cat";
    TORCH_CHECK(is_copy() || is_a_number, "Expected all tensors to be on the same device, but ",
                argument.name(), " of ", name_, " is on the cpu");
  }

  void take_generator(IValue& value) {
    if (value.isNone()) value = default_generator(device().index());
    Device own = value.toGenerator().device();
    TORCH_CHECK(own.is_cuda(), "Expected a 'cuda' device type for generator, in ", name_);
    of_device_.emplace_back(value, own);
  }

  void take(const IValue& value, Device device) {
    meet(device);
    of_device_.emplace_back(value, device);
  }

  void meet(Device device) {
    if (!device_) device_ = device;
    TORCH_CHECK(is_copy() || device == *device_, "Expected all tensors to be on the same device, "
                "but ", name_, " has both ", *device_, " and ", device);
  }

  void check_copy() const {
    bool is_blocking = !arguments_[2].toBool();
    if (of_host_.empty() || !is_blocking) return;
    report_wait(arguments_[0].toTensor().is_cuda() ? "upload" : "download");
  }

  const c10::FunctionSchema& schema_;
  const std::string& name_;
  IValue* arguments_;
  std::optional<Device> device_;
  std::vector<std::pair<IValue, Device>> of_device_;
  std::set<c10::TensorImpl*> of_host_;
};

// Gloo works in threads of its own, which must be done before the labels change.
void finish_collective(IValue& work) {
  work.toCustomClass<c10d::Work>()->wait();
  auto done = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
  done->markCompleted();
  work = c10d::Work::create_from_future(done);
}

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& schema = op.schema();
  size_t first_result = stack->size() - schema.arguments().size();
  Call call(schema, *stack);
  call.on_host([&] {
    c10::impl::ExcludeDispatchKeyGuard handled_above(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
        c10::python_ks);
    bool widened = call.widen();
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    if (widened) stack->back() = stack->back().toTensor().to(at::kBFloat16);
    if (!schema.returns().empty() && stack->back().isCustomClass()) finish_collective(stack->back());
  });
  bool is_unwritten = schema.name() == "aten::empty" || schema.name() == "aten::empty_strided";
  for (size_t i = first_result; i < stack->size(); i++) {
    for_each_tensor((*stack)[i], [&](const Tensor& result) {
      if (call.came_from_host(result)) return;
      if (!result.is_cuda()) label(result, call.device());
      if (!result.has_storage()) return;
      auto* storage = result.storage().unsafeGetStorageImpl();
      if (is_unwritten) poison(storage->mutable_data(), storage->nbytes());
      charge(storage->_mutable_data_ptr_no_checks(), storage->nbytes());
    });
  }
}

// Gives a CUDA kernel to each operator of `space` that has one for the CPU.
void register_kernels(const std::string& space) {
  auto* library =
      new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != space) continue;
    bool for_any_device = FOR_ANY_DEVICE.count(name.name) && name.overload_name.empty();
    if (for_any_device || op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

}  // namespace

extern "C" {

void start(void (*on_wait)(const char*)) {
  report_wait = on_wait;
  c10::impl::device_guard_impl_registry[static_cast<int>(c10::kCUDA)].store(&device_guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  register_kernels("aten");
  register_kernels("c10d");
}

void set_default_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int get_device() { return current_index; }
void set_device(int index) { current_index = index; }

int64_t allocated_bytes() { return memory.allocated; }
int64_t peak_bytes() { return memory.peak; }
void set_peak(int64_t bytes) { memory.peak = std::max(bytes, memory.allocated); }
int64_t get_capacity() { return memory.capacity; }
void set_capacity(int64_t bytes) { memory.capacity = bytes; }

// FSDP frees and gathers weights by resizing their storage, which is no operator.
bool resize_storage(c10::StorageImpl* storage, size_t bytes) try {
  auto block = device_allocator.allocate(bytes);
  block.unsafe_set_device(storage->device());
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(block.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(block));
  storage->set_nbytes(bytes);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}

}  // extern "C"
