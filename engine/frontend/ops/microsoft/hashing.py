"""MurmurHash3, with which scikit-learn's FeatureHasher is exported.

It is the 32-bit x86 variant of Austin Appleby's hash (github.com/aappleby/smhasher).
"""

import struct

import numpy as np

from engine.frontend.ops.microsoft.fused import microsoft_operator
from engine.frontend.ops.strings import each, utf8
from engine.frontend.tensor import Tensor, emit
from simulator.ir.dtypes import INT32, STRING, Array
from simulator.ir.errors import DeviceError
from simulator.primitives.host import HostMap

WORD = 0xFFFFFFFF
UINT32 = np.dtype(np.uint32)


@microsoft_operator("MurmurHash3")
def murmur_hash(x: Tensor, *, positive: int = 1, seed: int = 0) -> Tensor:
    if x.dtype != STRING and (x.dtype.kind not in "iuf" or x.dtype.itemsize not in (4, 8)):
        raise DeviceError(f"it hashes strings, and numbers of 32 or 64 bits, got {x.dtype}")
    return emit(HostMap(_hashes, UINT32 if positive == 1 else INT32, (seed & WORD,)), x)


def _hashes(keys: Array, seed: int) -> Array:
    spelled = utf8 if keys.dtype == STRING else np.generic.tobytes
    return each(keys, lambda key: _hash(spelled(key), seed)).astype(UINT32)


def _hash(key: bytes, state: int) -> int:
    whole = len(key) - len(key) % 4
    for (word,) in struct.iter_unpack("<I", key[:whole]):
        state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64) & WORD
    state ^= _scrambled(int.from_bytes(key[whole:], "little")) ^ (len(key) & WORD)
    state = (state ^ state >> 16) * 0x85EBCA6B & WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & WORD
    return state ^ state >> 16


def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E2D51 & WORD, 15) * 0x1B873593 & WORD


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & WORD
