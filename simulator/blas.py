"""The BLAS library that numpy multiplies matrices with."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

# OpenBLAS's kernels for AVX-512, which multiply small matrices where they lie, without packing.
SMALL_MATRIX_KERNELS = frozenset({"SkylakeX", "Cooperlake", "SapphireRapids"})


@cache
def kernel_name() -> str:
    return next((str(found.get("architecture", "")) for found in _libraries().info()), "")


def has_small_kernels() -> bool:
    return kernel_name() in SMALL_MATRIX_KERNELS


def one_thread() -> AbstractContextManager[object]:
    # Setting the limit costs as much as running a tiny model, so look first.
    for library in _libraries().lib_controllers:
        if library.num_threads != 1:
            limit: AbstractContextManager[object] = _libraries().limit(limits=1)
            return limit
    return nullcontext()


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
