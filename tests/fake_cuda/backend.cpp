// The least of a CUDA backend that torch's C++ needs before it will make, and differentiate, fake CUDA tensors.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::Stream;

const Device kOnlyDevice(c10::kCUDA, 0);
const Stream kOnlyStream(Stream::DEFAULT, kOnlyDevice);

// One device with one stream, on which all work is already done.
struct IdleGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  Device getDevice() const override { return kOnlyDevice; }
  Device exchangeDevice(Device) const override { return kOnlyDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return kOnlyStream; }
  Stream getDefaultStream(Device) const override { return kOnlyStream; }
  Stream getNewStream(Device, int) const override { return kOnlyStream; }
  Stream exchangeStream(Stream) const override { return kOnlyStream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}

  // The autograd engine orders its nodes with events.
  void record(void**, const Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct ReadyHooks final : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

}  // namespace

// Before `import torch`, which looks the hooks up once. The priority beats the real ones of a CUDA build.
extern "C" void register_hooks() {
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<ReadyHooks>(); }, c10::REGISTRY_PREFERRED);
}

// After it, because the last guard to be registered wins.
extern "C" void register_guard() {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new IdleGuard);
}
