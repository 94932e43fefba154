"""The workloads, and the benchmark that compares this backend with eager and the peer on them."""

from .workloads import Workload

__all__ = ["Workload"]
