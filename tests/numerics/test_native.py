import math

from llvmlite import binding
from numba import types

from torchbayes.numerics.native import c_function, compiled


def test_a_c_function_shares_no_callee_with_another():
    """A shared one is bound to whichever copy the process met first, and the copies can round differently."""
    source = "def too_long_to_inline(x):\n" + "    x = math.sin(x) + 1\n" * 100 + "    return x"
    exec(source, names := {"math": math})
    callee = compiled(names["too_long_to_inline"])

    function = c_function(lambda x: callee(callee(x)), types.float64(types.float64))
    module = binding.parse_assembly(function.inspect_llvm())
    assert [each.linkage for each in module.functions if "too_long" in each.name] == [binding.Linkage.internal]
    assert math.isclose(function.ctypes(0.5), callee(callee(0.5)))
