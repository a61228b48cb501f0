// Turns off, for graphs with a node on a GPU, the rewrites whose fused ops and NCHW layout only CUDA's kernels take.

#include "stand_in.h"
#include "tensorflow/core/grappler/optimizers/custom_graph_optimizer_registry.h"

namespace {

// A plugin's settings count only if they come with an optimizer.
class Unchanged : public tf::grappler::CustomGraphOptimizer {
  std::string name() const override { return "stand_in"; }
  bool UsesFunctionLibrary() const override { return false; }
  absl::Status Init(const tf::RewriterConfig_CustomGraphOptimizer*) override { return absl::OkStatus(); }
  absl::Status Optimize(tf::grappler::Cluster*, const tf::grappler::GrapplerItem&, tf::GraphDef*) override {
    return absl::AbortedError("Nothing to do.");
  }
};

const bool kGrappler = [] {
  using Registry = tf::grappler::PluginGraphOptimizerRegistry;
  tf::grappler::ConfigList settings = Registry::GetPluginConfigs(false, {});
  settings.toggle_config["remapping"] = settings.toggle_config["layout_optimizer"] = tf::RewriterConfig::OFF;
  Registry::RegisterPluginOptimizerOrDie([] { return new Unchanged; }, "GPU", settings);
  return true;
}();

}  // namespace
