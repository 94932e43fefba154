"""Links a kernel's LLVM IR with its library routines, and compiles it for the host.

Scalar code runs natively. Each Ascend instruction, and each scalar access to UB or global memory, becomes a stub that
writes its operands to a `Frame` and calls Python.
"""

import ctypes
import dataclasses
import functools
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import SimulationError
from ..runtime.offline_compiler import LlvmModule
from .libraries import extract_routine, make_portable

# The 64-bit slots of a frame. Python reads the first EVENT_SLOTS as one event.
OPCODE, SCALAR_COUNT, LINE, CONTROL, MASK_LOW, MASK_HIGH, FIRST_OPERAND = range(7)
EVENT_SLOTS = FIRST_OPERAND + 5
RESULT, ABORT, MESSAGE, CALLBACK, JUMP_BUFFER = range(EVENT_SLOTS, EVENT_SLOTS + 5)
Frame = ctypes.c_uint64 * (JUMP_BUFFER + 64)
Callback = ctypes.CFUNCTYPE(None)

_TYPE_BITS = {"float": 32, "half": 16, "bfloat": 16, "double": 64, "ptr": 64}
_PARAMETER_TYPE = re.compile(r"(?:^|, )(ptr(?: addrspace\(\d+\))?|\w+)")
_SCALAR_ACCESS = re.compile(
    r"(?P<head>  (?:%\S+ = )?(?P<kind>load|store) (?:volatile )?(?P<type><[^>]*>|\w+).*?), "
    r"ptr addrspace\((?P<space>[16])\) (?P<pointer>.*), align \d+"
)
_FREE_OPERATION = re.compile(r"= (phi|inttoptr|ptrtoint|bitcast|freeze|alloca)\b|@llvm\.(lifetime|assume)|@hivm\.MARK")
_LOCATION = re.compile(r"^(!\d+) = (?:distinct )?!DILocation\(line: (\d+).*?(?:inlinedAt: (!\d+))?\)$", re.MULTILINE)
_MESSAGE = re.compile(r'^@_debug_prefix_(\d+) = .* c"(.*)"', re.MULTILINE)

# Instructions that only access registers, so Python need not see them. `{N}` is the address of slot N.
_REGISTER_INSTRUCTIONS = {
    "GET.CTRL": f"%r = load i64, ptr {{{CONTROL}}}\n ret i64 %r",
    "SET.CTRL": f"store i64 %a0, ptr {{{CONTROL}}}\n ret void",
    "MOVEMASK": f"%p = getelementptr i64, ptr {{{MASK_LOW}}}, i64 %a0\n store i64 %a1, ptr %p\n ret void",
    "SBITSET0": "%b = shl i64 1, %a1\n %m = xor i64 %b, -1\n %r = and i64 %a0, %m\n ret i64 %r",
    "SBITSET1": "%b = shl i64 1, %a1\n %r = or i64 %a0, %b\n ret i64 %r",
    "MARK.LINE": f"store i64 %a0, ptr {{{LINE}}}\n ret void",
    "MARK.MESSAGE": f"store i64 %a0, ptr {{{MESSAGE}}}\n ret void",
}
# LLVM calls this to round to bfloat, and only recent C runtimes define it.
_RUNTIME = """
@frame = global ptr null
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn
define internal bfloat @round_to_bfloat(float %x) {
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %bias = add i32 %odd, 32767
  %sum = add i32 %bits, %bias
  %rounded = lshr i32 %sum, 16
  %nan = fcmp uno float %x, %x
  %result = select i1 %nan, i32 32704, i32 %rounded
  %narrow = trunc i32 %result to i16
  %r = bitcast i16 %narrow to bfloat
  ret bfloat %r
}
@__truncsfbf2 = alias bfloat (float), ptr @round_to_bfloat
"""


@dataclass(frozen=True)
class HostModule:
    """An instrumented kernel for one kind of core. It is plain data, so that it can be cached."""

    text: str
    opcodes: list[str]  # the name of the instruction behind each value of OPCODE
    parameter_count: int
    messages: list[str]  # of assertions, by the value of MESSAGE
    is_cube: bool


def _get_bits(llvm_type: str) -> int:
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", llvm_type):
        return int(vector[1]) * _get_bits(vector[2])
    return _TYPE_BITS.get(llvm_type.split()[0]) or int(llvm_type[1:])


def _convert(source: str, source_type: str, target: str, target_type: str) -> str:
    """Return instructions that reinterpret a value, of which one type is i64 and the other at most as wide."""
    if "ptr" in source_type + target_type:
        return (
            f"{target} = {'ptrtoint' if 'ptr' in source_type else 'inttoptr'} {source_type} {source} to {target_type}"
        )
    source_bits, target_bits = _get_bits(source_type), _get_bits(target_type)
    resize = "zext" if source_bits < target_bits else "trunc" if source_bits > target_bits else "bitcast"
    return (
        f"{target}.0 = bitcast {source_type} {source} to i{source_bits}\n"
        f"{target}.1 = {resize} i{source_bits} {target}.0 to i{target_bits}\n"
        f"{target} = bitcast i{target_bits} {target}.1 to {target_type}"
    )


def _define_function(header: str, body: str) -> str:
    """Return a function in whose `body` `{N}` is the address of slot N of the current frame."""
    slots = sorted(set(re.findall(r"\{(\d+)\}", body)))
    addresses = "".join(f"%slot{slot} = getelementptr i64, ptr %frame, i64 {slot}\n" for slot in slots)
    body = re.sub(r"\{(\d+)\}", r"%slot\1", body)
    return f"define {header} {{\n%frame = load ptr, ptr @frame\n{addresses}{body}\n}}"


def _define_stub(name: str, opcode: int, return_type: str, parameter_types: Sequence[str]) -> str:
    parameters = ", ".join(f"{llvm_type} %a{index}" for index, llvm_type in enumerate(parameter_types))
    header = f"internal {return_type} @hivm.{name}({parameters})"
    if name in _REGISTER_INSTRUCTIONS:
        return _define_function(header, _REGISTER_INSTRUCTIONS[name])
    lines = [f"store i64 {opcode}, ptr {{{OPCODE}}}"]
    for index, llvm_type in enumerate(parameter_types[: EVENT_SLOTS - FIRST_OPERAND]):
        lines.append(_convert(f"%a{index}", llvm_type, f"%w{index}", "i64"))
        lines.append(f"store i64 %w{index}, ptr {{{FIRST_OPERAND + index}}}")
    # A Python exception cannot unwind native frames, so the callback sets ABORT instead.
    lines.append(f"%callback = load ptr, ptr {{{CALLBACK}}}\ncall void %callback()")
    lines.append(f"%flag = load i64, ptr {{{ABORT}}}\n%aborts = icmp ne i64 %flag, 0")
    lines.append(f"br i1 %aborts, label %abort, label %done\nabort:\ncall void @_longjmp(ptr {{{JUMP_BUFFER}}}, i32 1)")
    lines.append("unreachable\ndone:")
    if return_type == "void":
        return _define_function(header, "\n".join([*lines, "ret void"]))
    lines += [f"%result = load i64, ptr {{{RESULT}}}", _convert("%result", "i64", "%r", return_type)]
    return _define_function(header, "\n".join([*lines, f"ret {return_type} %r"]))


def _define_launcher(entry: str, parameter_types: Sequence[str]) -> str:
    """Return `launch`, which calls `entry` with arguments from an array of 64-bit words."""
    lines = [f"%jumped = call i32 @_setjmp(ptr {{{JUMP_BUFFER}}})\n%starts = icmp eq i32 %jumped, 0"]
    lines.append("br i1 %starts, label %start, label %done\nstart:")
    for index, llvm_type in enumerate(parameter_types):
        lines.append(f"%p{index} = getelementptr i64, ptr %words, i64 {index}\n%w{index} = load i64, ptr %p{index}")
        lines.append(_convert(f"%w{index}", "i64", f"%a{index}", llvm_type))
    arguments = ", ".join(f"{llvm_type} %a{index}" for index, llvm_type in enumerate(parameter_types))
    lines.append(f"call void @{entry}({arguments})\nbr label %done\ndone:\nret void")
    return _define_function("void @launch(ptr %words)", "\n".join(lines))


def _insert_markers(text: str) -> str:
    """Precede each call in the entry point with its source line, and each assertion with its message's index."""
    locations = {name: (line, parent) for name, line, parent in _LOCATION.findall(text)}
    output, is_entry = [], False
    for line in text.splitlines():
        is_entry = line.startswith("define dso_local") if line.startswith("define") else is_entry
        if is_entry and (match := re.search(r"(call (?!.*@llvm\.hivm)|addrspace.*, align).*!dbg (!\d+)", line)):
            number, parent = locations[match[2]]
            while parent:
                number, parent = locations[parent]
            output.append(f"  call void @hivm.MARK.LINE(i64 {number})")
        if message := re.search(r"ptr @_debug_prefix_(\d+)", line):
            output.append(f"  call void @hivm.MARK.MESSAGE(i64 {message[1]})")
            line = line.replace(message[0], "ptr addrspace(1) null")
        output.append(line)
    return "\n".join([*output, "declare void @hivm.MARK.LINE(i64)", "declare void @hivm.MARK.MESSAGE(i64)"])


@functools.cache
def _initialize_llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def _create_target_machine() -> Any:
    llvm = _initialize_llvm()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(features=features, opt=0, jit=True)


def _is_cube(source: LlvmModule) -> bool:
    return any(".aic." in library for library in source.libraries)


def _link_and_optimize(source: LlvmModule, entry: str) -> str:
    """Inline the library routines and fold their constant arguments, as CANN's last step would."""
    llvm = _initialize_llvm()
    context = llvm.create_context()
    # A mixed kernel has its own copy of each assertion routine, from a library that the compiler does not always list.
    text = re.sub(rf"(@_mlir_ciface_assert_\w+)\.{'cube' if _is_cube(source) else 'vector'}\b", r"\1", source.text)
    module = llvm.parse_assembly(make_portable(_insert_markers(text)), context)
    resolved: set[str] = set()
    while names := {x.name for x in module.functions if x.is_declaration and not _is_intrinsic(x.name)} - resolved:
        resolved |= names
        for name in sorted(names):
            module.link_in(llvm.parse_assembly(extract_routine(tuple(source.libraries), name), context))
    for function in module.functions:
        if not function.is_declaration and function.name != entry:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    # Without this attribute, LLVM would replace loops over UB with memcpy.
    text = re.sub(r"^(define .*) \{$", r'\1 "no-builtins" {', str(module), flags=re.MULTILINE)
    # Address 0 of an on-chip memory is valid, but `inbounds` would make every offset from it poison.
    text = re.sub(r"getelementptr inbounds (?:nuw )?(?=.*ptr addrspace\([2-9]\))", "getelementptr ", text)
    module = llvm.parse_assembly(text, llvm.create_context())
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(_create_target_machine(), tuning)
    builder.getModulePassManager().run(module, builder)
    return str(module)


def _is_intrinsic(name: str) -> bool:
    return name.startswith(("llvm.", "hivm."))


def _instrument(text: str) -> tuple[list[str], dict[str, tuple[str, list[str]]]]:
    """Count scalar operations, and redirect scalar accesses. Return the lines, and the signatures of their stubs."""
    output, signatures, pending_count = [], {}, 0
    for number, line in enumerate(text.splitlines()):
        if declaration := re.match(r"declare (?:extern_weak |dso_local )*(\S+) @([\w.]+)\((.*)\)", line):
            if declaration[2].startswith("hivm."):
                signatures[declaration[2][5:]] = declaration[1], _PARAMETER_TYPE.findall(declaration[3])
                continue
            if not _is_intrinsic(declaration[2]):
                raise SimulationError(f"the compiler's libraries do not define {declaration[2]}")
        elif re.match(r"  [%a-z]", line):
            pending_count += not _FREE_OPERATION.search(line)
            access = _SCALAR_ACCESS.match(line)
            if pending_count and (access or "@hivm." in line or re.match(r"  (br|switch|ret) ", line)):
                output.append(f"  call void @count_scalar_operations(i64 {pending_count})")
                pending_count = 0
            if access:
                name = f"SCALAR.{access['kind'].upper()}.{'UB' if access['space'] == '6' else 'GM'}"
                pointer_type, size = f"ptr addrspace({access['space']})", -(-_get_bits(access["type"]) // 8)
                signatures[name] = "ptr", [pointer_type, "i64"]
                output.append(
                    f"  %host{number} = call ptr @hivm.{name}({pointer_type} {access['pointer']}, i64 {size})"
                )
                line = f"{access['head']}, ptr %host{number}, align 1"
        output.append(line.replace("tail call", "call"))
    return output, signatures


def create_host_module(source: LlvmModule) -> HostModule:
    entry = re.search(r"^define dso_local void @(\w+)\((.*?)\)(?: #\d+)?(?: !dbg !\d+)? \{", source.text, re.MULTILINE)
    assert entry, "the module has no entry point"
    lines, signatures = _instrument(_link_and_optimize(source, entry[1]))
    parameter_types = _PARAMETER_TYPE.findall(entry[2])
    lines += (_define_stub(name, opcode, *signature) for opcode, (name, signature) in enumerate(signatures.items()))
    counter = f"%old = load i64, ptr {{{SCALAR_COUNT}}}\n%new = add i64 %old, %count\n"
    counter += f"store i64 %new, ptr {{{SCALAR_COUNT}}}\nret void"
    lines.append(_define_function("internal void @count_scalar_operations(i64 %count)", counter))
    lines += [_define_launcher(entry[1], parameter_types), _RUNTIME]
    messages = {int(index): _unescape(text) for index, text in _MESSAGE.findall(source.text)}
    return HostModule(
        text="\n".join(lines),
        opcodes=list(signatures),
        parameter_count=len(parameter_types),
        messages=[messages.get(index, "") for index in range(max(messages, default=-1) + 1)],
        is_cube=_is_cube(source),
    )


def _unescape(literal: str) -> str:
    unescaped = re.sub(
        rb"\\([0-9A-F]{2}|\\)", lambda x: x[1] if x[1] == b"\\" else bytes.fromhex(x[1].decode()), literal.encode()
    )
    return unescaped.decode()


class HostKernel:
    """A `HostModule` as machine code. One thread at a time may run it."""

    def __init__(self, module: HostModule) -> None:
        llvm = _initialize_llvm()
        self.module = dataclasses.replace(module, text="")
        parsed = llvm.parse_assembly(module.text, llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(parsed, _create_target_machine())
        # In a garbage cycle, the LLVM context could otherwise be destroyed before the engine that uses it.
        weakref.finalize(self, self._engine.close).atexit = False
        self._engine.finalize_object()
        self._launch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address("launch"))
        self._current_frame = ctypes.c_void_p.from_address(self._engine.get_global_value_address("frame"))

    def select_frame(self, frame: Any) -> None:
        self._current_frame.value = ctypes.addressof(frame)

    def run(self, frame: Any, words: Sequence[int]) -> None:
        """Run the kernel on the arguments `words`. The last parameter of a kernel with assertions gets 0."""
        self.select_frame(frame)
        self._launch((ctypes.c_uint64 * self.module.parameter_count)(*words))
