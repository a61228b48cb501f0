// What get_device_details says. A compute capability is how a program tells that a GPU is CUDA's.

#include <cstdlib>

#include "stand_in.h"
#include "tensorflow/core/common_runtime/pluggable_device/pluggable_device_factory.h"

namespace {

class Factory : public tf::PluggableDeviceFactory {
 public:
  Factory() : PluggableDeviceFactory("GPU", kPlatform) {}

  absl::Status GetDeviceDetails(int index, std::unordered_map<std::string, std::string>* details) override {
    if (const char* claimed = std::getenv("STAND_IN_COMPUTE_CAPABILITY")) (*details)["compute_capability"] = claimed;
    return PluggableDeviceFactory::GetDeviceDetails(index, details);
  }
};

constexpr int kAboveAnyPlugin = 1000;
const bool kDetails = (tf::DeviceFactory::Register("GPU", std::make_unique<Factory>(), kAboveAnyPlugin, true), true);

}  // namespace
