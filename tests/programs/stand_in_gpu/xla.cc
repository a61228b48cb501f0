// Runs a jit_compile=True function that is placed on a GPU, on that GPU's memory, by XLA's compiler for CPUs.
//
// TensorFlow's own kernel does the work (xla_kernel_creator.cc, xla_ops.cc), so it also says which arguments are
// compile-time constants in the host's memory. It chooses the compiler by the type of the device that it is shown.

#include <utility>

#include "stand_in.h"
#include "tensorflow/compiler/jit/xla_kernel_creator.h"
#include "tensorflow/core/common_runtime/function.h"

extern "C" {
std::atomic<int64_t> launches[kMostGpus];
}

namespace {

tf::DeviceAttributes OfTypeCpu(tf::DeviceAttributes attributes) {
  attributes.set_device_type("CPU");
  return attributes;
}

// A GPU that calls itself a CPU.
class Disguised : public tf::Device {
 public:
  explicit Disguised(tf::Device* gpu)
      : Device(gpu->env(), OfTypeCpu(gpu->attributes())), gpu_(gpu), info_(*gpu->tensorflow_accelerator_device_info()) {
    info_.default_context = nullptr;  // or the kernel would hand its stream to XLA
    set_tensorflow_accelerator_device_info(&info_);
  }

  tf::Allocator* GetAllocator(tf::AllocatorAttributes wanted) override { return gpu_->GetAllocator(wanted); }
  tf::ResourceMgr* resource_manager() override { return gpu_->resource_manager(); }
  const Eigen::ThreadPoolDevice* eigen_cpu_device() override { return gpu_->eigen_cpu_device(); }
  const CpuWorkerThreads* tensorflow_cpu_worker_threads() const override {
    return gpu_->tensorflow_cpu_worker_threads();
  }
  // With this, a variable that XLA needs as a constant is copied to the host.
  absl::Status TryGetDeviceContext(tf::DeviceContext** found) override {
    *found = gpu_->tensorflow_accelerator_device_info()->default_context;
    (*found)->Ref();
    return absl::OkStatus();
  }
  absl::Status Sync() override { return gpu_->Sync(); }

 private:
  tf::Device* gpu_;
  AcceleratorDeviceInfo info_;
};

// A GPU's functions, on another device.
class MovedRuntime : public tf::FunctionLibraryRuntime {
 public:
  MovedRuntime(tf::FunctionLibraryRuntime* real, tf::Device* device) : real_(real), device_(device) {}

  tf::Device* device() override { return device_; }
  const tf::Device* device() const override { return device_; }

  absl::Status Instantiate(const std::string& name, tf::AttrSlice attributes, const InstantiateOptions& options,
                           Handle* handle) override {
    return real_->Instantiate(name, attributes, options, handle);
  }
  absl::Status ReleaseHandle(Handle handle) override { return real_->ReleaseHandle(handle); }
  const tf::FunctionBody* GetFunctionBody(Handle handle) override { return real_->GetFunctionBody(handle); }
  absl::Status GetRetTypes(Handle handle, tf::DataTypeVector* types) override {
    return real_->GetRetTypes(handle, types);
  }
  void Run(const Options& options, Handle handle, absl::Span<const tf::Tensor> arguments,
           std::vector<tf::Tensor>* results, DoneCallback done) override {
    real_->Run(options, handle, arguments, results, done);
  }
  void Run(const Options& options, Handle handle, tf::CallFrameInterface* frame, DoneCallback done) override {
    real_->Run(options, handle, frame, done);
  }
  absl::Status RunSync(Options options, Handle handle, absl::Span<const tf::Tensor> arguments,
                       std::vector<tf::Tensor>* results) override {
    return real_->RunSync(options, handle, arguments, results);
  }
  absl::Status RunSync(Options options, Handle handle, tf::CallFrameInterface* frame) override {
    return real_->RunSync(options, handle, frame);
  }
  absl::Status CreateKernel(const std::shared_ptr<const tf::NodeProperties>& node, tf::OpKernel** kernel) override {
    return real_->CreateKernel(node, kernel);
  }
  bool IsStateful(const std::string& name) const override { return real_->IsStateful(name); }
  std::function<void(std::function<void()>)>* runner() override { return real_->runner(); }
  const tf::DeviceMgr* device_mgr() const override { return real_->device_mgr(); }
  const tf::FunctionLibraryDefinition* GetFunctionLibraryDefinition() const override {
    return real_->GetFunctionLibraryDefinition();
  }
  tf::Env* env() override { return real_->env(); }
  const tf::ConfigProto* const config_proto() override { return real_->config_proto(); }
  std::string DebugString(Handle handle) override { return real_->DebugString(handle); }
  int graph_def_version() const override { return real_->graph_def_version(); }
  absl::Status Clone(std::unique_ptr<tf::FunctionLibraryDefinition>* library,
                     std::unique_ptr<tf::ProcessFunctionLibraryRuntime>* process, tf::FunctionLibraryRuntime** runtime,
                     bool skip_library) override {
    return real_->Clone(library, process, runtime, skip_library);
  }

 private:
  tf::FunctionLibraryRuntime* real_;
  tf::Device* device_;
};

class Cluster : public tf::AsyncOpKernel {
 public:
  Cluster(tf::OpKernelConstruction* node, std::unique_ptr<Disguised> device, std::unique_ptr<tf::OpKernel> launch)
      : AsyncOpKernel(node), device_(std::move(device)), launch_(std::move(launch)) {}

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    launches[GpuOf(context)] += 1;
    tf::OpKernelContext::Params* params = context->params();
    tf::DeviceBase* gpu = std::exchange(params->device, device_.get());
    tf::DeviceContext* streams = std::exchange(params->op_device_context, nullptr);
    launch_->AsAsync()->ComputeAsync(context, [=] {
      params->device = gpu;
      params->op_device_context = streams;
      done();
    });
  }

 private:
  std::unique_ptr<Disguised> device_;
  std::unique_ptr<tf::OpKernel> launch_;
};

class ClusterCreator : public tf::XlaKernelCreator {
  absl::Status CreateKernel(tf::FunctionLibraryRuntime* runtime, const std::shared_ptr<const tf::NodeProperties>& call,
                            std::unique_ptr<tf::OpKernel>* kernel) const override {
    tf::Device* gpu = runtime->device();
    if (gpu->device_type() != "GPU") return XlaKernelCreator::CreateKernel(runtime, call, kernel);
    auto device = std::make_unique<Disguised>(gpu);
    MovedRuntime moved(runtime, device.get());
    std::unique_ptr<tf::OpKernel> launch;
    absl::Status status = XlaKernelCreator::CreateKernel(&moved, call, &launch);
    if (!status.ok()) return status;
    tf::OpKernelConstruction node(tf::DeviceType("GPU"), gpu, gpu->GetAllocator({}), runtime, gpu->resource_manager(),
                                  call, launch->input_memory_types(), launch->output_memory_types(),
                                  runtime->graph_def_version(), &status);
    *kernel = std::make_unique<Cluster>(&node, std::move(device), std::move(launch));
    return status;
  }
};

const bool kXla = (tf::RegisterDefaultCustomKernelCreator(new ClusterCreator), true);

}  // namespace
