"""Config entries that default to an environment variable, which is read on each access instead of at import."""

import os
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch.utils._config_module import Config, install_config_module


@dataclass(frozen=True)
class _Switch:
    variable: str
    default: bool | str

    def resolve(self, assigned: bool | str | None) -> bool | str:
        """Return `assigned`, or the value of the variable if it is None."""
        if assigned is not None:
            return assigned
        value = os.environ.get(self.variable, "")
        if not value:
            return self.default
        if isinstance(self.default, str):
            return value
        if value not in ("0", "1"):
            raise ValueError(f"{self.variable}={value!r} is not valid; the valid values are 0 and 1")
        return value == "1"


def declare_switch(variable: str, default: bool | str) -> Any:
    return _Switch(variable, default)


def install_switches(module: ModuleType) -> None:
    """Make `module` a ConfigModule.

    An unassigned switch is stored as None. `ConfigModule.patch` saves and restores the stored value, because it calls
    `__getattr__` directly, while attribute access finds the property that resolves it.
    """
    switches = {name: value for name, value in vars(module).items() if isinstance(value, _Switch)}
    vars(module).update({name: Config(default=None, value_type=type(s.default)) for name, s in switches.items()})
    install_config_module(module)
    base: Any = type(module)

    def resolve(name: str, stored: Any) -> Any:
        return switches[name].resolve(stored) if name in switches else stored

    class SwitchModule(base):
        def _get_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return {name: resolve(name, stored) for name, stored in super()._get_dict(*args, **kwargs).items()}

        def __setattr__(self, name: str, value: Any) -> None:
            # `mock.patch` restores an entry by deleting it and assigning the resolved value that it had read.
            is_restored = name in switches and self._config[name].hide and value == resolve(name, None)
            super().__setattr__(name, None if is_restored else value)

    properties = {}
    for name in switches:
        properties[name] = property(lambda self, name=name: resolve(name, self.__getattr__(name)))  # type: ignore[misc]
    ModuleType.__setattr__(module, "__class__", type(SwitchModule.__name__, (SwitchModule,), properties))
