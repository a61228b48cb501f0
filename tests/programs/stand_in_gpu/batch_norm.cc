// cuDNN's BatchNorm, where it differs from the CPU's (fused_batch_norm_op.cc and fused_batch_norm_op.cu.cc).

#include <algorithm>
#include <cmath>
#include <vector>

#include "stand_in.h"
#include "tensorflow/core/util/determinism.h"

namespace {

class BatchNorm : public tf::OpKernel {
 public:
  explicit BatchNorm(tf::OpKernelConstruction* node) : OpKernel(node), cpu_(CpuKernel(node)) {
    OP_REQUIRES_OK(node, node->GetAttr("epsilon", &epsilon_));
    OP_REQUIRES_OK(node, node->GetAttr("exponential_avg_factor", &factor_));
    OP_REQUIRES_OK(node, node->GetAttr("is_training", &is_training_));
  }

  void Compute(tf::OpKernelContext* context) override {
    enum { kMean = 1, kVariance, kReserve1, kReserve2 };
    const int64_t values = context->input(0).NumElements(), channels = context->input(1).NumElements();
    cpu_->Compute(context);
    if (!context->status().ok()) return;
    auto output = [&](int index) { return static_cast<float*>(context->mutable_output(index)->data()); };
    // NaN also stands for what the GPU leaves unwritten.
    auto spoil = [&](std::initializer_list<int> outputs) {
      for (int index : outputs) std::fill_n(output(index), channels, NAN);
    };
    if (values == 0) {
      spoil({kMean, kVariance, kReserve1, kReserve2});
    } else if (!is_training_) {
      spoil({kReserve1, kReserve2});
      if (factor_ == 1) spoil({kMean, kVariance});
    } else {
      float* reserve = output(kReserve2);
      for (int64_t channel = 0; channel < channels; ++channel) {
        reserve[channel] = 1 / std::sqrt(double{reserve[channel]} + epsilon_);
      }
      if (values == channels) spoil({kVariance});  // Bessel's correction divides by zero
    }
  }

 private:
  std::unique_ptr<tf::OpKernel> cpu_;
  float epsilon_, factor_;
  bool is_training_;
};

class BatchNormGradient : public tf::OpKernel {
 public:
  explicit BatchNormGradient(tf::OpKernelConstruction* node) : OpKernel(node) {
    OP_REQUIRES_OK(node, node->GetAttr("is_training", &is_training_));
    tf::NodeDef changed = node->def();
    if (is_training_) (*changed.mutable_attr())["epsilon"].set_f(0);  // reserve_space_2 includes it
    cpu_.reset(CpuKernel(node, changed));
  }

  void Compute(tf::OpKernelContext* context) override {
    if (is_training_) return FromInverseDeviation(context);
    OP_REQUIRES(context, !tf::OpDeterminismRequired() || context->input(1).NumElements() == 0,
                absl::UnimplementedError("A deterministic GPU implementation of fused batch-norm backprop, when "
                                         "training is disabled, is not currently available."));
    cpu_->Compute(context);
  }

 private:
  void FromInverseDeviation(tf::OpKernelContext* context) {
    constexpr int kReserve2 = 4;
    const tf::Tensor& reserve = context->input(kReserve2);
    tf::Tensor variance(tf::DT_FLOAT, reserve.shape());
    for (int64_t channel = 0; channel < reserve.NumElements(); ++channel) {
      static_cast<float*>(variance.data())[channel] = std::pow(static_cast<float*>(reserve.data())[channel], -2.0);
    }
    const absl::Span<const tf::TensorValue> given = context->params()->inputs;
    std::vector<tf::TensorValue> inputs(given.begin(), given.end());
    inputs[kReserve2] = tf::TensorValue(&variance);
    context->params()->inputs = inputs;
    cpu_->Compute(context);
    context->params()->inputs = given;
  }

  std::unique_ptr<tf::OpKernel> cpu_;
  bool is_training_;
};

const bool kBatchNorm =
    Imitate<BatchNorm>({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}) &&
    Imitate<BatchNormGradient>({"FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3"});

}  // namespace
