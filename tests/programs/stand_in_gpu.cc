// A device of type "GPU" for machines without one, which runs whole programs and counts the bytes on its links.
//
// TensorFlow places ops on it, and keeps their arguments in host or device memory, by its real table of GPU kernels.
// But each of those kernels is replaced by the CPU's, and "device memory" is ordinary memory.
// It has no CUDA, and so no XLA, cuDNN or NCCL.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"
#include "tensorflow/core/framework/kernel_def.pb.h"
#include "tensorflow/core/framework/node_properties.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf = tensorflow;

constexpr int kMostGpus = 8, kHost = kMostGpus;

// By source and destination: the bytes, and the number of copies. The last place is the host's.
extern "C" {
int64_t traffic[kMostGpus + 1][kMostGpus + 1][2];
}

namespace {

constexpr int64_t kCapacity = int64_t{1} << 32;
std::mutex lock;
std::map<const char*, int> owners;  // of each allocation, by its start

int OwnerOf(const SP_DeviceMemoryBase* memory) {
  std::lock_guard<std::mutex> held(lock);
  auto next = owners.upper_bound(static_cast<const char*>(memory->opaque));
  return next == owners.begin() ? kHost : std::prev(next)->second;
}

void Copy(int source, int destination, void* to, const void* from, uint64_t bytes) {
  std::memcpy(to, from, bytes);
  std::lock_guard<std::mutex> held(lock);
  traffic[source][destination][0] += bytes;
  traffic[source][destination][1] += 1;
}

void* Aligned(uint64_t bytes) { return std::aligned_alloc(256, (bytes + 255) / 256 * 256); }

// CUDA_VISIBLE_DEVICES hides some of the STAND_IN_GPUS, as it would real ones.
int CountGpus() {
  const char *installed = std::getenv("STAND_IN_GPUS"), *listed = std::getenv("CUDA_VISIBLE_DEVICES");
  int count = std::min(installed ? std::atoi(installed) : 1, kMostGpus);
  if (!listed) return count;
  return *listed ? std::min<int>(count, 1 + std::count(listed, listed + std::strlen(listed), ',')) : 0;
}

// Work is done as it is queued, so streams and events have nothing to do.
constexpr auto kNothing = [](auto...) {};
constexpr auto kNewHandle = [](const SP_Device*, auto** handle, TF_Status*) {
  static char shared;
  *handle = reinterpret_cast<std::remove_reference_t<decltype(*handle)>>(&shared);
};

void Describe(SP_StreamExecutor& gpu) {
  gpu.struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE;
  gpu.allocate = [](const SP_Device* device, uint64_t bytes, int64_t, SP_DeviceMemoryBase* memory) {
    *memory = {SP_DEVICE_MEMORY_BASE_STRUCT_SIZE, nullptr, Aligned(bytes), bytes};
    std::lock_guard<std::mutex> held(lock);
    owners[static_cast<char*>(memory->opaque)] = device->ordinal;
  };
  gpu.deallocate = [](const SP_Device*, SP_DeviceMemoryBase* memory) {
    std::lock_guard<std::mutex> held(lock);
    owners.erase(static_cast<char*>(memory->opaque));
    std::free(memory->opaque);
  };
  gpu.host_memory_allocate = [](const SP_Device*, uint64_t bytes) { return Aligned(bytes); };
  gpu.host_memory_deallocate = [](const SP_Device*, void* memory) { std::free(memory); };
  gpu.get_allocator_stats = [](const SP_Device*, SP_AllocatorStats*) -> TF_Bool { return false; };
  gpu.device_memory_usage = [](const SP_Device*, int64_t* free, int64_t* total) -> TF_Bool {
    *free = *total = kCapacity;
    return true;
  };

  gpu.sync_memcpy_htod = [](const SP_Device* device, SP_DeviceMemoryBase* to, const void* from, uint64_t bytes,
                            TF_Status*) { Copy(kHost, device->ordinal, to->opaque, from, bytes); };
  gpu.sync_memcpy_dtoh = [](const SP_Device* device, void* to, const SP_DeviceMemoryBase* from, uint64_t bytes,
                            TF_Status*) { Copy(device->ordinal, kHost, to, from->opaque, bytes); };
  gpu.sync_memcpy_dtod = [](const SP_Device*, SP_DeviceMemoryBase* to, const SP_DeviceMemoryBase* from, uint64_t bytes,
                            TF_Status*) { Copy(OwnerOf(from), OwnerOf(to), to->opaque, from->opaque, bytes); };
  static const SP_StreamExecutor direct = gpu;
  gpu.memcpy_htod = [](const SP_Device* device, SP_Stream, auto... rest) { direct.sync_memcpy_htod(device, rest...); };
  gpu.memcpy_dtoh = [](const SP_Device* device, SP_Stream, auto... rest) { direct.sync_memcpy_dtoh(device, rest...); };
  gpu.memcpy_dtod = [](const SP_Device* device, SP_Stream, auto... rest) { direct.sync_memcpy_dtod(device, rest...); };
  gpu.mem_zero = [](const SP_Device*, SP_Stream, SP_DeviceMemoryBase* memory, uint64_t bytes, TF_Status*) {
    std::memset(memory->opaque, 0, bytes);
  };
  constexpr auto fill = [](const SP_Device*, SP_Stream, SP_DeviceMemoryBase* memory, auto pattern, uint64_t bytes,
                           TF_Status*) {
    std::fill_n(static_cast<decltype(pattern)*>(memory->opaque), bytes / sizeof pattern, pattern);
  };
  gpu.memset = fill;
  gpu.memset32 = fill;

  gpu.create_stream = kNewHandle;
  gpu.create_event = kNewHandle;
  gpu.create_timer = kNewHandle;
  gpu.get_event_status = [](const SP_Device*, SP_Event) { return SE_EVENT_COMPLETE; };
  gpu.host_callback = [](const SP_Device*, SP_Stream, SE_StatusCallbackFn callback, void* argument) -> TF_Bool {
    TF_Status* status = TF_NewStatus();
    callback(argument, status);
    TF_DeleteStatus(status);
    return true;
  };
  gpu.destroy_stream = kNothing;
  gpu.create_stream_dependency = kNothing;
  gpu.get_stream_status = kNothing;
  gpu.destroy_event = kNothing;
  gpu.record_event = kNothing;
  gpu.wait_for_event = kNothing;
  gpu.destroy_timer = kNothing;
  gpu.start_timer = kNothing;
  gpu.stop_timer = kNothing;
  gpu.block_host_for_event = kNothing;
  gpu.block_host_until_done = kNothing;
  gpu.synchronize_all_activity = kNothing;
}

// The CPU's kernel for a node on a GPU, with its arguments in the memory where the GPU's kernel has them.
tf::OpKernel* CpuKernel(tf::OpKernelConstruction* node) {
  std::shared_ptr<const tf::NodeProperties> properties;
  tf::OpKernel* kernel = nullptr;
  absl::Status status = tf::NodeProperties::CreateFromNodeDef(node->def(), tf::OpRegistry::Global(), &properties);
  if (status.ok()) {
    status = tf::CreateOpKernel(tf::DeviceType("CPU"), node->device(), node->device()->GetAllocator({}),
                                node->function_library(), node->resource_manager(), properties,
                                node->graph_def_version(), &kernel);
  }
  if (!status.ok()) {
    node->SetStatus(status);
    return nullptr;
  }
  auto take = [](const tf::MemoryTypeVector& own, const tf::MemoryTypeSlice& wanted) {
    const_cast<tf::MemoryTypeVector&>(own).assign(wanted.begin(), wanted.end());
  };
  take(kernel->input_memory_types(), node->input_memory_types());
  take(kernel->output_memory_types(), node->output_memory_types());
  return kernel;
}

}  // namespace

extern "C" void SE_InitPlugin(SE_PlatformRegistrationParams* plugin, TF_Status*) {
  SP_Platform& platform = *plugin->platform;
  platform.struct_size = SP_PLATFORM_STRUCT_SIZE;
  platform.name = "STAND_IN";
  platform.type = "GPU";
  platform.use_bfc_allocator = platform.force_memory_growth = true;

  SP_PlatformFns& calls = *plugin->platform_fns;
  calls.struct_size = SP_PLATFORM_FNS_STRUCT_SIZE;
  calls.get_device_count = [](const SP_Platform*, int* count, TF_Status*) { *count = CountGpus(); };
  calls.create_device = [](const SP_Platform*, SE_CreateDeviceParams* wanted, TF_Status*) {
    *wanted->device = {SP_DEVICE_STRUCT_SIZE, nullptr, wanted->ordinal, nullptr, "stand-in"};
  };
  calls.create_device_fns = [](const SP_Platform*, SE_CreateDeviceFnsParams* wanted, TF_Status*) {
    wanted->device_fns->struct_size = SP_DEVICE_FNS_STRUCT_SIZE;
  };
  calls.create_stream_executor = [](const SP_Platform*, SE_CreateStreamExecutorParams* wanted, TF_Status*) {
    Describe(*wanted->stream_executor);
  };
  calls.create_timer_fns = [](const SP_Platform*, SP_TimerFns* timer, TF_Status*) {
    *timer = {SP_TIMER_FNS_STRUCT_SIZE, nullptr, [](SP_Timer) { return uint64_t{0}; }};
  };
  calls.destroy_device = kNothing;
  calls.destroy_device_fns = kNothing;
  calls.destroy_stream_executor = kNothing;
  calls.destroy_timer_fns = kNothing;
  plugin->destroy_platform = kNothing;
  plugin->destroy_platform_fns = kNothing;
}

// Of two kernels that fit a node, the one of higher priority is used. tf.data's have one already, and need no CUDA.
extern "C" void TF_InitKernel() {
  const tf::KernelList all = tf::GetAllRegisteredKernels();
  std::set<std::string> on_cpu;
  for (const tf::KernelDef& each : all.kernel()) {
    if (each.device_type() == "CPU") on_cpu.insert(each.op());
  }
  for (const tf::KernelDef& each : all.kernel()) {
    if (each.device_type() != "GPU" || each.priority() || !on_cpu.count(each.op())) continue;
    auto* replacement = new tf::KernelDef(each);
    replacement->set_priority(1);
    tf::kernel_factory::OpKernelRegistrar(replacement, "CpuKernel", CpuKernel);
  }
}
