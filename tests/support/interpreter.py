"""Spares Triton's interpreter some work that has no effect on what a kernel computes."""

from dataclasses import replace
from functools import cache, partial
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
    _keep_builtins_patched(interpreter)
    _share_shapes(triton.language.core)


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
    """It patches the tensor's operators and the loops again whenever a kernel calls a function."""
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


def _keep_builtins_patched(interpreter):
    """It restores them after each launch, in case the same process also compiles."""

    def patch_for_good(owner, name, builtin, builder, scope):
        def interpreted(*arguments, _semantic=None, **options):
            return builtin(*arguments, **options, _semantic=interpreter.interpreter_semantic)

        setattr(owner, name, interpreted)

    patch_builtins_of = cache(partial(interpreter._patch_builtin, builder=None, scope=None))
    interpreter._patch_attr = patch_for_good
    interpreter._patch_builtin = lambda owner, builder, scope: patch_builtins_of(owner)


def _share_shapes(core):
    """It builds and checks a shape anew for each type and each value, which is half its time."""
    build_type = core.block_type.__init__
    build_tensor = core.tensor.__init__
    compare = core.tuple.__eq__
    types = {}
    shapes = {}

    def init_type(self, element_type, shape):
        sizes = shape.values if isinstance(shape, core.tuple) else shape
        key = (element_type.name, *[getattr(size, "value", size) for size in sizes])
        if key not in types:
            build_type(self, element_type, shape)
            types[key] = dict(self.__dict__)
        self.__dict__.update(types[key])

    def init_tensor(self, handle, type):
        key = tuple(type.shape.values) if type.is_block() else ()
        if key not in shapes:
            build_tensor(self, handle, type)
            shapes[key] = self.shape, self.numel
        self.shape, self.numel = shapes[key]
        self.handle, self.type, self.dtype = handle, type, type.scalar

    def equal(self, other):
        if isinstance(other, list) and all(size.__class__ is int for size in other):
            return core.constexpr(self.values == other)
        return compare(self, other)

    core.block_type.__init__ = init_type
    core.tensor.__init__ = init_tensor
    core.tuple.__eq__ = equal
