// The device: its memory, its copies and their count.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "stand_in.h"
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

// By source and destination: the bytes, and the number of copies. The last place is the host's.
extern "C" {
std::atomic<int64_t> traffic[kMostGpus + 1][kMostGpus + 1][2];
}

namespace {

struct Allocation {
  int gpu;
  uint64_t bytes;
};

constexpr int64_t kCapacity = int64_t{1} << 32;
std::mutex lock;
std::map<const char*, Allocation> allocations;  // by their start

// The GPU that holds this address, or kHost.
int OwnerOf(const void* address) {
  const char* byte = static_cast<const char*>(address);
  std::lock_guard<std::mutex> held(lock);
  auto next = allocations.upper_bound(byte);
  if (next == allocations.begin()) return kHost;
  const auto& [start, allocation] = *std::prev(next);
  return byte < start + allocation.bytes ? allocation.gpu : kHost;
}

void Copy(int source, int destination, void* to, const void* from, uint64_t bytes) {
  std::memcpy(to, from, bytes);
  CountCopy(source, destination, bytes);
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
    allocations[static_cast<char*>(memory->opaque)] = {device->ordinal, bytes};
  };
  gpu.deallocate = [](const SP_Device*, SP_DeviceMemoryBase* memory) {
    std::lock_guard<std::mutex> held(lock);
    allocations.erase(static_cast<char*>(memory->opaque));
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
                            TF_Status*) {
    Copy(OwnerOf(from->opaque), OwnerOf(to->opaque), to->opaque, from->opaque, bytes);
  };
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

}  // namespace

int GpuOf(tf::OpKernelContext* context) { return context->device()->tensorflow_accelerator_device_info()->gpu_id; }

void CountCopy(int source, int destination, uint64_t bytes) {
  traffic[source][destination][0] += bytes;
  traffic[source][destination][1] += 1;
}

extern "C" void SE_InitPlugin(SE_PlatformRegistrationParams* plugin, TF_Status*) {
  SP_Platform& platform = *plugin->platform;
  platform.struct_size = SP_PLATFORM_STRUCT_SIZE;
  platform.name = kPlatform;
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
