"""Programmatic dependent launch among the kernels of one call of `index`, many of which find nothing to do.

A kernel that follows one of the call's own may read the windows at once, since the first has waited for the inputs.
Only the scratch and the outputs must wait. It also lets the next one start at once, so that their launches overlap.
"""

import cutlass.cute as cute
from cutlass import Boolean


@cute.jit
def let_next_kernel_start(when: Boolean | bool = True) -> None:
    """Signal to the next kernel. It must be the call's own, since some others read their indices before they wait."""
    if when:
        cute.arch.griddepcontrol_launch_dependents()


@cute.jit
def wait_unless_idle(has_work: Boolean) -> None:
    """Wait for the kernel before, which a block without work need not.

    The first block always waits, so that this kernel's end implies the end of all before it.
    """
    if has_work | (cute.arch.block_idx()[0] == 0):
        cute.arch.griddepcontrol_wait()
