"""`torch_npu.contrib` on the emulator."""
