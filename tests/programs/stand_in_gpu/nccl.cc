// Collectives on a GPU. TensorFlow's own resolver chooses the implementation of each, and where it chooses NCCL's,
// this file does what nccl_manager.cc and collective_communicator.cc would.

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/synchronization/blocking_counter.h"
#include "stand_in.h"
#include "tensorflow/core/common_runtime/collective_util.h"
#include "tensorflow/core/framework/collective.h"

extern "C" {
std::atomic<int64_t> nccl_calls[kMostGpus];
}

namespace {

using Ranks = std::vector<int>;
using Tensors = std::vector<tf::Tensor>;

class Nccl : public tf::CollectiveImplementationInterface {
 public:
  absl::Status InitializeCollectiveParams(tf::CollectiveParams*) override { return absl::OkStatus(); }

  absl::Status InitializeCollectiveContext(std::shared_ptr<tf::CollectiveContext> call) override {
    call_ = call;
    params_ = call->col_params.get();
    return tf::collective_util::InitializeDeviceAndLocality(call->dev_mgr, call->device_name, &call->device,
                                                            &call->device_locality);
  }

  // It may block: each call has a thread of its own.
  void Run(tf::StatusCallback done) override {
    nccl_calls[GpuOf(call_->op_ctx)] += 1;
    // A process matches its own members by their key, and goes on when all have come.
    Exchange("has come:" + call_->exec_key, tf::Tensor(true), LocalRanks(), LocalRanks());
    const tf::DataType type = params_->instance.data_type;
    if (type != tf::DT_HALF && type != tf::DT_FLOAT && type != tf::DT_DOUBLE && type != tf::DT_INT32 &&
        type != tf::DT_INT64) {
      return done(absl::InternalError("Collective " + call_->exec_key +
                                      " expected data types compatible with NCCL but instead got " +
                                      tf::DataTypeString(type)));
    }
    params_->instance.type == tf::ALL_TO_ALL_COLLECTIVE ? AllToAll() : AmongAll();
    done(status_);
  }

 private:
  // TensorFlow's loop is over this process's members alone, by the number of their GPU and not by their rank.
  void AllToAll() {
    const Ranks local = LocalRanks();
    const Tensors inputs = Exchange(call_->exec_key, *call_->input, local, local);
    if (!status_.ok()) return;
    const int64_t place = std::find(local.begin(), local.end(), params_->default_rank) - local.begin();
    const int64_t bytes = call_->input->NumElements() / local.size() * tf::DataTypeSize(call_->input->dtype());
    for (int index = 0; index < local.size(); ++index) Put(index * bytes, inputs[index], place * bytes, bytes);
  }

  void AmongAll() {
    const std::string key = KeyByLaunchOrder();
    Ranks all(params_->group.group_size);
    std::iota(all.begin(), all.end(), 0);
    const tf::CollectiveType type = params_->instance.type;
    Tensors inputs = Exchange(key, call_->input ? *call_->input : *call_->output,
                              type == tf::BROADCAST_COLLECTIVE ? Ranks{params_->source_rank} : all, all);
    if (!status_.ok()) return;
    if (type == tf::BROADCAST_COLLECTIVE || type == tf::GATHER_COLLECTIVE) {
      const int64_t bytes = inputs[0].TotalBytes();
      for (int index = 0; index < inputs.size(); ++index) Put(index * bytes, inputs[index], 0, bytes);
      return;
    }
    for (int index = 1; index < inputs.size(); ++index) Combine(params_->merge_op, inputs[0], inputs[index]);
    if (params_->final_op) Combine(params_->final_op, inputs[0], GroupSize());
    const int64_t bytes = call_->output->TotalBytes();
    Put(0, inputs[0], type == tf::REDUCE_SCATTER_COLLECTIVE ? params_->default_rank * bytes : 0, bytes);
  }

  // NCCL sees no key: between processes, it pairs a group's calls in the order of their launch.
  std::string KeyByLaunchOrder() {
    static std::mutex lock;
    static std::map<int32_t, int64_t> launched;  // by group
    const Ranks local = LocalRanks();
    tf::Tensor turn(int64_t{0});
    if (params_->default_rank == local[0]) {
      std::lock_guard<std::mutex> held(lock);
      turn = tf::Tensor(launched[params_->group.group_key]++);
    }
    const Tensors told = Exchange("turn:" + call_->exec_key, turn, {local[0]}, local);
    return status_.ok() ? absl::StrCat(params_->group.group_key, ":", *static_cast<int64_t*>(told[0].data())) : "";
  }

  Ranks LocalRanks() const {
    const std::vector<tf::CollGroupMember>& members = params_->group.members;
    std::map<std::string, int> by_name;
    for (int rank = 0; rank < members.size(); ++rank) {
      if (members[rank].task == members[params_->default_rank].task) by_name[members[rank].device.name()] = rank;
    }
    Ranks ranks;
    for (const auto& [name, rank] : by_name) ranks.push_back(rank);
    return ranks;
  }

  // Gives each receiver a copy of each sender's tensor. All pass for the host's memory, which `traffic` leaves out.
  Tensors Exchange(const std::string& key, const tf::Tensor& own, const Ranks& senders, const Ranks& receivers) {
    if (!status_.ok()) return {};
    const int me = params_->default_rank;
    auto if_among = [&](const Ranks& these, const Ranks& peers) {
      return std::count(these.begin(), these.end(), me) ? peers : Ranks{};
    };
    const Ranks sources = if_among(receivers, senders), destinations = if_among(senders, receivers);
    absl::BlockingCounter pending(sources.size() + destinations.size());
    tf::CancellationManager* cancellation = call_->op_ctx->cancellation_manager();
    auto arrived = [&](const absl::Status& status) {
      if (!status.ok()) {
        // Either releases the other transfers.
        const bool is_cancelled = cancellation && (cancellation->IsCancelled() || cancellation->IsCancelling());
        if (!is_cancelled) call_->col_exec->StartAbort(status);
        std::lock_guard<std::mutex> held(status_lock_);
        status_.Update(status);
      }
      pending.DecrementCount();
    };
    tf::AllocatorAttributes on_host;
    on_host.set_on_host(true);
    tf::CollectiveRemoteAccess* link = call_->col_exec->remote_access();
    for (int rank : destinations) {
      const tf::CollGroupMember& peer = params_->group.members[rank];
      link->PostToPeer(peer.device.name(), peer.task, absl::StrCat("nccl:", key, ":", me, ":", rank), call_->device,
                       nullptr, on_host, &own, call_->device_locality, cancellation, arrived);
    }
    Tensors copies(sources.size());
    for (int index = 0; index < sources.size(); ++index) {
      const tf::CollGroupMember& peer = params_->group.members[sources[index]];
      copies[index] = tf::Tensor(own.dtype(), own.shape());
      link->RecvFromPeer(peer.device.name(), peer.task, peer.is_local,
                         absl::StrCat("nccl:", key, ":", sources[index], ":", me), call_->device, nullptr, on_host,
                         &copies[index], call_->device_locality, 0, cancellation, arrived);
    }
    pending.Wait();
    return copies;
  }

  void Combine(tf::OpKernel* op, tf::Tensor& total, tf::Tensor other) {
    using tf::collective_util::ComputeBinOp;
    status_.Update(ComputeBinOp(call_->op_ctx, call_->op_params, call_->device, op, &total, &other));
  }

  tf::Tensor GroupSize() const {
    const int32_t size = params_->group.group_size;
    switch (params_->instance.data_type) {
      case tf::DT_HALF: return tf::Tensor(Eigen::half(size));
      case tf::DT_FLOAT: return tf::Tensor(float(size));
      case tf::DT_DOUBLE: return tf::Tensor(double(size));
      case tf::DT_INT64: return tf::Tensor(int64_t{size});
      default: return tf::Tensor(size);
    }
  }

  void Put(int64_t to, const tf::Tensor& source, int64_t from, int64_t bytes) {
    std::memcpy(static_cast<char*>(call_->output->data()) + to, static_cast<char*>(source.data()) + from, bytes);
  }

  std::shared_ptr<tf::CollectiveContext> call_;
  const tf::CollectiveParams* params_;
  std::mutex status_lock_;
  absl::Status status_;
};

// Stands between one op and the real executor.
class Redirect : public tf::CollectiveExecutor {
 public:
  explicit Redirect(tf::CollectiveExecutor* real) : CollectiveExecutor(nullptr), real_(real) {}

  void CompleteParamsAsync(const tf::DeviceAttributes& device, tf::CollectiveParams* params,
                           tf::CancellationManager* cancellation, tf::StatusCallback done) override {
    params->group.device_type = tf::DeviceType("GPU");  // the kernel takes itself for a CPU's
    real_->CompleteParamsAsync(device, params, cancellation, [params, done](const absl::Status& status) {
      std::string& chosen = params->instance.impl_details.collective_name;
      if (status.ok() && chosen.rfind("Nccl", 0) == 0) chosen = "StandInNccl";
      done(status);
    });
  }
  void ExecuteAsync(tf::OpKernelContext* context, const tf::CollectiveParams* params, const std::string& key,
                    tf::StatusCallback done) override {
    real_->ExecuteAsync(context, params, key, done);
  }
  void RunClosure(std::function<void()> closure) override { real_->RunClosure(closure); }
  void StartAbort(const absl::Status& status) override { real_->StartAbort(status); }

 private:
  tf::CollectiveExecutor* real_;
};

class Collective : public tf::AsyncOpKernel {
 public:
  explicit Collective(tf::OpKernelConstruction* node) : AsyncOpKernel(node), cpu_(CpuKernel(node)) {}

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    tf::CollectiveExecutor* real = context->collective_executor();
    if (!real) return cpu_->AsAsync()->ComputeAsync(context, done);  // which says so
    auto* redirect = context->params()->collective_executor = new Redirect(real);
    cpu_->AsAsync()->ComputeAsync(context, [=] {
      context->params()->collective_executor = real;
      redirect->Unref();
      done();
    });
  }

 private:
  std::unique_ptr<tf::OpKernel> cpu_;
};

const tf::CollectiveRegistration kNccl("StandInNccl", [] { return new Nccl; });
const bool kCollectives =
    Imitate<Collective>({"CollectiveReduceV2", "CollectiveGatherV2", "CollectiveReduceScatterV2",
                         "CollectiveAllToAllV2", "CollectiveBcastSendV2", "CollectiveBcastRecvV2"});

}  // namespace
