"""Spares Triton's interpreter some work that has no effect on what a kernel computes."""

from dataclasses import replace
from importlib.util import find_spec

_PATCHED_VERSION = "3.9."  # these are private parts, so other versions run as they are


def speed_up_triton_interpreter():
    """Call it once, after TRITON_INTERPRET is set."""
    if find_spec("triton") is None:
        return
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith(_PATCHED_VERSION):
        return
    _skip_overflow_checks(interpreter)
    _remember_numpy_types(interpreter)
    _patch_the_language_once_per_launch(interpreter)


def _skip_overflow_checks(interpreter):
    """It repeats each integer operation in 64 bits, for an assertion that it then drops."""
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = replace(builder.options, sanitize_overflow=False)


def _remember_numpy_types(interpreter):
    """It builds a table of all types for each one that it looks up."""
    look_up = interpreter._get_np_dtype
    known = {}

    def numpy_type(triton_type):
        name = triton_type.scalar.name
        if name not in known:
            known[name] = look_up(triton_type)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def _patch_the_language_once_per_launch(interpreter):
    """It searches `triton.language` for builtins again whenever a kernel calls a function."""
    launch = interpreter.GridExecutor.__call__
    patch_language = interpreter._patch_lang
    patched_modules = set()

    def launch_afresh(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter._patch_lang = patch_language_once
