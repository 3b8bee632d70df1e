"""The native code of pool.ll, compiled by llvmlite so that no C compiler is needed."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
from collections.abc import Callable
from importlib import resources

import jax
import numpy as np

CAN_SWITCH_STACKS = platform.machine() == "x86_64" and sys.platform != "win32"
HANDLER = "jaxlinker_exchange"

_SIDE_STACK_WORDS = 1 << 15  # A signal's handler may run there.
_DEFAULT_MXCSR = 0x1F80
# swap_stacks(worker, save, resume) keeps the registers that a callee must preserve, and MXCSR,
# which holds the mode in which XLA flushes subnormal numbers.
_CALLEE_SAVED = ["rbp", "rbx", "r12", "r13", "r14", "r15"]
_SWAP_STACKS = [
    *(f"pushq %{name}" for name in _CALLEE_SAVED),
    *("pushq %rax", "stmxcsr (%rsp)", "movq %rsp, (%rsi)"),
    *("movq %rdx, %rsp", "ldmxcsr (%rsp)", "popq %rax"),
    *(f"popq %{name}" for name in reversed(_CALLEE_SAVED)),
    "retq",
]


def compile_ir(source: str) -> Callable[[str], int]:
    """Compile LLVM text. Return a lookup of its functions' addresses, which keeps them valid."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    for name in ("PyThread_get_thread_ident", "PyThread_acquire_lock", "PyThread_release_lock"):
        binding.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
    engine.finalize_object()
    return engine.get_function_address


@functools.cache
def pool_functions() -> Callable[[str], int]:
    """Compile pool.ll, and register its handler with XLA."""
    swap = f'call void asm sideeffect "{"; ".join(_SWAP_STACKS)}", ""()' * CAN_SWITCH_STACKS
    source = resources.files(__package__).joinpath("pool.ll").read_text()
    source += f"define void @swap_stacks(ptr, ptr, ptr) naked noinline {{ {swap} unreachable }}"
    address_of = compile_ir(source)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p)(address_of("exchange"))
    jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(handler), platform="cpu")
    return address_of


def new_side_stack() -> np.ndarray:
    """Return the top of a stack that enters ``park`` when it is first resumed."""
    stack = np.zeros(_SIDE_STACK_WORDS, "uint64")
    return_address = len(stack) - 2 - stack.ctypes.data % 16 // 8  # Aligned as after a call.
    top = return_address - len(_CALLEE_SAVED) - 1
    stack[return_address] = pool_functions()("park")
    stack[top] = _DEFAULT_MXCSR
    return stack[top:]
