"""Native code, compiled by llvmlite so that no C compiler is needed, and the locks that it uses."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p, pythonapi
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

# Python's portable locks. ``CFUNCTYPE`` releases the GIL around a call.
_new_lock = CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))
_free_lock = CFUNCTYPE(None, c_void_p)(("PyThread_free_lock", pythonapi))
acquire = CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))
release = CFUNCTYPE(None, c_void_p)(("PyThread_release_lock", pythonapi))


def held_lock(owner: object) -> int:
    """Return a new lock that is held already, and lasts as long as `owner`."""
    lock = _new_lock()
    weakref.finalize(owner, _free_lock, lock).atexit = False
    acquire(lock, 1)
    return lock


def words(names: str) -> list[tuple[str, type[c_int64]]]:
    """Return the fields of a ctypes structure, each of 64 bits."""
    return [(name, c_int64) for name in names.split()]


def compile_ir(source: str, optimize: bool = False) -> Callable[[str], int]:
    """Compile LLVM text. Return a lookup of its functions' addresses, which keeps them valid.

    To `optimize` takes longer, and turns loops into this processor's vector instructions.
    """
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    for action in ("get_thread_ident", "acquire_lock", "acquire_lock_timed", "release_lock"):
        name = f"PyThread_{action}"
        binding.add_symbol(name, ctypes.cast(pythonapi[name], c_void_p).value)
    target, module = binding.Target.from_default_triple(), binding.parse_assembly(source)
    if optimize:
        processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        machine = target.create_target_machine(*processor, opt=2, jit=True)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
        passes.getModulePassManager().run(module, passes)
    else:
        machine = target.create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine.get_function_address


@functools.cache
def pool_functions() -> Callable[[str], int]:
    """Compile pool.ll, and register its handler with XLA."""
    swap = f'call void asm sideeffect "{"; ".join(_SWAP_STACKS)}", ""()' * CAN_SWITCH_STACKS
    source = resources.files(__package__).joinpath("pool.ll").read_text()
    source += f"define void @swap_stacks(ptr, ptr, ptr) naked noinline {{ {swap} unreachable }}"
    address_of = compile_ir(source)
    handler = CFUNCTYPE(c_void_p)(address_of("exchange"))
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
