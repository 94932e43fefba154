"""torch_npu imports this module when its `ascendc` backend is selected."""

from .errors import VendorOnlyFeature


def patch_npu_deterministic_level_cache_keys() -> None:
    raise VendorOnlyFeature("the 'ascendc' backend")
