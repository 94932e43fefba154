"""Every patch for the installed torch is applied, and a patch whose target is missing raises."""

import pkgutil
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from packaging.specifiers import SpecifierSet
from torch._inductor import compile_fx, decomposition, graph, lowering
from torch._inductor.fx_passes import post_grad

from torch_npu._inductor import SUPPORTED_TORCH, patches, target
from torch_npu._inductor.patches import (
    compat,
    decompositions,
    device_checks,
    graph_capture,
    passes,
    patterns,
    registry,
    settings,
    triton_ascend,
    vendor,
)
from torch_npu._inductor.runtime import toolchain


def test_every_patch_for_the_installed_torch_is_applied():
    for module in pkgutil.iter_modules(patches.__path__):  # also a module that `install` omits
        import_module(f"{patches.__name__}.{module.name}")
    with toolchain.compile_generated_kernel():  # applies the patches of the Ascend compiler
        pass
    expected = [patch for patch in registry.PATCHES if registry.TORCH_RELEASE in patch.torch_versions]
    if not target.has_vendor_runtime():
        expected = [
            patch
            for patch in expected
            if patch not in (*vars(vendor).values(), *vars(graph_capture).values(), triton_ascend.patch_cpp_standard)
        ]
    assert expected
    assert sorted(patch.name for patch in registry.applied_patches) == sorted(patch.name for patch in expected)


def test_patches_have_a_unique_name_a_reason_and_a_supported_version():
    assert len({patch.name for patch in registry.PATCHES}) == len(registry.PATCHES)
    for patch in registry.PATCHES:
        assert patch.reason, patch.name
        assert list(patch.torch_versions.filter(SUPPORTED_TORCH)), patch.name


def test_patch_is_applied_once_and_only_to_its_versions(monkeypatch):
    monkeypatch.setattr(registry, "applied_patches", [])
    calls = []
    current = registry.Patch("current", SpecifierSet(">=2.11"), "reason", lambda: calls.append("current"))
    obsolete = registry.Patch("obsolete", SpecifierSet("<2.11"), "reason", lambda: calls.append("obsolete"))
    registry.apply_patches(current, obsolete, current)
    assert calls == ["current"]


@pytest.mark.parametrize(
    "patch, owner, name",
    [
        (passes.patch_copy_removal, post_grad, "get_fake_args_kwargs"),
        (device_checks.patch_result_device, lowering, "is_gpu"),
        (settings.patch_backward_settings, compile_fx, "compile_fx"),
        (settings.patch_backend_equality, torch._TorchCompileInductorWrapper, "__call__"),
        (compat.patch_user_lowerings, graph, "lowerings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_missing_attribute_raises(monkeypatch, patch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(AttributeError, match=name):
        patch.apply()


def test_missing_decomposition_raises_and_names_the_patch(monkeypatch):
    monkeypatch.setattr(registry, "applied_patches", [])
    monkeypatch.delitem(decomposition.decompositions, torch.ops.aten.addmm.default)
    with pytest.raises(KeyError, match="while applying patch_addmm"):
        registry.apply_patches(decompositions.patch_addmm)
    assert not registry.applied_patches


def test_missing_pattern_handler_raises(monkeypatch):
    monkeypatch.setattr(patterns, "_HANDLER_CONDITIONS", {"missing_handler": lambda match: False})
    with pytest.raises(LookupError, match="missing_handler"):
        patterns.patch_pattern_handlers.apply()


def test_missing_device_list_of_associative_scan_raises(monkeypatch):
    monkeypatch.setattr(compat, "associative_scan", lambda device: device in ("cuda", "mps"))
    with pytest.raises(LookupError, match="associative_scan has no constant"):
        compat.patch_associative_scan_devices.apply()


def test_replace_attribute_creates_no_attribute():
    owner = SimpleNamespace(renamed=1)
    with pytest.raises(AttributeError, match="original"):
        registry.replace_attribute(owner, "original", 2)
    assert vars(owner) == {"renamed": 1}
