"""Launches a user's own Triton kernel from generated code, as eager code would."""

from typing import Any

import torch
import triton

from . import cache

type Grid = tuple[int, ...]


class UserKernel:
    def __init__(
        self,
        name: str,
        code: str,
        config_specs: list[tuple[dict[str, Any], int, int]],  # constants, num_warps and num_stages of each Config
        restore_value: list[str],
        reset_to_zero: list[str],
    ) -> None:
        self.constants = [constants for constants, _, _ in config_specs]
        self.kernel = cache.load_function(code, name)
        if config_specs:
            configs = [triton.Config(constants, warps, stages) for constants, warps, stages in config_specs]
            autotune = triton.autotune(configs, key=[], restore_value=restore_value, reset_to_zero=reset_to_zero)
            self.kernel = autotune(self.kernel)

    def __call__(self, grids: list[Grid], /, **arguments: Any) -> None:
        """`grids` has one grid for all configurations, or one for each."""

        def select_grid(meta: dict[str, Any]) -> Grid:
            if len(grids) == 1:
                return grids[0]
            return next(
                grid
                for grid, constants in zip(grids, self.constants)
                if all(meta[name] == value for name, value in constants.items())
            )

        device = next(value.device for value in arguments.values() if torch.is_tensor(value))
        with torch.get_device_module(device).device(device):
            self.kernel[select_grid](**arguments)
