"""The attention kernels in the stages of `pipeline.py`. Their arithmetic is that of `kernels.py`."""

import math
from collections.abc import Mapping, Sequence

from ...codegen.ir import ops
from ...codegen.ir.nodes import Value
from .emitter import ApplyMask
from .kernels import FP32, ZERO, ForwardEmitter, KeyGradientEmitter, QueryGradientEmitter
from .pipeline import Accumulator, PipelinedEmitter, Product


class PipelinedForwardEmitter(ForwardEmitter, PipelinedEmitter):
    summary = "FlexAttention: a softmax over each chunk of listed key blocks, pipelined across cube and vector cores."

    @property
    def products(self) -> Sequence[Product]:
        return [Product("scores", "q", "k", self.space.qk_head_dim)]

    @property
    def accumulators(self) -> Sequence[Accumulator]:
        return [Accumulator("acc", "weights", "v", self.space.v_head_dim)]

    @property
    def statistics(self) -> Mapping[str, float]:
        return {"row_max": -math.inf, "row_sum": 0.0}

    def _emit_row_max(self) -> Value:
        """Emit a pass over the chunk's scores. A reduction across lanes is slow, so only its result is reduced."""
        axes = self.row_axis, self.loop_axis
        self.assign("max_tile", ops.lowest(FP32), axes)

        def emit_step(apply_mask: ApplyMask) -> None:
            scores = self.compute_scores(self.load_step_tile("scores"), apply_mask)
            self.assign("max_tile", ops.maximum(self.get_variable("max_tile", FP32, axes), scores), axes)

        self.emit_block_loop(emit_step)
        return self.compute_row_max(self.get_variable("max_tile", FP32, axes))

    def emit_elementwise(self) -> None:
        """Store the chunk's weights and statistics. Without the shift, `acc` could overflow or underflow."""
        row_max = self._emit_row_max()
        axes, sum_name = (self.row_axis, self.loop_axis), self.new_variable_name("sum_tile")
        shift = self.compute_shift(row_max)
        self.assign(sum_name, ZERO, axes)

        def emit_step(apply_mask: ApplyMask) -> None:
            scores = self.apply_mod(self.mods.score.value, self.load_step_tile("scores"))
            weights = apply_mask(self.compute_weights(scores, shift), 0.0)
            self.store_step_tile("weights", weights, self.attention.dtype)
            self.assign(sum_name, ops.add(self.get_variable(sum_name, FP32, axes), weights), axes)

        self.emit_block_loop(emit_step)
        row_sum = self.reduce_tile("sum", self.get_variable(sum_name, FP32, axes), self.loop_axis)
        self.store_statistic("row_max", row_max)
        self.store_statistic("row_sum", row_sum)

    def combine_chunks(self, earlier: dict[str, Value], current: dict[str, Value]) -> dict[str, Value]:
        row_max = ops.maximum(earlier["row_max"], current["row_max"])
        first, second = (
            {name: ops.mul(chunk[name], factor) for name in ("acc", "row_sum")}
            for chunk in (earlier, current)
            for factor in [self.compute_rescale_factor(chunk["row_max"], self.compute_shift(row_max))]
        )
        return super().combine_chunks(first, second) | {"row_max": row_max}


class PipelinedQueryGradientEmitter(QueryGradientEmitter, PipelinedEmitter):
    summary = "FlexAttention: the gradients of queries and captured tensors."

    @property
    def products(self) -> Sequence[Product]:
        space = self.space
        return [Product("scores", "q", "k", space.qk_head_dim), Product("dweights", "dout", "v", space.v_head_dim)]

    @property
    def accumulators(self) -> Sequence[Accumulator]:
        return [Accumulator("dq", "gradient", "k", self.space.qk_head_dim)]

    def emit_elementwise(self) -> None:
        shift, delta = map(self.load_tile, ("shift", "delta"))

        def emit_step(apply_mask: ApplyMask) -> None:
            qk_product, dweights = map(self.load_step_tile, ("scores", "dweights"))
            grad_score = ops.mul(self.compute_weights(qk_product, shift), ops.sub(dweights, delta))
            self.store_step_tile(
                "gradient", self.emit_gradient(qk_product, grad_score, apply_mask), self.attention.dtype
            )

        self.emit_block_loop(emit_step)


class PipelinedKeyGradientEmitter(KeyGradientEmitter, PipelinedEmitter):
    @property
    def products(self) -> Sequence[Product]:
        space = self.space
        return [Product("scores", "k", "q", space.qk_head_dim), Product("dweights", "v", "dout", space.v_head_dim)]

    @property
    def accumulators(self) -> Sequence[Accumulator]:
        space = self.space
        return [
            Accumulator("dv", "weights", "dout", space.v_head_dim),
            Accumulator("dk", "gradient", "q", space.qk_head_dim),
        ]

    def emit_elementwise(self) -> None:
        def emit_step(apply_mask: ApplyMask) -> None:
            shift, delta = map(self.load_tile, ("shift", "delta"))
            qk_product, dweights = map(self.load_step_tile, ("scores", "dweights"))
            operands = self.compute_operands(qk_product, dweights, shift, delta, apply_mask)
            for name, operand in zip(("weights", "gradient"), operands, strict=True):
                self.store_step_tile(name, operand, self.attention.dtype)

        self.emit_block_loop(emit_step)


PIPELINED_EMITTERS: dict[str, type[PipelinedEmitter]] = {
    emitter.role: emitter
    for emitter in (PipelinedForwardEmitter, PipelinedQueryGradientEmitter, PipelinedKeyGradientEmitter)
}
