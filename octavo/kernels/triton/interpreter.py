"""Two places where Triton's interpreter differs from a GPU. Compiled kernels are not affected."""

from typing import Any

import triton


def mend_interpreter() -> None:
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    _multiply_row_by_row(interpreter)
    if triton.__version__.startswith("3.6."):
        _allow_loop_bounds(interpreter)


def _multiply_row_by_row(interpreter: Any) -> None:
    """A GPU sums every row of a `tl.dot` alike. NumPy's BLAS rounds a row by its place."""
    dot = interpreter.InterpreterBuilder.create_dot
    handle = interpreter.TensorHandle

    def dot_by_rows(builder: Any, left: Any, right: Any, total: Any, *options: Any) -> Any:
        rows = handle(left.data[..., None, :], left.dtype)  # each a matrix of its own
        totals = handle(total.data[..., None, :], total.dtype)
        shared = handle(right.data[..., None, :, :], right.dtype)
        result = dot(builder, rows, shared, totals, *options)
        return handle(result.data[..., 0, :], result.dtype)

    interpreter.InterpreterBuilder.create_dot = dot_by_rows


def _allow_loop_bounds(interpreter: Any) -> None:
    """Triton 3.6 makes one with `int(array)`, which NumPy 2.4 refuses for an array of one axis."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
