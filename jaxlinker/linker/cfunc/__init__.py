"""An XLA program as a C function, which native code calls with no Python in between.

XLA has no C entry point. So the program is the body of a ``while`` loop that stays running, and
each iteration ends in an FFI handler (pool.ll), which hands over the results and waits for the next
input. One running loop is a *worker*, and a `CFunction` has a *pool* of them, one for each caller.

Caller and worker can take turns through two locks, but waking a thread costs more than a small
program does. On x86-64 there is therefore a *stack switch*: the worker's thread waits on a side
stack, and the caller resumes the suspended loop on its own thread, as a coroutine. Each worker has
its own XLA client with a thread pool of one, and that thread's stack is the one that callers run
on. If XLA queues an operation for that thread, or meets an error, the caller switches back and
waits for the answer through the locks. A worker whose client has several threads uses the locks.

A `SharedFunction` is the other kind of C function. Its callers share one evaluation: see lanes.py.
"""

from jaxlinker.linker.cfunc.function import BROKEN, CLOSED, SIGNATURE, CFunction
from jaxlinker.linker.cfunc.lanes import Lanes, SharedFunction
from jaxlinker.linker.cfunc.llvm import CAN_SWITCH_STACKS, compile_ir
from jaxlinker.linker.cfunc.loop import Loop, compile_loop, idle_device, lower_loop

__all__ = [
    "BROKEN",
    "CAN_SWITCH_STACKS",
    "CLOSED",
    "SIGNATURE",
    "CFunction",
    "Lanes",
    "Loop",
    "SharedFunction",
    "compile_ir",
    "compile_loop",
    "idle_device",
    "lower_loop",
]
