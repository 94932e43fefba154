"""Build a stand-in for CANN, on which the real torch_npu, Ascend compiler and launcher run without a device.

    python ci/standin_cann.py OUT && . OUT/env.sh

Device memory is host memory and contiguous copies are real. Every operator and kernel returns success and computes
nothing, so it shows shapes, calls and host time, never values or device times. Needs cc, c++, nm and readelf.
OUT receives the vendor's headers: do not commit it.

Read when a process runs:
    STANDIN_SOC    the chip (Ascend910B3)
    STANDIN_CUBES  its cube cores (20); it has twice as many vector cores
    STANDIN_CANN   the version reported (9.1.0)
    STANDIN_TRACE  a file to which each stub appends its name when it is called
"""

import argparse
import importlib.metadata
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

LIBRARY = "libcann_standin.so"
DLOPEN_LIBRARIES = {"libopapi.so", "libnnopbase.so", "libruntime.so", "libascend_hal.so"}
LINKED_LIBRARY = re.compile(r"lib(?:hccl|ascendcl|acl_\w+|ge_runner|graph)\.so")
LINKED_SYMBOL = re.compile(r"(acl|rt[A-Z]|Hccl|Msprof|_ZN2ge|_ZNK2ge)\w*")
# Found with dlsym, so they appear only as strings in the binary.
DLSYM_SYMBOL = re.compile(rb"(?<=\0)acl(?:rt|nn|op|mdlRI|Create|Destroy|SetCompileopt|GetCompileopt)\w*(?=\0)")
# Optional functions with output parameters. They are omitted, because a stub would leave those uninitialized.
OMITTED_SYMBOL = re.compile(
    r"aclrt(DeviceGetUuid|GetMemUce|GetErrorVerbose|Ipc|MemcpyBatch|MallocHostWithCfg|HostRegister|GetMemUsageInfo)"
    r"|aclnnNpuFormatCast"
)

# CANN's last compilation step. triton-ascend's driver is active only if `-print-targets` names the Ascend target.
STUB_COMPILER_SCRIPT = """#!/bin/sh
[ "$1" = -print-targets ] && echo hiipu64 && exit 0
while [ $# -gt 1 ]; do
  case "$1 $2" in
    "-o "*.so) cc -shared -x c /dev/null -o "$2" || exit 1 ;;
    "-o "*) echo "stand-in, not a kernel" > "$2" ;;
  esac
  shift
done
"""

# A CUDA build of torch registers allocator settings that torch_npu registers too, which aborts the import.
ALLOCATOR_SHIM_SOURCE = """
#include <string>
#include <unordered_set>
using Keys = std::unordered_set<std::string>;
namespace c10::CachingAllocator {
struct AcceleratorAllocatorConfig { static Keys &getMutableKeys(); };
Keys &AcceleratorAllocatorConfig::getMutableKeys() { return *new Keys; }
}
// torch 2.11 inlines that function. There, the CUDA allocator's own static set is initialized first, as empty.
namespace c10::cuda::CUDACachingAllocator {
struct CUDAAllocatorConfig { static const Keys &getKeys() { static Keys keys; return keys; } };
const Keys &empty_keys = CUDAAllocatorConfig::getKeys();
}
"""


def run_command(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def find_dependencies(package: Path) -> tuple[set[str], set[str]]:
    """Return the CANN libraries and functions that the vendor's binaries use."""
    libraries, symbols = set(DLOPEN_LIBRARIES), set()
    for binary in [*package.glob("_C*.so"), *package.glob("lib/*.so")]:
        libraries |= set(LINKED_LIBRARY.findall(run_command("readelf", "-d", binary)))
        undefined = run_command("nm", "-D", "--undefined-only", "--format=just-symbols", binary).split()
        symbols |= set(filter(LINKED_SYMBOL.fullmatch, undefined))
    for name in map(bytes.decode, DLSYM_SYMBOL.findall((package / "lib/libtorch_npu.so").read_bytes())):
        if not OMITTED_SYMBOL.match(name):
            symbols.add(name)
            if name.startswith("aclnn"):  # operators come in pairs
                operator = name.removesuffix("GetWorkspaceSize")
                symbols |= {operator, f"{operator}GetWorkspaceSize"}
    return libraries, symbols


def build_libraries(output_directory: Path, package: Path) -> None:
    libraries, symbols = find_dependencies(package)
    handwritten_source = Path(__file__).with_suffix(".c").read_text()
    stubs = [
        f"void *{name}(void) {{ return dummy_handle; }}"
        if name.startswith(("aclCreate", "aclopCreate"))
        else f'int {name}(void) {{ return trace_call("{name}"); }}'
        for name in sorted(symbols - set(re.findall(r"^API [^(]*?(\w+)\(", handwritten_source, re.MULTILINE)))
    ]
    source, library = output_directory / "standin.c", output_directory / "lib64" / LIBRARY
    source.write_text("\n".join([handwritten_source, *stubs, ""]))
    run_command("cc", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", source, "-o", library)
    for name in libraries:  # one library under every name, so that there is one copy of its state
        (output_directory / "lib64" / name).unlink(missing_ok=True)
        (output_directory / "lib64" / name).symlink_to(LIBRARY)


def build_toolkit(output_directory: Path, package: Path) -> None:
    """Create the tools and headers with which triton-ascend builds kernels and its launcher."""
    for tool in ("bisheng", "ld.lld"):
        (output_directory / "bin" / tool).write_text(STUB_COMPILER_SCRIPT)
        (output_directory / "bin" / tool).chmod(0o755)
    (output_directory / "include/runtime/runtime/rt.h").write_text(
        '#include "profiling/prof_api.h"\n#include "profiling/prof_common.h"\n'
        + "".join(f"#define MSPROF_GE_TASK_TYPE_{kind} 0\n" for kind in ("AIV", "MIX_AIC", "MIX_AIV"))
    )
    shutil.copytree(package / "include/third_party/acl/inc", output_directory / "include", dirs_exist_ok=True)
    (output_directory / f"{platform.machine()}-linux/ascend_toolkit_install.info").write_text("version=9.1.0\n")
    (output_directory / "env.sh").write_text(
        f"export ASCEND_HOME_PATH={shlex.quote(str(output_directory))}\n"
        'export ASCEND_OPP_PATH="$ASCEND_HOME_PATH/opp"\n'
        'export PATH="$PATH:$ASCEND_HOME_PATH/bin"\n'
        'export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\n'
        "# Kernels built here are placeholders, so they must stay out of the caches that a real device uses.\n"
        'export TRITON_CACHE_DIR="$ASCEND_HOME_PATH/cache/triton"\n'
        'export TORCHINDUCTOR_CACHE_DIR="$ASCEND_HOME_PATH/cache/inductor"\n'
    )


def build_allocator_shim(output_directory: Path) -> None:
    source, library = output_directory / "allocator_keys.cc", output_directory / "lib64/libstandin_allocator_keys.so"
    source.write_text(ALLOCATOR_SHIM_SOURCE)
    run_command("c++", "-std=c++17", "-shared", "-fPIC", source, "-o", library)
    with (output_directory / "env.sh").open("a") as script:
        print(f'export LD_PRELOAD="{library.name}${{LD_PRELOAD:+:$LD_PRELOAD}}"', file=script)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    output_directory = parser.parse_args().out.resolve()
    try:
        package = Path(str(importlib.metadata.distribution("torch_npu").locate_file("torch_npu")))
    except importlib.metadata.PackageNotFoundError:
        parser.error("the vendor's torch-npu wheel is not installed in this environment")
    platform_directory = f"{platform.machine()}-linux"
    for directory in ("lib64", "bin", "opp", "runtime", "compiler", "include/runtime/runtime", platform_directory):
        (output_directory / directory).mkdir(parents=True, exist_ok=True)
    build_libraries(output_directory, package)
    build_toolkit(output_directory, package)
    if not importlib.metadata.version("torch").endswith("+cpu"):
        build_allocator_shim(output_directory)
    print(f"Built. Next: . {shlex.quote(str(output_directory / 'env.sh'))}")


if __name__ == "__main__":
    main()
