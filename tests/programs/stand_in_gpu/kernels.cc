// Replaces the GPU's kernels, which need CUDA.

#include <map>
#include <set>
#include <string>

#include "stand_in.h"
#include "tensorflow/core/framework/kernel_def.pb.h"
#include "tensorflow/core/framework/node_properties.h"

static std::map<std::string, KernelFactory>& Imitations() {
  static std::map<std::string, KernelFactory> by_op;
  return by_op;
}

bool Imitate(std::initializer_list<const char*> ops, KernelFactory factory) {
  for (const char* op : ops) Imitations()[op] = factory;
  return true;
}

tf::OpKernel* CpuKernel(tf::OpKernelConstruction* node, const tf::NodeDef& changed) {
  std::shared_ptr<const tf::NodeProperties> properties;
  tf::OpKernel* kernel = nullptr;
  absl::Status status = tf::NodeProperties::CreateFromNodeDef(changed, tf::OpRegistry::Global(), &properties);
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

// Of two kernels that fit a node, the one of higher priority is used. tf.data's have one already, and need no CUDA.
// Nor do those for any device ("DEFAULT"), but collectives call NCCL.
extern "C" void TF_InitKernel() {
  const tf::KernelList all = tf::GetAllRegisteredKernels();
  std::set<std::string> on_cpu;
  for (const tf::KernelDef& each : all.kernel()) {
    if (each.device_type() == "CPU") on_cpu.insert(each.op());
  }
  for (const tf::KernelDef& each : all.kernel()) {
    const bool is_imitated = Imitations().count(each.op());
    const bool calls_nccl = is_imitated && each.device_type() == "DEFAULT" && each.op().rfind("Collective", 0) == 0;
    if (!(each.device_type() == "GPU" || calls_nccl) || each.priority()) continue;
    if (!is_imitated && !on_cpu.count(each.op())) continue;
    KernelFactory factory = CpuKernel;
    if (is_imitated) factory = Imitations()[each.op()];
    auto* replacement = new tf::KernelDef(each);
    replacement->set_device_type("GPU");
    replacement->set_priority(1);
    tf::kernel_factory::OpKernelRegistrar(replacement, "StandIn", factory);
  }
}
