"""The attention kernels. Each emitter serves every chip and both mask modes."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import torch

from ...codegen.ir import ops
from ...codegen.ir.nodes import Axis, Store, Value
from ...codegen.triton.printer import TileReduction
from ...target.chips import Chip
from .emitter import ApplyMask, AttentionEmitter
from .planner import get_mask_variation

LOG2_E = 1 / math.log(2)
FP32 = torch.float32
ZERO = ops.const(0, FP32)
ALL_BITS = ops.const(-1, torch.int8)


def _get_base_factor(chip: Chip) -> float:
    """Return the factor that converts a score to the base of the chip's exponential: e on Ascend, 2 on a GPU."""
    return 1.0 if chip.exponential == "exp" else LOG2_E


def compute_row_statistics(out_dot_dout: Value, dlse: Value | None, lse: Value, chip: Chip) -> tuple[Value, Value]:
    """Return a row's shift of the scores, and the delta that is subtracted from the gradients of its weights."""
    delta = ops.sub(out_dot_dout, ops.mul(dlse, LOG2_E)) if dlse else out_dot_dout
    is_masked, shift = ops.eq(lse, -math.inf), ops.mul(lse, _get_base_factor(chip) / LOG2_E)
    if chip.is_ascend and dlse is None:
        # A select would stall the next load. A fully masked row's `out` is zero, so only `dlse` can make its delta NaN.
        return ops.maximum(shift, torch.finfo(FP32).min), delta
    return ops.where(is_masked, math.inf, shift), ops.where(is_masked, 0.0, delta)


class _SoftmaxEmitter(AttentionEmitter):
    @property
    def base_factor(self) -> float:
        return _get_base_factor(self.chip)

    def exp(self, x: Value) -> Value:
        return ops.op(self.chip.exponential, x)

    def reduce_tile(self, kind: str, value: Value, *axes: Axis) -> Value:
        return TileReduction(FP32, kind, value, frozenset(axes))


class ForwardEmitter(_SoftmaxEmitter):
    role = "forward"
    summary = "FlexAttention: an online softmax over the keys of each listed block."

    def get_outer_grid_axes(self) -> Sequence[Axis]:
        return (*self.space[:3], *self.split_axes)

    @property
    def scales(self) -> tuple[float, float]:
        """The scores' factors before and after the shift. Scaling first lets the two fuse into one multiply-add."""
        scale = self.mods.score.factor * self.base_factor
        return (scale, 1.0) if self.mods.has_small_scores else (1.0, scale)

    def compute_scores(self, qk_product: Value, apply_mask: ApplyMask) -> Value:
        return apply_mask(self.apply_mod(self.mods.score.value, qk_product), -math.inf)

    def compute_row_max(self, scores: Value) -> Value:
        return ops.mul(self.reduce_tile("max", scores, self.space.key), self.scales[0])

    def compute_shift(self, row_max: Value) -> Value:
        return ops.where(ops.eq(row_max, -math.inf), 0.0, row_max)

    def compute_weights(self, scores: Value, shift: Value) -> Value:
        return self.compute_rescale_factor(ops.mul(scores, self.scales[0]), shift)

    def compute_rescale_factor(self, old_row_max: Value, shift: Value) -> Value:
        return self.exp(ops.mul(ops.sub(old_row_max, shift), self.scales[1]))

    def replace_zero_sum(self, row_sum: Value) -> Value:
        """Return a positive sum for a fully masked row, so that it gives zeros."""
        return ops.where(ops.eq(row_sum, 0.0), 1.0, row_sum)

    def store_results(self) -> None:
        """Store the results, from the variables `acc`, `row_max` and `row_sum`."""
        rows, acc_axes = [self.row_axis], (self.row_axis, self.space.v_head_dim)
        row_sum = self.replace_zero_sum(self.get_variable("row_sum", FP32, rows))
        # PyTorch expects the statistics in base 2.
        row_max = ops.mul(self.get_variable("row_max", FP32, rows), self.scales[1] * LOG2_E / self.base_factor)
        self.store_tile("out", ops.mul(self.get_variable("acc", FP32, acc_axes), ops.div(1.0, row_sum)))
        for name, value in (("lse", ops.add(row_max, ops.op("log2", row_sum))), ("max_scores", row_max)):
            if name in self.tensors:
                self.store_tile(name, value)

    def emit_body(self) -> None:
        space, rows, acc_axes = self.space, [self.row_axis], (self.row_axis, self.space.v_head_dim)
        q = self.load_tile("q")
        self.assign("row_max", ops.lowest(FP32), rows)
        self.assign("row_sum", ZERO, rows)
        self.assign("acc", ZERO, acc_axes)

        def emit_step(apply_mask: ApplyMask) -> None:
            qk_product = self.emit_dot("scores", q, self.load_tile("k"), space.qk_head_dim, space.key)
            scores = self.compute_scores(qk_product, apply_mask)
            old_row_max = self.get_variable("row_max", FP32, rows)
            row_max = ops.maximum(old_row_max, self.compute_row_max(scores))
            shift = self.compute_shift(row_max)
            weights = self.compute_weights(scores, shift)
            rescale_factor = self.assign("rescale_factor", self.compute_rescale_factor(old_row_max, shift), rows)
            row_sum = ops.mul(self.get_variable("row_sum", FP32, rows), rescale_factor)
            self.assign("row_sum", ops.add(row_sum, self.reduce_tile("sum", weights, space.key)), rows)
            self.assign("acc", ops.mul(self.get_variable("acc", FP32, acc_axes), rescale_factor), acc_axes)
            self.emit_dot("acc", weights, self.load_tile("v"), space.key, space.v_head_dim, accumulates=True)
            self.assign("row_max", row_max, rows)

        self.emit_block_loop(emit_step)
        self.store_results()


class _BackwardEmitter(_SoftmaxEmitter):
    def compute_weights(self, qk_product: Value, shift: Value) -> Value:
        score, factor = self.mods.score
        exponent = ops.sub(ops.mul(self.apply_mod(score, qk_product), factor * self.base_factor), shift)
        is_bounded = self.mods.has_small_scores or score is self.space.qk_product
        return self.exp(exponent if is_bounded else ops.minimum(exponent, 0.0))

    def store_scaled_gradient(self, name: str) -> None:
        gradient = self.get_variable(name, FP32, (self.row_axis, self.space.qk_head_dim))
        self.store_tile(name, ops.mul(gradient, self.mods.gradient.factor))


class QueryGradientEmitter(_BackwardEmitter):
    role = "dq"
    summary = "FlexAttention: the gradients of queries and captured tensors, and each row's shift and delta."

    def get_outer_grid_axes(self) -> Sequence[Axis]:
        return self.space[:3]

    def _emit_row_statistics(self, dout: Value) -> tuple[Value, Value]:
        delta = self.reduce_tile("sum", ops.mul(self.load_tile("out"), dout), self.space.v_head_dim)
        dlse = self.load_tile("dlse") if "dlse" in self.tensors else None
        shift, delta = compute_row_statistics(delta, dlse, self.load_tile("lse"), self.chip)
        self.store_tile("shift", shift)
        self.store_tile("delta", delta)
        return shift, delta

    def _accumulate_captured_gradient(self, store: Store, qk_product: Value, masked_term: Value) -> None:
        value = ops.where(self.bounds_masks[self.row_axis], masked_term, 0.0)
        address = store.address.map(lambda index: self.apply_mod(index, qk_product), lambda index: index)
        if reduced_axes := {self.row_axis, self.loop_axis} - address.axes:
            value = self.reduce_tile("sum", value, *reduced_axes)
        self.written.append(store)
        self.emit_store(dataclasses.replace(store, address=address, value=value, axes=store.address.axes))

    def emit_gradient(self, qk_product: Value, grad_score: Value, apply_mask: ApplyMask) -> Value:
        """Accumulate the gradients of captured tensors, and return that of `qk_product`."""
        for store in self.mods.captured_gradients:
            masked_term = apply_mask(self.apply_mod(store.value, qk_product, grad_score), 0.0)
            self._accumulate_captured_gradient(store, qk_product, masked_term)
        return apply_mask(self.apply_mod(self.mods.gradient.value, qk_product, grad_score), 0.0)

    def store_results(self) -> None:
        self.store_scaled_gradient("dq")

    def emit_body(self) -> None:
        space, q, dout = self.space, self.load_tile("q"), self.load_tile("dout")
        shift, delta = self._emit_row_statistics(dout)
        self.assign("dq", ZERO, (self.row_axis, space.qk_head_dim))

        def emit_step(apply_mask: ApplyMask) -> None:
            k, v = self.load_tile("k"), self.load_tile("v")
            qk_product = self.emit_dot("scores", q, k, space.qk_head_dim, space.key)
            dweights = self.emit_dot("dweights", dout, v, space.v_head_dim, space.key)
            grad_score = ops.mul(self.compute_weights(qk_product, shift), ops.sub(dweights, delta))
            gradient = self.emit_gradient(qk_product, grad_score, apply_mask)
            self.emit_dot("dq", gradient, k, space.key, space.qk_head_dim, accumulates=True)

        self.emit_block_loop(emit_step)
        self.store_results()


class KeyGradientEmitter(_BackwardEmitter):
    role = "dkv"
    summary = "FlexAttention: the gradients of keys and values, summed over the queries of each listed block."

    @property
    def _broadcasts_keys(self) -> bool:
        return self.tensors["k"].sizes[0] == 1

    def get_outer_grid_axes(self) -> Sequence[Axis]:
        return (self.space.kv_head,) if self._broadcasts_keys else self.space[:2]

    def get_summed_axes(self) -> Sequence[Axis]:
        return (self.space.batch, self.space.group) if self._broadcasts_keys else (self.space.group,)

    def compute_operands(
        self, qk_product: Value, dweights: Value, shift: Value, delta: Value, apply_mask: ApplyMask
    ) -> tuple[Value, Value]:
        """Return the weights and the gradient of `qk_product`, which are the left operands for `dv` and `dk`."""
        weights = apply_mask(self.compute_weights(qk_product, shift), 0.0)
        grad_score = ops.mul(weights, ops.sub(dweights, delta))
        gradient = self.apply_mod(self.mods.gradient.value, qk_product, grad_score)
        # The derivative of `score_mod` may be NaN at a masked score.
        return weights, gradient if gradient is grad_score else apply_mask(gradient, 0.0)

    def store_results(self) -> None:
        self.store_scaled_gradient("dk")
        self.store_tile("dv", self.get_variable("dv", FP32, (self.row_axis, self.space.v_head_dim)))

    def emit_body(self) -> None:
        space, k, v = self.space, self.load_tile("k"), self.load_tile("v")
        self.assign("dk", ZERO, (self.row_axis, space.qk_head_dim))
        self.assign("dv", ZERO, (self.row_axis, space.v_head_dim))

        def emit_step(apply_mask: ApplyMask) -> None:
            q, dout, shift, delta = map(self.load_tile, ("q", "dout", "shift", "delta"))
            qk_product = self.emit_dot("scores", k, q, space.qk_head_dim, space.query)
            dweights = self.emit_dot("dweights", v, dout, space.v_head_dim, space.query)
            weights, gradient = self.compute_operands(qk_product, dweights, shift, delta, apply_mask)
            self.emit_dot("dv", weights, dout, space.query, space.v_head_dim, accumulates=True)
            self.emit_dot("dk", gradient, q, space.query, space.qk_head_dim, accumulates=True)

        with contextlib.ExitStack() as loops:
            for axis in self.get_summed_axes():
                loops.enter_context(self.emit_axis_loop(axis))
            self.emit_block_loop(emit_step)
        self.store_results()


class MaskEmitter(AttentionEmitter):
    role = "mask"
    summary = "FlexAttention: mask_mod, stored for each partial block."

    def get_outer_grid_axes(self) -> Sequence[Axis]:
        by_batch, by_head = get_mask_variation(self.attention, self.traversal)
        return self.space[:1] * by_batch + self.space[1:3] * by_head

    def emit_body(self) -> None:
        assert self.traversal.partial and self.spec.stored_mask
        self.written.append(self.spec.stored_mask)
        with self.emit_step_loop(self.split_at_slots(self.get_step_range(self.traversal.partial))[0]) as step:
            tile = self.load_stored_mask(step)
            self.emit_store(Store(tile.buffer, tile.address, ops.where(self.mods.mask, ALL_BITS, 0), tile.axes))
