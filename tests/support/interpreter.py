"""Triton's interpreter, without the two faults that our kernels meet (a GPU has neither), and faster."""

import dataclasses

import numpy as np

COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def mend_interpreter(replace=setattr, gpu_tiles=False):
    from triton.runtime import interpreter

    from loftshard.kernels.linear import dequantize

    # A program costs the interpreter the same whatever its tile, and on a GPU this one writes only 8 rows.
    if not gpu_tiles:
        replace(dequantize, "PLAIN", dataclasses.replace(dequantize.PLAIN, rows=128))

    # Triton 3.6 reads a loop's bounds with int(array), which NumPy refuses from 2.4 on.
    def patch_tensor(tensor, scope, stock=interpreter._patch_lang_tensor):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    replace(interpreter, "_patch_lang_tensor", patch_tensor)

    # The interpreter types a comparison as its operands, so a broadcast one makes a mask of integers.
    # Triton 3.9 then reads that mask's bytes as they are.
    def compare(builder, left, right, operation, stock=interpreter.InterpreterBuilder.binary_op):
        result = stock(builder, left, right, operation)
        if operation in COMPARISONS:
            return interpreter.TensorHandle(result.data.astype(bool), interpreter.tl.int1)
        return result

    replace(interpreter.InterpreterBuilder, "binary_op", compare)
    _skip_idle_work(interpreter, replace)


def _skip_idle_work(interpreter, replace):
    """Most of the interpreter's time goes into work that changes no result."""
    # It tests each integer operation for overflow and, outside debug mode, discards the answer.
    builder = interpreter.interpreter_builder
    replace(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug))

    # It patches triton.language again at every call of a device function. Once in a launch is enough.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_afresh(executor, /, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    replace(interpreter, "_patch_lang", patch_once)
    replace(interpreter.GridExecutor, "__call__", launch_afresh)

    # It builds and validates a block's type, and a table of NumPy's types, again for every operation.
    block_type, fields, known = interpreter.tl.block_type, {}, {}

    def build_once(self, element, shape, stock=block_type.__init__):
        key = (element.name, *map(int, shape))
        if key not in fields:
            stock(self, element, shape)
            fields[key] = vars(self)
        vars(self).update(fields[key])

    def numpy_type(kind, stock=interpreter._get_np_dtype):
        if kind.name not in known:
            known[kind.name] = stock(kind)
        return known[kind.name]

    replace(block_type, "__init__", build_once)
    replace(interpreter, "_get_np_dtype", numpy_type)

    # It builds a tensor's shape anew too, out of Triton's own tuples and constants.
    tensor, sizes = interpreter.tl.tensor, {}

    def size_once(self, handle, kind, stock=tensor.__init__):
        if kind.name not in sizes:
            stock(self, handle, kind)
            sizes[kind.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, kind, kind.scalar
        self.shape, self.numel = sizes[kind.name]

    replace(tensor, "__init__", size_once)
