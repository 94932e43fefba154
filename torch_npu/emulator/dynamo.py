"""Describes the emulated device to Dynamo."""

from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

from . import npu


class EmulatedInterface(DeviceInterface):
    device = npu.device

    class Worker:
        set_device = staticmethod(npu.set_device)
        current_device = staticmethod(npu.current_device)
        get_device_properties = staticmethod(npu.get_device_properties)

    current_device = staticmethod(npu.current_device)
    set_device = staticmethod(npu.set_device)
    device_count = staticmethod(npu.device_count)
    is_available = staticmethod(npu.is_available)
    exchange_device = maybe_exchange_device = staticmethod(npu._exchange_device)
    synchronize = staticmethod(npu.synchronize)
    get_device_properties = staticmethod(npu.get_device_properties)
    get_compute_capability = staticmethod(npu.get_device_name)
    is_bf16_supported = staticmethod(npu.is_bf16_supported)
    memory_allocated = staticmethod(npu.memory_allocated)

    @staticmethod
    def get_raw_stream(device_idx: int) -> int:
        return npu.current_stream(device_idx).npu_stream

    @staticmethod
    def is_triton_capable(device: npu.Device = None) -> bool:
        return True


for _name in ("npu", *(f"npu:{index}" for index in range(npu.device_count()))):
    register_interface_for_device(_name, EmulatedInterface)
