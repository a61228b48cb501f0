// Kernels that work on a CPU where the GPU's do not: under op determinism, and on a batch of no rows.

#include <cstring>

#include "stand_in.h"
#include "tensorflow/core/util/determinism.h"

namespace {

// Each GPU kernel has a check of its own, and a message that names it.
class Nondeterministic : public tf::OpKernel {
 public:
  explicit Nondeterministic(tf::OpKernelConstruction* node) : OpKernel(node), cpu_(CpuKernel(node)) {}

  void Compute(tf::OpKernelContext* context) override {
    OP_REQUIRES(context, !tf::OpDeterminismRequired(),
                absl::UnimplementedError("A deterministic GPU implementation of " + type_string() +
                                         " is not currently available."));
    cpu_->Compute(context);
  }

 private:
  std::unique_ptr<tf::OpKernel> cpu_;
};

// Unlike the other convolutions and the poolings, it hands an empty batch to cuDNN (conv_grad_ops_3d.cc).
class Conv3dFilterGradient : public tf::OpKernel {
 public:
  explicit Conv3dFilterGradient(tf::OpKernelConstruction* node) : OpKernel(node), cpu_(CpuKernel(node)) {}

  void Compute(tf::OpKernelContext* context) override {
    OP_REQUIRES(context, context->input(0).NumElements(), absl::UnknownError("CUDNN_STATUS_BAD_PARAM: no rows"));
    cpu_->Compute(context);
  }

 private:
  std::unique_ptr<tf::OpKernel> cpu_;
};

// For an empty batch it leaves its result unwritten (depthwise_conv_grad_op.cc), which here is NaN.
class DepthwiseFilterGradient : public tf::OpKernel {
 public:
  explicit DepthwiseFilterGradient(tf::OpKernelConstruction* node) : OpKernel(node), cpu_(CpuKernel(node)) {}

  void Compute(tf::OpKernelContext* context) override {
    const bool is_empty = context->input(2).NumElements() == 0;
    cpu_->Compute(context);
    if (!is_empty || !context->status().ok()) return;
    std::memset(context->mutable_output(0)->data(), 0xff, context->mutable_output(0)->TotalBytes());
  }

 private:
  std::unique_ptr<tf::OpKernel> cpu_;
};

const bool kRefusals =
    Imitate<Nondeterministic>({"SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits",
                               "SparseTensorDenseMatMul", "ResizeNearestNeighborGrad", "CropAndResizeGradImage",
                               "CropAndResizeGradBoxes", "FakeQuantWithMinMaxVarsGradient",
                               "FakeQuantWithMinMaxVarsPerChannelGradient"}) &&
    Imitate<Conv3dFilterGradient>({"Conv3DBackpropFilter", "Conv3DBackpropFilterV2"}) &&
    Imitate<DepthwiseFilterGradient>({"DepthwiseConv2dNativeBackpropFilter"});

}  // namespace
