// Gives a CPU build of torch a device called "cuda", whose memory is host memory. Only allocation and views are here:
// every operator that computes goes to the fallback in device.py.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <vector>

using namespace at;
using Guard = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// The allocator. Python reads and sets these counters.
extern "C" {
int64_t sim_live = 0, sim_peak = 0, sim_capacity = 80LL << 30, sim_capturing = 0;
}

struct alignas(64) Header {
  int64_t in_graph;  // allocated during a capture: a graph may use the address for as long as it lives
  int64_t bytes;
};

static std::mutex allocating;
static std::vector<void*> graph_blocks;  // released by their tensors, and still in use by graphs

extern "C" void sim_free_graph_blocks() {
  std::lock_guard<std::mutex> lock(allocating);
  for (void* block : graph_blocks) free(block);
  graph_blocks.clear();
}

static void release(void* block) {
  std::lock_guard<std::mutex> lock(allocating);
  auto* header = static_cast<Header*>(block);
  sim_live -= header->bytes;
  if (header->in_graph) graph_blocks.push_back(block);
  else free(block);
}

static struct : c10::Allocator {
  DataPtr allocate(size_t size) override {
    std::lock_guard<std::mutex> lock(allocating);
    int64_t bytes = size;
    TORCH_CHECK_WITH(OutOfMemoryError, sim_live + bytes <= sim_capacity,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes");
    auto* header = static_cast<Header*>(aligned_alloc(64, sizeof(Header) + (size + 63) / 64 * 64));
    *header = {sim_capturing, bytes};
    memset(header + 1, 0xff, size);  // NaN in every float type, so that reading what was never written shows
    sim_live += bytes;
    sim_peak = std::max(sim_peak, sim_live);
    return {header + 1, header, release, Device(kCUDA, Guard::getDeviceIndex())};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} allocator;
REGISTER_ALLOCATOR(kCUDA, &allocator)

// The operators that make tensors.
static const DispatchKeySet keys(DispatchKey::CUDA);
using std::optional;

static Tensor sim_empty(IntArrayRef size, optional<ScalarType> type, optional<Layout>, optional<Device> device,
                        optional<bool>, optional<MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &allocator, keys, c10::dtype_or_default(type), format);
}

static Tensor sim_empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> type, optional<Layout>,
                                optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &allocator, keys, c10::dtype_or_default(type));
}

static void resize_storage(c10::Storage owner, int64_t bytes) {
  c10::DeviceGuard guard(owner.device());
  auto* storage = owner.unsafeGetStorageImpl();
  DataPtr block = allocator.allocate(bytes);
  memcpy(block.get(), storage->data(), std::min<size_t>(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(block));
  storage->set_nbytes(bytes);
}

static const Tensor& sim_resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

// Return the same memory as a CPU tensor, which does not keep it alive.
static Tensor on_host(const Tensor& tensor) {
  const auto& own = tensor.storage();
  c10::Storage storage({}, own.nbytes(), DataPtr(own.mutable_data(), kCPU), nullptr, false);
  auto twin = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return twin;
}

TORCH_LIBRARY(sim, m) {
  m.def("on_host(Tensor tensor) -> Tensor");
  m.impl("on_host", kCUDA, on_host);
  m.impl("on_host", DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  m.def("resize_storage(Storage storage, int bytes) -> ()", resize_storage);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", sim_empty);
  m.impl("empty_strided", sim_empty_strided);
  m.impl("resize_", sim_resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", static_cast<Tensor (*)(const Tensor&, int64_t, int64_t, int64_t)>(at::native::unfold));
}
