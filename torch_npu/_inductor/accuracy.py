"""The accuracy criterion that the tests and the benchmarks share."""

import torch

MAX_ERROR_ULPS = 4


def find_mismatch(
    actual: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor, tolerance_factor: float = 1
) -> str | None:
    """Return a description of the error in `actual`, or None if it is accurate. `exact` is eager's result in float64.

    Shape, dtype, strides, integers, NaNs and infinities must match `eager`. The floating-point error, relative to the
    norm of `exact`, may be `tolerance_factor` times the larger of twice eager's error and `MAX_ERROR_ULPS` epsilons.
    """
    if actual.shape != eager.shape or actual.dtype != eager.dtype:
        return f"result is {actual.dtype} {tuple(actual.shape)}, expected {eager.dtype} {tuple(eager.shape)}"
    if actual.numel() and any(n > 1 and a != b for n, a, b in zip(actual.shape, actual.stride(), eager.stride())):
        return f"strides are {actual.stride()}, expected {eager.stride()}"
    dtype = actual.dtype
    actual, eager, exact = (tensor.detach().to(exact.device) for tensor in (actual, eager, exact))
    if not (dtype.is_floating_point or dtype.is_complex):
        mismatch_count = int((actual != eager).sum())
        return f"{mismatch_count} of {actual.numel()} elements differ" if mismatch_count else None
    actual, eager, exact = (
        x.to(torch.complex128 if dtype.is_complex else torch.float64) for x in (actual, eager, exact)
    )

    def matches(reference: torch.Tensor) -> torch.Tensor:
        return (actual == reference) | (actual.isnan() & reference.isnan()) | (actual.isfinite() & reference.isfinite())

    # Eager may overflow in a half type where a generated kernel, which computes in fp32, does not.
    if mismatch_count := int((~(matches(eager) | matches(exact))).sum()):
        return f"NaN or infinity is misplaced in {mismatch_count} of {actual.numel()} elements"
    finite = actual.isfinite() & eager.isfinite() & exact.isfinite()
    scale = float(exact.where(finite, 0).norm()) or 1.0
    error, eager_error = (float((tensor - exact).where(finite, 0).norm()) / scale for tensor in (actual, eager))
    limit = tolerance_factor * max(2 * eager_error, MAX_ERROR_ULPS * torch.finfo(dtype).eps)
    return None if error <= limit else f"relative error {error:.3g} exceeds {limit:.3g}; eager's is {eager_error:.3g}"
