"""Programmatic dependent launch among the kernels of one call of `index`, many of which find nothing to do.

A kernel that follows one of the call's own may read the windows at once, since the first has waited for the inputs.
Only the scratch and the outputs must wait.
"""

import cutlass.cute as cute
from cutlass import Boolean


@cute.jit
def wait_unless_idle(has_work: Boolean, signals: Boolean | bool = True) -> None:
    """Wait for the kernel before. A block without work need not, and if it `signals` it lets the next kernel start.

    The first block always waits, so that this kernel's end implies the end of all before it.
    """
    if ~has_work & signals:
        cute.arch.griddepcontrol_launch_dependents()
    if has_work | (cute.arch.block_idx()[0] == 0):
        cute.arch.griddepcontrol_wait()
