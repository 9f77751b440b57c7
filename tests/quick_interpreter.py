"""Import this to speed up Triton's interpreter, in a process that compiles no kernel.

At every call of a jit function it redirects all of `triton.language` to NumPy, which takes far
longer than the kernels do. Here that is done once for each module of kernels, and not undone.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter

_patch, _patched_modules = interpreter._patch_lang, set()


def _patch_once(function):
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch(function)
    return SimpleNamespace(restore=lambda: None)


interpreter._patch_lang = _patch_once
# Each integer operation is also repeated in int64, for an assertion that only debug mode makes.
builder = interpreter.interpreter_builder
builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
# Its table of types is built anew for each value. Only scalar types can be hashed.
_numpy_type = interpreter._get_np_dtype
_cached_type = cache(_numpy_type)
interpreter._get_np_dtype = lambda t: (_cached_type if type(t) is tl.dtype else _numpy_type)(t)
