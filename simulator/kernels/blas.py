"""The BLAS library that numpy multiplies matrices with."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

Result = TypeVar("Result")

# OpenBLAS's kernels for AVX-512, which multiply small matrices where they lie, without packing.
SMALL_MATRIX_KERNELS = frozenset({"SkylakeX", "Cooperlake", "SapphireRapids"})


@cache
def kernel_name() -> str:
    return next((str(found.info().get("architecture", "")) for found in _libraries()), "")


def has_small_kernels() -> bool:
    return kernel_name() in SMALL_MATRIX_KERNELS


def on_one_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    # threadpoolctl's own context manager costs more than a run of a small model.
    limited = []
    for library in _libraries():
        if (threads := library.get_num_threads()) != 1:
            library.set_num_threads(1)
            limited.append((library, threads))
    try:
        return work(*arguments)
    finally:
        for library, threads in limited:
            library.set_num_threads(threads)
        if limited:
            OpenBLASController.clear_controlling_thread()  # or no other thread could set a limit


@cache
def _libraries() -> list[LibController]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)
