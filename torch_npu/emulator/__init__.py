"""An `npu` device in host memory, which runs the Triton source generated for an Ascend chip."""
