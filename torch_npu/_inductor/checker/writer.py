"""Writes the reference function of a group of scheduler nodes, and the check against it, into the wrapper."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.ir import ComputedBuffer
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import OpsWrapper, V

from .. import config, report
from ..codegen.ir.sorting import SortOptions
from ..kernel.flex.lowering import AttentionBuffer
from ..kernel.flex.mods import INDEX_PARAMETERS, SCORE_PARAMETERS
from .evaluator import OPERATIONS, REDUCTIONS

# A change in the last bit of the argument can change these results by an arbitrary amount.
_DISCONTINUOUS = {"eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "round", "trunc", "sign", "signbit"}
_DISCONTINUOUS |= {"mod", "fmod", "remainder", "floordiv", "argmax", "argmin", "to_integer"}
_EXACT = {"where", "abs", "neg", "minimum", "maximum", "relu", "max", "min", "identity"}
_SYMPY_OPERATIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "remainder"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("Identity", "ToFloat"), "identity"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    **{"Min": "minimum", "Max": "maximum", "Abs": "abs", "Where": "where", "And": "and_", "Or": "or_"},
    **{"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le"},
    **{"StrictGreaterThan": "gt", "GreaterThan": "ge", "ModularIndexing": "modular_index"},
}


class _NoReference(Exception):
    pass


class _ReferenceWriter(DefaultHandler):
    """An ops handler that prints calls of an `Evaluator`, `r`. Its values are the names of variables."""

    def __init__(self) -> None:
        self.code = IndentedBuffer()
        self.variable_ids = itertools.count()
        self.symbols: dict[sympy.Symbol, str] = {}
        self.read: dict[str, None] = {}
        self.written: dict[str, None] = {}
        self.mask = "None"
        self.parameters: Sequence[str] = ()  # of a score_mod or mask_mod, which Inductor loads like buffers
        self.rounded: set[str] = set()  # variables and buffers that may carry a rounding error
        self.floats: set[str] = set()
        self.is_discontinuous = False  # whether a discontinuous operation takes a rounded value

    def _emit(self, text: str, operation: str = "", args: Sequence[str] = (), is_float: bool = False) -> str:
        name = f"t{next(self.variable_ids)}"
        self.code.writeline(f"{name} = {text}")
        args = [str(arg) for arg in args]  # a scan's combine function may pass wrapped values
        after_rounding = not self.rounded.isdisjoint(args)
        self.is_discontinuous |= after_rounding and operation in _DISCONTINUOUS
        if is_float or (not self.floats.isdisjoint(args) and operation not in _DISCONTINUOUS):
            self.floats.add(name)
            if after_rounding or (operation and operation not in _EXACT):
                self.rounded.add(name)
        return name

    def _print_index(self, expr: Any) -> str:
        if isinstance(expr, float):
            return _print_literal(expr)
        expr = sympy.sympify(expr)
        if expr in self.symbols:
            return self.symbols[expr]
        if expr.free_symbols.isdisjoint(self.symbols):
            return V.graph.wrapper_code.codegen_python_sizevar(expr)
        args = [self._print_index(arg) for arg in expr.args]
        if expr.is_Add or expr.is_Mul:
            return "(" + (" + " if expr.is_Add else " * ").join(f"({a})" if " " in a else a for a in args) + ")"
        if (operation := _SYMPY_OPERATIONS.get(type(expr).__name__)) is None:
            raise _NoReference(f"the reference does not support {type(expr).__name__}")
        if operation in ("minimum", "maximum", "and_", "or_"):
            while len(args) > 2:
                args[:2] = [f"r.op({operation!r}, {args[0]}, {args[1]})"]
        return f"r.op({operation!r}, {', '.join(args)})"

    def write_loop_body(self, buffer: ComputedBuffer, is_local: bool) -> None:
        extents, body, _ = buffer.get_default_sizes_body()
        pointwise, reduction = ([sympy.Dummy(integer=True, nonnegative=True) for _ in group] for group in extents)
        self.symbols = {axis: f"i{number}" for number, axis in enumerate(pointwise + reduction)}
        name = buffer.get_name()
        if is_local and _get_storage_name(name) == name:
            self.code.writeline(
                f"r.allocate({name!r}, {self._print_index(buffer.get_layout().storage_size())}, {buffer.get_dtype()})"
            )
        sizes = ", ".join(f"[{', '.join(map(self._print_index, group))}]" for group in extents)
        self.code.writeline(f"[{', '.join(self.symbols.values())}] = r.create_axes({sizes})")
        with V.set_ops_handler(self):
            body(pointwise, reduction)

    def _print_view(self, node: Any, names: dict[str, None]) -> str:
        layout, name = node.get_layout(), _get_storage_name(node.get_name())
        names[name] = None
        sizes, strides = (", ".join(map(self._print_index, group)) for group in (layout.size, layout.stride))
        return f"({name!r}, [{sizes}], [{strides}], {self._print_index(layout.offset)})"

    def _write_mod(self, name: str, parameters: Sequence[str], lowered: Any) -> None:
        self.parameters = parameters
        self.code.writeline(f"def {name}({', '.join(parameters)}):")
        with self.code.indent(), V.set_ops_handler(self):
            result = lowered.make_loader()([sympy.S.Zero] * len(lowered.get_size()))
            self.code.writeline(f"return {OpsWrapper._unwrap(result)}")

    def write_attention(self, buffer: AttentionBuffer) -> None:
        call, blocks = buffer.call, buffer.call.blocks
        self._write_mod("score_mod", SCORE_PARAMETERS, call.graphs.score)
        self._write_mod("mask_mod", INDEX_PARAMETERS, call.graphs.mask)
        views = [
            f"{name}={self._print_view(node, self.read if name in call.inputs else self.written)}"
            for name, node in buffer.tensors.items()
        ]
        lists = [self._print_view(node, self.read) for node in blocks.key_lists if node is not None]
        gradients = [
            f"({self._print_view(call.captured[number], self.read)}, {self._print_view(node, self.written)})"
            for number, node in buffer.gradients.items()
        ]
        dtype, scale = call.inputs["q"].get_dtype(), self._print_index(call.scale)
        self.code.writeline(f"from {__package__}.attention import run_attention")
        self.code.writeline(
            f"run_attention(r, dict({', '.join(views)}), {dtype}, {scale}, "
            f"score_mod, mask_mod, {blocks.query_block_size, blocks.key_block_size}, "
            f"[{', '.join(lists)}], [{', '.join(gradients)}])"
        )

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if name.endswith("_to_int"):
            return self.to_dtype(self._default(name.removesuffix("_to_int"), args[:1], {}), args[1])
        if name not in OPERATIONS:
            is_random = name.startswith("rand") or name == "load_seed"
            raise _NoReference("it generates random numbers" if is_random else f"the reference does not support {name}")
        return self._emit(f"r.op({name!r}, {', '.join(map(str, args))})", name, args)

    def output(self, *args: Any) -> Any:
        return args[0]

    def constant(self, value: bool | float | int, dtype: torch.dtype) -> str:
        return self._emit(f"r.convert({_print_literal(value)}, {dtype})", is_float=dtype.is_floating_point)

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> str:
        return self._emit(f"r.convert({self._print_index(expr)}, {dtype})", is_float=dtype.is_floating_point)

    def value_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> str:
        return self.index_expr(expr, dtype)

    def to_dtype(self, x: str, dtype: torch.dtype, *_args: Any, **_kwargs: Any) -> str:
        operation = "identity" if dtype.is_floating_point else "to_integer"
        return self._emit(f"r.cast({x}, {dtype})", operation, [x], dtype.is_floating_point)

    def to_dtype_bitcast(self, x: str, dtype: torch.dtype, src_dtype: torch.dtype) -> str:
        return self._emit(
            f"r.cast({x}.to({src_dtype}).view({dtype}), {dtype})", "to_integer", [x], dtype.is_floating_point
        )

    def masked(self, mask: str, body: Callable[[], str], other: Any) -> str:
        outer = self.mask
        self.mask = mask if outer == "None" else self._default("and_", (outer, mask), {})
        value = body()
        self.mask = outer
        if not isinstance(other, str):
            other = self._emit(f"r.convert({_print_literal(other)}, {value}.dtype)")
        return self._default("where", (mask, value, other), {})

    def indirect_indexing(self, x: str, size: sympy.Expr, check: bool = True, wrap_neg: bool = True) -> sympy.Expr:
        symbol = sympy.Dummy(integer=True, nonnegative=True)
        self.symbols[symbol] = self._emit(f"r.wrap_index({x}, {self._print_index(size)})")
        return symbol

    def check_bounds(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def load(self, name: str, index: sympy.Expr) -> str:
        if name in self.parameters:
            return name
        is_float, name = V.graph.get_dtype(name).is_floating_point, _get_storage_name(name)
        self.read[name] = None
        return self._emit(f"r.load({name!r}, {self._print_index(index)})", "identity", [name], is_float)

    def store(self, name: str, index: sympy.Expr, value: str, mode: str | None = None) -> None:
        dtype, name = V.graph.get_dtype(name), _get_storage_name(name)
        self.written[name] = None
        if value in self.rounded:
            self.rounded.add(name)
        options = f", mask={self.mask}" * (self.mask != "None") + ", add=True" * (mode is not None)
        self.code.writeline(f"r.store({name!r}, {self._print_index(index)}, r.cast({value}, {dtype}){options})")

    def store_reduction(self, name: str, index: sympy.Expr, value: str) -> None:
        self.store(name, index, value)

    def device_assert_async(self, cond: str, msg: str) -> str:
        return cond

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any) -> Any:
        if reduction_type == "dot":
            return self._emit(f"r.dot({src_dtype}, {', '.join(map(str, value))})", "dot", value)
        if reduction_type == "sort":
            element, rank, *constants = value
            options = SortOptions(*constants)
            if not options.is_stable:
                raise _NoReference("the order of equal elements in a long row's topk is unspecified")
            text = f"r.sort(r.cast({element}, {src_dtype}), {rank}, {options.descending}, {options.returns_indices})"
            return self._emit(text, "argmax" if options.returns_indices else "max", [element])
        if reduction_type == "welford_reduce":
            return tuple(self.reduction(dtype, src_dtype, statistic, value) for statistic in ("mean", "m2", "count"))
        if reduction_type not in REDUCTIONS:
            raise _NoReference(f"the reference does not support {reduction_type}")
        return self._emit(f"r.reduce({reduction_type!r}, {value})", reduction_type, [value])

    def bucketize(self, row: str, boundaries: tuple[str, int, int, int], *_args: Any, **_kwargs: Any) -> str:
        name = _get_storage_name(boundaries[0])
        self.read[name] = None
        return self._emit(f"r.find_group({name!r}, {boundaries[1]}, {row})")

    def scan(self, dtypes: Sequence[torch.dtype], combine_fn: Callable[..., Any], values: Sequence[str]) -> Any:
        values = [self.to_dtype(value, dtype) for value, dtype in zip(values, dtypes)]
        sides = [[f"{side}{number}" for number in range(len(values))] for side in "ab"]
        self.code.writeline(f"def combine({', '.join(sides[0] + sides[1])}):")
        with self.code.indent():
            results = OpsWrapper._unwrap(tuple(combine_fn(*(tuple(map(OpsWrapper._wrap, side)) for side in sides))))
            self.code.writeline(f"return [{', '.join(results)}]")
        self.code.writeline(f"prefixes = r.scan(combine, [{', '.join(values)}])")
        return tuple(self._emit(f"prefixes[{number}]", "scan", [value]) for number, value in enumerate(values))


def _print_literal(number: bool | float | int) -> str:
    return f"float({str(number)!r})" if isinstance(number, float) else repr(number)


def _get_storage_name(name: str) -> str:
    return V.graph.scheduler.mutation_real_name.get(name, name)


@contextlib.contextmanager
def check_accuracy(nodes: Sequence[BaseSchedulerNode], local: Collection[str] = ()) -> Iterator[None]:
    """Check the calls written in this context, which compute `nodes`. The buffers in `local` are never stored."""
    if not config.check_accuracy:
        yield
        return
    wrapper, writer, skip_reason = V.graph.wrapper_code, _ReferenceWriter(), ""
    # A buffer such as an `arange` may have been removed, because its readers recompute it.
    read = dict.fromkeys(dependency.name for node in nodes for dependency in node.read_writes.reads)
    removed = [name for name in read if name in V.graph.removed_buffers and name not in local]
    recomputed = [name for name in removed if not V.graph.get_buffer(name).get_read_names()]
    local = {*local, *recomputed}
    try:
        for buffer in [*map(V.graph.get_buffer, recomputed), *(node.node for node in nodes)]:
            if isinstance(buffer, ComputedBuffer):
                writer.write_loop_body(buffer, is_local=buffer.get_name() in local)
            elif isinstance(buffer, AttentionBuffer):
                writer.write_attention(buffer)
            else:
                raise _NoReference(f"the reference does not support {type(buffer).__name__}")
    except _NoReference as error:
        skip_reason = str(error)

    wrapper.writeline(f"from {__package__} import comparison")
    if not skip_reason:
        wrapper.writeline("def reference(r):")
        for line in writer.code.getvalue().splitlines():
            wrapper.writeline(f"    {line}")
        tensors = ", ".join(f"{name}={name}" for name in writer.read | writer.written if name not in local)
        written = [name for name in writer.written if name not in local]
        wrapper.writeline(
            f"check = comparison.Checker(reference, dict({tensors}), {written}, {writer.is_discontinuous})"
        )
    with report.record_calls() as calls:
        yield
    names = [call.name for call in calls]
    if skip_reason:
        wrapper.writeline(f"comparison.warn_skipped({names!r}, {skip_reason!r})")
    else:
        operators, lines = (calls[0].operators, calls[0].lines) if calls else ((), ())
        wrapper.writeline(f"check.verify({names!r}, {operators!r}, {lines!r})")
