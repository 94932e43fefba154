"""Device calls, compile time and host time of programs over many tensors, with horizontal fusion and without.

On the stand-in CANN it measures the host. On the emulator it prints the simulator's estimates of the device's time.
"""

import argparse
import resource
import time

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config

from torch_npu._inductor import config, target
from torch_npu._inductor.runtime.device_calls import count_device_calls

LAYER_SHAPES = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), (768,), (768,), (768,)]


def create_optimizer_step(parameter_count):
    shapes = (LAYER_SHAPES * parameter_count)[:parameter_count]
    parameters = [torch.nn.Parameter(torch.empty(shape, device="npu")) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    optimizer = torch.optim.AdamW(parameters, foreach=True)

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    return step


def create_lookups():
    tables = [torch.empty(1000 + 37 * i, 64, device="npu") for i in range(26)]
    ids = torch.randint(1000, (4096, 26)).to("npu")
    return lambda: torch.cat([torch.nn.functional.embedding(ids[:, i], table) for i, table in enumerate(tables)], 1)


def create_stack():
    columns = [torch.empty(262_144, device="npu") for _ in range(13)]
    return lambda: torch.stack([column * 2 for column in columns], -1)


def get_cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def measure_host_ms(step):
    times = []
    for _ in range(20):
        start = time.thread_time()
        step()
        times.append(time.thread_time() - start)
        torch.npu.synchronize()
    return 1e3 * min(times)


def measure(step):
    torch._dynamo.reset()
    compiled, start = torch.compile(step, dynamic=False), get_cpu_seconds()
    if target.is_emulated():
        with torch.npu.emulator.estimate() as estimates:
            compiled()
        estimated_us, floor_us = sum(x.estimated_us for x in estimates), sum(x.floor_us for x in estimates)
        return f"calls={len(estimates)} {estimated_us=:.0f} {floor_us=:.0f}"
    compiled()
    compile_seconds, calls = get_cpu_seconds() - start, count_device_calls(compiled).total
    host_ms, eager_host_ms = measure_host_ms(compiled), measure_host_ms(step)
    return f"{calls=} {compile_seconds=:.1f} {host_ms=:.2f} {eager_host_ms=:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=150)
    parser.add_argument("--compare", action="store_true", help="also measure without horizontal fusion")
    arguments = parser.parse_args()
    inductor_config.fx_graph_cache = autograd_config.enable_autograd_cache = False
    torch.compile(lambda x: x + 1)(torch.empty(8, device="npu"))  # imports, and the build of Triton's launcher
    programs = {
        "clipping and AdamW": lambda: create_optimizer_step(arguments.parameters),
        "26 lookups and a cat": create_lookups,
        "stack of 13 columns": create_stack,
    }
    for name, create_step in programs.items():
        for is_enabled in (True, False) if arguments.compare else (True,):
            with config.patch(horizontal_fusion=is_enabled):
                print(f"{name}: horizontal_fusion={is_enabled} {measure(create_step())}", flush=True)


if __name__ == "__main__":
    main()
