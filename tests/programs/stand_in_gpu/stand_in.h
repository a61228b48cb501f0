// A device of type "GPU" for machines without one, which runs whole programs and counts the bytes on its links.
//
// TensorFlow places ops on it, and keeps their arguments in host or device memory, by its real table of GPU kernels.
// But "device memory" is ordinary memory, and each of those kernels is replaced by the CPU's, or by an imitation
// where the GPU's is known to differ. Each file of imitations names the sources in TensorFlow that it follows.

#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <memory>

#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf = tensorflow;

constexpr char kPlatform[] = "STAND_IN";
constexpr int kMostGpus = 8, kHost = kMostGpus;

int GpuOf(tf::OpKernelContext* context);
void CountCopy(int source, int destination, uint64_t bytes);

// The CPU's kernel for a node on a GPU, with its arguments in the memory where the GPU's kernel has them.
// `changed` takes the place of the node's own definition.
tf::OpKernel* CpuKernel(tf::OpKernelConstruction* node, const tf::NodeDef& changed);
inline tf::OpKernel* CpuKernel(tf::OpKernelConstruction* node) { return CpuKernel(node, node->def()); }

using KernelFactory = tf::OpKernel* (*)(tf::OpKernelConstruction*);
bool Imitate(std::initializer_list<const char*> ops, KernelFactory factory);

// Makes `Kernel` the GPU's kernel of these ops.
template <class Kernel>
bool Imitate(std::initializer_list<const char*> ops) {
  return Imitate(ops, [](tf::OpKernelConstruction* node) -> tf::OpKernel* { return new Kernel(node); });
}
