"""Finds the part of a mask that keeps an Ascend chip from accessing memory.

The Ascend compiler restricts an access by scalar conditions and by ranges of one axis. It applies any other condition
as a selection, after it has accessed every lane.
"""

from .ttir import Block, Operation

_RESHAPES = ("tt.expand_dims", "tt.broadcast")
_MASK_OPERAND_INDICES = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}


class _GuardInserter:
    def __init__(self) -> None:
        self.definitions: dict[str, Operation] = {}
        self.initial_values: dict[str, str] = {}  # of loop-carried variables
        self.guard_count = 0

    def _resolve(self, value: str) -> Operation | None:
        return self.definitions.get(self.initial_values.get(value, value))

    def _is_uniform(self, value: str) -> bool:
        if (op := self._resolve(value)) is None:
            return False
        is_derived = op.name in _RESHAPES or op.name.startswith("arith.")
        return op.name == "tt.splat" or (is_derived and all(map(self._is_uniform, op.operands)))

    def _is_arange(self, value: str) -> bool:
        """Return whether `value` is `tl.arange` plus a scalar."""
        if (op := self._resolve(value)) is None:
            return False
        if op.name in ("arith.addi", "arith.subi"):
            varying = [operand for operand in op.operands if not self._is_uniform(operand)]
            is_ascending = op.name == "arith.addi" or varying == op.operands[:1]
            return len(varying) == 1 and is_ascending and self._is_arange(varying[0])
        return op.name == "tt.make_range" or (
            op.name in (*_RESHAPES, "arith.extsi") and self._is_arange(op.operands[0])
        )

    def _build_guard(self, mask: str, inserted: list[Operation]) -> str | None:
        """Return the conjunction of the honored conditions in `mask`, or None if it has none."""
        if (op := self.definitions.get(mask)) is None:
            return None
        if self._is_uniform(mask):
            return mask
        if op.name == "arith.cmpi":
            left, right = op.operands
            is_range = any(self._is_arange(a) and self._is_uniform(b) for a, b in ((left, right), (right, left)))
            return mask if is_range and op.keyword != "ne" else None
        if op.name not in (*_RESHAPES, "arith.andi"):
            return None
        guards = [guard for operand in op.operands if (guard := self._build_guard(operand, inserted))]
        if guards == op.operands:
            return mask
        if len(guards) < len(op.operands):
            return guards[0] if guards else None
        self.guard_count += 1
        inserted.append(Operation(op.name, [f"%guard.{self.guard_count}"], guards, op.text, op.types))
        return inserted[-1].results[0]

    def rewrite(self, block: Block) -> None:
        operations: list[Operation] = []
        for op in block.operations:
            self.definitions |= dict.fromkeys(op.results, op)
            if op.name == "scf.for":
                self.initial_values |= dict(zip(op.operands[4::2], op.operands[5::2]))
            for region in op.regions:
                for inner in region:
                    self.rewrite(inner)
            index = _MASK_OPERAND_INDICES.get(op.name, len(op.operands))
            if index < len(op.operands) and op.types[0].shape:
                guard = self._build_guard(op.operands[index], operations)
                if guard != op.operands[index]:
                    operands = [op.operands[0], *filter(None, [guard])]
                    operations.append(Operation("emulator.check_bounds", [], operands, "", op.types[:1]))
            operations.append(op)
        block.operations = operations


def insert_bounds_checks(functions: list[Operation]) -> None:
    """Before each access with a condition that the chip ignores, check the addresses of the lanes that it accesses."""
    for function in functions:
        inserter = _GuardInserter()
        for block in function.regions[0]:
            inserter.rewrite(block)
