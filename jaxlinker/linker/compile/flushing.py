"""Keeping subnormal numbers before JAX 0.12.2, whose runtime ignores the option for that.

It sets the processor to flush them to zero: permanently in each thread of a device's pool, and in
the calling thread during a call. So programs run on our own devices, whose pools `stop_on` resets,
and begin with `stopped`, which resets the calling thread. JAX's devices stay as they are.

Only a handler of XLA's foreign function interface runs in those threads. The structures here are
the leading fields of those in its c_api.h.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, Structure, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

IS_FORCED = jax.__version_info__ < (0, 12, 2)

T = TypeVar("T")
_HEAD: list[Any] = [("size", c_size_t), ("extension", c_void_p)]
_CALLBACK = CFUNCTYPE(c_void_p, c_void_p)
_ENVIRONMENT_WORDS = 16  # More than any platform's ``fenv_t``.
_THREAD, _POOL = "jaxlinker_stop_flushing", "jaxlinker_stop_flushing_in_pool"
_registering = threading.Lock()


class _Version(Structure):
    _fields_ = [*_HEAD, ("major", c_int), ("minor", c_int)]


class _Metadata(Structure):
    _fields_ = [("size", c_size_t), ("version", _Version)]


class _Query(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("kind", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    ]


class _Api(Structure):
    _fields_ = [
        *_HEAD,
        ("version", _Version),
        ("others", c_void_p * 12),
        ("schedule", _CALLBACK),
        ("count_threads", _CALLBACK),
    ]


class _Frame(Structure):
    _fields_ = [*_HEAD, ("api", POINTER(_Api)), ("context", c_void_p)]


class _Request(Structure):
    """The arguments of `schedule`, with a task, or of `count_threads`, with a result's address."""

    _fields_ = [*_HEAD, ("context", c_void_p), ("subject", c_void_p), ("data", c_void_p)]


class _Handler:
    """An FFI target that calls `action` with each frame.

    If that is C code, no Python runs: it would take a pending Ctrl-C, and could not pass it on.
    """

    def __init__(self, name: str, action: Callable[[int], int | None]) -> None:
        class Target:
            __call__ = staticmethod(_state_version)

        self.callback = _CALLBACK(Target())
        jax.devices("cpu")  # Until then, JAX would put the registration off.
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(self.callback), platform="cpu")
        Target.__call__ = staticmethod(action)  # type: ignore[assignment]


def _state_version(address: int) -> None:
    """Answer the question that XLA asks of a handler as it is registered."""
    frame = _Frame.from_address(address)
    version = _Query.from_address(frame.extension).metadata.contents.version
    version.major, version.minor = 0, 3


class _Handlers:
    def __init__(self) -> None:
        library = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
        environment = (c_int64 * _ENVIRONMENT_WORDS)()
        library.fegetenv(environment)
        library.fesetenv.argtypes = c_void_p, c_void_p  # It ignores the frame, and returns zero.
        self._restore = functools.partial(library.fesetenv, environment)
        self._task = _CALLBACK(self._in_pool)
        self._handlers = _Handler(_THREAD, self._restore), _Handler(_POOL, self._reach_pool)
        self.meeting = threading.Barrier(1)

    def _reach_pool(self, address: int) -> None:
        frame, count = _Frame.from_address(address), c_int64()
        api, size = frame.api.contents, ctypes.sizeof(_Request)
        ask = _Request(_Request.data.offset, None, frame.context, ctypes.addressof(count))
        api.count_threads(ctypes.addressof(ask))
        self.meeting = threading.Barrier(count.value + 1)
        task = _Request(size, None, frame.context, ctypes.cast(self._task, c_void_p))
        for _ in range(count.value):
            api.schedule(ctypes.addressof(task))

    def _in_pool(self, data: int | None) -> None:
        self._restore(None)
        self.meeting.wait()  # So no thread takes two tasks.


@functools.cache
def _handlers() -> _Handlers:
    return _Handlers()


def _lower_call(context: mlir.LoweringRuleContext, name: str) -> Any:
    return jax.ffi.ffi_lowering(name, has_side_effect=True)(context)


# Unlike ``jax.ffi.ffi_call`` it has no effect that JAX knows of, which would slow each launch.
_call = Primitive("jaxlinker_handler")
_call.def_abstract_eval(lambda name: jax.core.ShapedArray((), bool))
mlir.register_lowering(_call, _lower_call)


@functools.cache
def _stop_in_pool(sharding: jax.sharding.Sharding) -> None:
    handlers = _handlers()
    with jax.disable_jit(False):
        jax.jit(lambda: _call.bind(name=_POOL), out_shardings=sharding)().block_until_ready()
    handlers.meeting.wait()


def stop_on(sharding: jax.sharding.Sharding) -> None:
    """Stop the flushing in the pool of one of our own devices. It must be idle the first time."""
    if IS_FORCED:
        # A new thread is outside the caller's traces, and takes no Ctrl-C.
        with _registering, ThreadPoolExecutor(1) as thread:
            thread.submit(_stop_in_pool, sharding).result()


def stopped(inputs: T) -> T:
    """Return a program's traced inputs, ordered after a call that stops its thread's flushing."""
    if not IS_FORCED:
        return inputs
    return jax.lax.optimization_barrier((_call.bind(name=_THREAD), inputs))[1]
