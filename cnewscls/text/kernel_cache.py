"""numba's cache of compiled kernels, made quick to load and proof against damaged files.

This module alone builds on numba's private classes. Where they differ, jit.py goes on without it.
"""

import contextlib
import logging
import pickle
import zlib
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

log = logging.getLogger(__name__)


class _Checksummed(CompileResultCacheImpl):
    """Damaged machine code unpickles without an error, and then crashes the process or answers wrongly."""

    def reduce(self, cres: Any) -> tuple[int, bytes]:
        content = dumps(super().reduce(cres))
        return zlib.crc32(content), content

    def rebuild(self, target_context: Any, payload: tuple[int, bytes]) -> Any:
        checksum, content = payload
        if zlib.crc32(content) != checksum:
            raise ValueError("its checksum is wrong")
        return super().rebuild(target_context, pickle.loads(content))


class QuickCache(FunctionCache):
    """Loads a kernel with numba's runtime alone. Importing its compiler would double a small job's time."""

    _impl_class = _Checksummed

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """None makes numba compile. Unpickling a damaged file may raise any exception."""
        for context in (_RuntimeOnly(target_context), target_context):
            try:
                return super().load_overload(sig, context)
            except Exception as error:
                log.debug("A kernel in %s did not load: %r.", self.cache_path, error)
        with contextlib.suppress(OSError):
            self.flush()  # saving reads the index, which may be what is damaged
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:  # such as a full disk: the kernel runs all the same
            log.debug("A kernel was not saved in %s: %r.", self.cache_path, error)


class _RuntimeOnly:
    def __init__(self, context: Any) -> None:
        self._context = context

    def refresh(self) -> None:
        rtsys.initialize(self._context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
