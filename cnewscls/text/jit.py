"""How kernels are compiled: without the GIL, and cached in a folder private to the user."""

import functools
import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from cnewscls.settings.machine import cache_folder


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python or another kernel calls."""
    theirs = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _cache_for(Path(inspect.getfile(function)).parent)
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    finally:
        numba.config.CACHE_DIR = theirs


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small step of a kernel into its callers."""
    return numba.njit(function, inline="always", error_model="numpy")


@intrinsic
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


@functools.cache
def _cache_for(package: Path) -> str:
    """numba notices a change only in a kernel's own file, so key the cache on all that it may call."""
    sources = [*sorted(package.glob("*.py")), Path(__file__), Path(__file__).with_name("utf8.py")]
    key = zlib.crc32(b"".join(path.read_bytes() for path in sources))
    return str(cache_folder() / "kernels" / f"{key:08x}")
