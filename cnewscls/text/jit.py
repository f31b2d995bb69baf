"""How kernels are compiled: without the GIL, and cached in a folder private to the user."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from cnewscls.settings.machine import cache_folder

LANES = 16
_config: Any = numba.config  # its settings are made at run time
_intrinsic: Callable[..., Any] = intrinsic  # callers do not pass the typing context


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python or another kernel calls."""
    theirs = _config.CACHE_DIR
    _config.CACHE_DIR = str(cache_folder() / "kernels" / _sources_key())
    try:
        compiled: Any = numba.njit(function, nogil=True, cache=True, error_model="numpy")
        # Where numba's private classes differ, its own cache serves, with a slower start.
        with contextlib.suppress(ImportError, AttributeError, TypeError):
            from cnewscls.text.kernel_cache import QuickCache

            compiled._cache = QuickCache(function)
        return compiled
    finally:
        _config.CACHE_DIR = theirs


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small step of a kernel into its callers."""
    return numba.njit(function, inline="always", error_model="numpy")


@_intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of a contiguous array's `index`th item, so that misses overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(3), int32(1)])

    return numba.void(array, numba.int64), generate


@_intrinsic
def add_scaled(context: Any, target: Any, to: Any, source: Any, start: Any, factor: Any, count: Any) -> Any:
    """`target.flat[to:to + count] += factor * source.flat[start:start + count]`, LANES items at a time.

    The target is float32, the source float32 or int16, and `count` a multiple of LANES. numba leaves
    loops this short unvectorised.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def lanes(which: int, step: Any) -> Any:
            data = context.make_array(signature.args[which])(context, builder, arguments[which]).data
            item = context.get_data_type(signature.args[which].dtype)
            address = builder.gep(data, [builder.add(arguments[which + 1], step)])
            return builder.bitcast(address, ir.VectorType(item, LANES).as_pointer())

        floats, int64 = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)
        factors = floats(ir.Undefined)
        for lane in range(LANES):
            factors = builder.insert_element(factors, arguments[4], int64(lane))
        with cgutils.for_range_slice(builder, int64(0), arguments[5], int64(LANES)) as (step, _):
            values = builder.load(lanes(2, step), align=2)
            if source.dtype != numba.float32:
                values = builder.sitofp(values, floats)
            total = builder.fadd(builder.load(lanes(0, step), align=4), builder.fmul(values, factors))
            builder.store(total, lanes(0, step), align=4)

    return numba.void(target, numba.int64, source, numba.int64, numba.float32, numba.int64), generate


@functools.cache
def _sources_key() -> str:
    """numba notices a change only in a kernel's own file, though it compiles in what it takes from others.

    So the cache is keyed on every file that uses numba or this module. A constant that a kernel reads must
    stand in one of them.
    """
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("[!.]*.py")))
    kernels = [source for source in sources if b"numba" in source or b"text.jit import" in source]
    return f"{zlib.crc32(b''.join(kernels)):08x}"
