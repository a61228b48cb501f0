// The scatters that a GPU leaves to the host, at the price of the whole target's way there and back.

#include "stand_in.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/util/determinism.h"

namespace {

class Scatter : public tf::OpKernel {
 public:
  explicit Scatter(tf::OpKernelConstruction* node)
      : OpKernel(node),
        cpu_(CpuKernel(node)),
        starts_from_zeros_(type_string() == "ScatterNd"),
        is_by_rows_(type_string().rfind("Resource", 0) == 0 && type_string().find("Nd") == std::string::npos) {}

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor &indices = context->input(starts_from_zeros_ ? 0 : 1),
                     &updates = context->input(starts_from_zeros_ ? 1 : 2);
    const uint64_t arguments[] = {indices.TotalBytes(), updates.TotalBytes()};
    const bool is_on_host = IsOnHost(indices, updates);
    cpu_->Compute(context);
    if (!is_on_host || !context->status().ok()) return;
    uint64_t target = 0;
    if (num_outputs()) {
      target = context->mutable_output(0)->TotalBytes();
    } else {
      tf::core::RefCountPtr<tf::Var> variable;
      OP_REQUIRES_OK(context, tf::LookupResource(context, context->input(0).flat<tf::ResourceHandle>()(0), &variable));
      target = variable->tensor()->TotalBytes();
    }
    for (uint64_t bytes : arguments) CountCopy(GpuOf(context), kHost, bytes);
    if (!starts_from_zeros_) CountCopy(GpuOf(context), kHost, target);
    CountCopy(kHost, GpuOf(context), target);
  }

 private:
  // DoScatter in resource_variable_ops.cc, and DoScatterNd in scatter_nd_op.cc.
  bool IsOnHost(const tf::Tensor& indices, const tf::Tensor& updates) const {
    if (!is_by_rows_) return tf::OpDeterminismRequired();
    const bool lacks_atomics = tf::DataTypeIsInteger(updates.dtype()) || updates.dtype() == tf::DT_BOOL;
    return indices.NumElements() && (lacks_atomics || tf::OpDeterminismRequired());
  }

  std::unique_ptr<tf::OpKernel> cpu_;
  const bool starts_from_zeros_, is_by_rows_;
};

const bool kScatter = Imitate<Scatter>(
    {"ResourceScatterUpdate", "ResourceScatterAdd", "ResourceScatterSub", "ResourceScatterMul", "ResourceScatterDiv",
     "ResourceScatterMin", "ResourceScatterMax", "ResourceScatterNdUpdate", "ResourceScatterNdAdd",
     "ResourceScatterNdSub", "ResourceScatterNdMin", "ResourceScatterNdMax", "TensorScatterUpdate", "TensorScatterAdd",
     "TensorScatterSub", "TensorScatterMin", "TensorScatterMax", "ScatterNd"});

}  // namespace
