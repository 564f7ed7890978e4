"""Two faults of Triton's interpreter that our kernels meet. A card has neither."""

import numpy as np

COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def mend_interpreter(replace=setattr):
    from triton.runtime import interpreter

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
