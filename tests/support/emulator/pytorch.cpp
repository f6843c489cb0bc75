/* What a CPU build of PyTorch lacks for tensors that are on a CUDA device. pytorch.py uses it. */
#include <new>

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
constexpr auto CUDA = c10::DeviceType::CUDA;

/* Two GPUs, of which the first is always current. Streams are kept in Python. */
struct Guard : c10::impl::NoOpDeviceGuardImpl<CUDA> {
    Device getDevice() const override { return {CUDA, 0}; }
    Device exchangeDevice(Device) const override { return getDevice(); }
    DeviceIndex deviceCount() const noexcept override { return 2; }
    Stream getStream(Device on) const noexcept override { return Stream(Stream::DEFAULT, on); }
    Stream exchangeStream(Stream stream) const noexcept override { return stream; }
} guard;

/* Autograd asks these whether there is an accelerator. */
struct Hooks : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface), "one takes the other's place");

struct Movable : c10::TensorImpl {
    using TensorImpl::device_opt_;
};

} // namespace

extern "C" void install(bool on) {
    c10::impl::registerDeviceGuard(CUDA, on ? &guard : nullptr);
    void *hooks = const_cast<at::CUDAHooksInterface *>(&at::detail::getCUDAHooks());
    on ? new (hooks) Hooks : new (hooks) at::CUDAHooksInterface;
}

/* From now on the tensor and its storage say that they are on this GPU, or with -1 on the CPU. */
extern "C" void label(c10::TensorImpl *t, int index) {
    const Device device = index < 0 ? Device(c10::DeviceType::CPU) : Device(CUDA, index);
    t->_change_backend_component_keys(device);
    t->*&Movable::device_opt_ = device;
    if (t->has_storage())
        t->unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(
            device);
}
