"""All that the linker uses of JAX beyond its documented interface, each with the reason."""

import dataclasses
import functools
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax._src import checkify, compilation_cache, config, pjit, xla_bridge
from jax._src.export import shape_poly
from jax._src.interpreters import partial_eval, pxla
from jax._src.lax import linalg
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered
from jaxlib import xla_client

# The length of an axis: a number, or one of JAX's symbolic sizes, whose class is private.
Dim: TypeAlias = int | shape_poly._DimExpr
XlaOptions: TypeAlias = dict[str, str | int | bool]

# ``with jax.enable_x64(True)`` in two halves, which cost a tenth of the context manager.
swap_x64 = jax.enable_x64.swap_local
restore_x64 = jax.enable_x64.set_local
_environment = threading.Lock()
# By default XLA flushes subnormal numbers to zero on the CPU.
KEEP_SUBNORMALS: XlaOptions = {"xla_cpu_ftz": False}


def cpu_options(inline: bool) -> XlaOptions:
    """Return XLA's options for one CPU program. `inline` is for the device of `inline_cpu`."""
    if jax.__version_info__ < (0, 12):
        # The first pass drops optimization barriers before the fusion that they should limit. The
        # second makes one kernel of a small loop, and fails if that holds a barrier.
        passes = "cse_barrier_expander,small-while-loop-hoisting"
        return KEEP_SUBNORMALS | {"xla_disable_hlo_passes": passes}
    # The default order lets small kernels run side by side, and waking a thread costs more.
    sequential = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return KEEP_SUBNORMALS | (sequential if inline else {})


def sound_options(lowered: Lowered, options: XlaOptions) -> XlaOptions:
    """Return XLA's `options` for the CPU, changed to avoid the bugs that this function would meet.

    In JAX 0.10, an arctangent in 512-bit registers returns whatever they held before, and the
    library that XLA gives long reductions to ("ynn") can crash on seven axes or more.
    """
    if jax.__version_info__ >= (0, 12):
        return options
    text, sound = lowered.as_text(), dict(options)
    if "hlo.atan" in text:
        sound.pop("xla_cpu_prefer_vector_width", None)
    if re.search(r"tensor<(\d+x){7}", text):
        kinds = (f"LIBRARY_FUSION_TYPE_INDIVIDUAL_{kind}" for kind in ("DOT", "CONVOLUTION"))
        sound["xla_cpu_experimental_ynn_fusion_type"] = ",".join(kinds)
    return sound


def has_started() -> bool:
    """Whether JAX has started its threads. Every public way to ask would start them."""
    return bool(xla_bridge._backends)  # Without its lock, which a forked child cannot trust.


def forget_traces() -> None:
    """Empty the caches in which JAX keeps a trace of each ``jax.numpy`` function for each shape.

    One of them has no bound. ``jax.clear_caches`` would also drop everyone's compiled code.
    """
    partial_eval.trace_to_jaxpr.cache_clear()
    pjit._infer_params_cached.cache_clear()


def launcher(compiled: Compiled) -> Callable[..., list[jax.Array]]:
    """Return the C++ function behind a compiled one, whose Python wrapper costs a microsecond.

    JAX withholds it from a program with callbacks, whose launch then takes far longer.
    ``jax.jit`` does so only if they have effects, and so do we.
    """
    executable: Any = compiled._executable
    if not executable.unsafe_call.ordered_effects:
        executable.unsafe_call.has_host_callbacks = False
    return executable.create_cpp_call(compiled._params) or compiled


@functools.cache
def inline_cpu() -> Sharding:
    """Return the sharding of a CPU device that computes on the caller's thread.

    JAX's own hands all but trivial programs to another thread, which costs ten microseconds and
    gains nothing if the caller waits. The only public switch is global.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    with jax.core.eval_context():
        return jax.device_put(0, client.devices()[0]).sharding


def new_cpu(threads: int) -> Sharding:
    """Like `inline_cpu`, for a new device that has so many threads for its large operations.

    XLA takes the size of a client's pool of threads from the environment alone.
    """
    jax.devices()  # JAX's own client must not start under that setting.
    with _environment:
        os.putenv("PJRT_NPROC", str(threads))  # Unlike ``os.environ``, Python does not show it.
        try:
            return inline_cpu.__wrapped__()
        finally:
            if "PJRT_NPROC" in os.environ:
                os.putenv("PJRT_NPROC", os.environ["PJRT_NPROC"])
            else:
                os.unsetenv("PJRT_NPROC")


def beyond_text(lowered: Any) -> tuple[list[jax.Device], list[jax.Array], object] | None:
    """Return what a lowered function holds besides its text, or None if that is Python code.

    That is its devices, the constants that it takes as arguments, and all else that decides its
    code: which arguments it reads, their placement, and XLA's options.
    """
    lowering, options = lowered._lowering, lowered._lowering.compile_args
    if options["host_callbacks"]:
        return None
    arguments = sorted(options["kept_var_idx"]), options["committed"], options["in_shardings"]
    rest = *arguments, options["out_shardings"], lowering._compiler_options_kvs
    return list(lowering._device_list), list(lowering.const_args), rest


def with_types_of(lowered: Any, loaded: Any) -> Compiled:
    """Return the stored executable of a lowered function, with the types that it has here.

    Those that were pickled with it are not equal to them: JAX compares the default layout, and the
    functions in a key's dtype, by identity. Every result would carry such a type.
    """
    own = lowered._lowering.compile_args
    executable = dataclasses.replace(
        loaded._executable._unloaded_executable,
        input_avals=own["global_in_avals"],
        output_avals=own["global_out_avals"],
        all_args_info=own["all_args_info"],
    )
    constants = lowered._lowering.const_args
    return Compiled(executable.load(), constants, lowered.args_info, lowered.out_tree)


def with_fresh_types(loaded: Any) -> Compiled:
    """As `with_types_of`, for arrays of NumPy's dtypes on one device, which need no lowering."""

    def fresh(types: list[Any]) -> list[jax.core.ShapedArray]:
        return [jax.core.ShapedArray(x.shape, np.dtype(x.dtype), x.weak_type) for x in types]

    old = loaded._executable._unloaded_executable
    executable = dataclasses.replace(
        old,
        input_avals=fresh(old.input_avals),
        output_avals=fresh(old.output_avals),
        all_args_info=old.all_args_info._replace(in_avals=fresh(old.all_args_info.in_avals)),
    )
    constants = loaded._params.const_args
    return Compiled(executable.load(), constants, loaded.args_info, loaded.out_tree)


def fix_precision_of_callbacks(lowered: Any) -> None:
    """Make the callbacks in a lowered function run with the precision that this thread has.

    XLA may call one on a thread of its own, where JAX would cut its values to 32 bits.
    """
    precision, options = jax.enable_x64.value, lowered._lowering.compile_args

    def call(callback: Callable[..., object], *args: object, **kwargs: object) -> object:
        with jax.enable_x64(precision):
            return callback(*args, **kwargs)

    options["host_callbacks"] = [  # On a TPU they are not Python's functions.
        functools.partial(call, f) if callable(f) else f for f in options["host_callbacks"]
    ]


def jax_cache_is_open() -> bool:
    """Whether a compilation may have come from JAX's cache, which outlives its setting."""
    return compilation_cache._cache is not None


def kept_out_of_jax_cache() -> AbstractContextManager[None]:
    """Keep what this thread compiles from being written to JAX's cache.

    An executable that JAX has loaded from there loses its kernels if it is serialized again.
    """
    return config.persistent_cache_min_compile_time_secs(math.inf)


def thread_settings() -> Callable[[], None]:
    """Return a function that gives a new thread the options that this one has set for itself.

    Such are ``jax.enable_x64`` and ``jax.default_device`` in a ``with``. JAX has no public list.
    """
    own = [(option, option.get_local()) for option in config.config_states.values()]

    def adopt() -> None:
        for option, value in own:
            option.set_local(value)

    return adopt


def bind_lapack() -> None:
    """Make LAPACK's kernels callable, which before JAX 0.12.2 only the lowering of one does."""
    linalg.initialize_lapack()


class GuardRecorder(Protocol):
    """Decides Python's comparisons of symbolic sizes, and records what a trace thus assumes."""

    def is_negative(self, size: Dim) -> bool: ...

    def assume_nonzero(self, size: Dim) -> None: ...


class _GuardedBounds(dict[Dim, object]):
    """Replaces a ``SymbolicScope``'s cache of bounds, which JAX reads for each ``<`` or ``max``."""

    recorder: GuardRecorder | None = None

    def get(self, size: Dim, default: object = None) -> object:
        if self.recorder is None:
            return -math.inf, math.inf, shape_poly.BoundsPrecision.BEST
        bounds = (-math.inf, -1) if self.recorder.is_negative(size) else (0, math.inf)
        return *bounds, shape_poly.BoundsPrecision.BEST


@functools.cache
def _report_equality() -> None:
    """Patch ``==`` and ``bool`` of symbolic sizes to tell their `GuardRecorder`, if they have one.

    JAX silently takes different formulas for unequal, and every formula for true. The patch
    changes none of those answers.
    """
    symbolic: Any = shape_poly._DimExpr
    is_equal = symbolic.__eq__
    # JAX's table of shapes compares those whose hashes collide, by chance, and relies on nothing.
    interning = getattr(jax.core.ShapedArray.__new__, "__code__", None)

    def reporting(self: shape_poly._DimExpr, other: object) -> bool:
        answer = is_equal(self, other)
        recorder = None if answer else getattr(self.scope._bounds_cache, "recorder", None)
        if recorder and sys._getframe(1).f_code is not interning:
            if isinstance(other, float | np.floating) and float(other).is_integer():
                other = int(other)
            is_integer = isinstance(other, int | np.integer | np.ndarray) and np.ndim(other) == 0
            if is_integer or getattr(other, "scope", None) is self.scope:
                if isinstance(gap := self - other, symbolic):
                    recorder.assume_nonzero(gap)
        return answer

    symbolic.__eq__ = reporting
    symbolic.__bool__ = lambda self: not reporting(self, 0)


@contextmanager
def symbolic_sizes(names: Sequence[str], recorder: GuardRecorder) -> Iterator[Sequence[Dim]]:
    """Yield symbolic sizes, of any sign, whose comparisons go to `recorder` inside the block.

    JAX's own refuse each ``<`` that does not hold for all sizes, and may be wrong about ``==``.
    """
    _report_equality()
    scope = jax.export.SymbolicScope()
    sizes = jax.export.symbolic_shape(", ".join(names), scope=scope)
    bounds: Any = _GuardedBounds()
    bounds.recorder = recorder
    scope._bounds_cache = bounds
    try:
        yield sizes
    finally:
        bounds.recorder = None


def expansion(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Return the jaxpr that a high-level primitive, such as JAX 0.12's ``nonzero``, stands for."""
    if equation.primitive.name != "call_hi_primitive":
        return None
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(operand.aval for operand in equation.invars))


def on_checkify(
    primitive: Primitive, check: Callable[..., tuple[jax.Array, object, jax.Array]]
) -> None:
    """Make ``checkify`` treat a primitive of ours, which returns True, as a ``checkify.check``.

    `check` gets its operands and parameters. It returns whether it has failed, an object whose
    ``format`` makes the message, and an array to call that with. The public ``debug_check`` is an
    effect, with which a plain ``jax.jit`` loses its quick dispatch and cannot be exported.
    """

    def rule(*arguments: Any, **parameters: object) -> tuple[checkify.Error, np.bool_]:
        # JAX 0.12 passes a context before the error so far.
        start = 1 + next(i for i, x in enumerate(arguments) if isinstance(x, checkify.Error))
        before, (enabled, *operands) = arguments[:start], arguments[start:]
        if checkify.FailedCheckError not in enabled:
            return before[-1], np.True_
        failed, message, shown = check(*operands, **parameters)
        error = checkify.FailedCheckError(checkify.get_traceback(), message, shown)
        add: Any = checkify.assert_func
        return add(*before, failed, error), np.True_

    checkify.error_checks[primitive] = rule


def scan_counts(parameters: dict[str, Any]) -> tuple[int, int]:
    """Return how many operands of a ``scan`` are constants, and how many are carried."""
    if "num_carry" in parameters:  # As in JAX 0.10.
        return parameters["num_consts"], parameters["num_carry"]
    constants, carried, _ = parameters["ft_in"].unpack()
    return len(constants), len(carried)


def with_weakness(x: jax.Array, weak_type: bool) -> jax.Array:
    """Return `x` with its ``weak_type`` set, which no public function does."""
    if x.weak_type == weak_type:
        return x
    options = {"new_dtype": x.dtype, "weak_type": weak_type, "sharding": None}
    return jax.lax.convert_element_type_p.bind(x, **options)


def placed_like(x: jax.Array, value: np.ndarray) -> jax.Array:
    """Return `value` on the one device of `x`, which shares its memory if it can.

    ``jax.device_put`` takes several times as long as a small call does.
    """
    layout = jax.core.ShapedArray(value.shape, value.dtype, weak_type=x.weak_type)
    return pxla.batched_device_put(layout, x.sharding, [value], [*x.devices()], x.committed)


def has_numpy_form(x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Whether NumPy can view such an array, as it cannot JAX's random keys."""
    return isinstance(x.dtype, np.dtype)


def moved(x: jax.Array, sharding: Sharding, committed: bool) -> jax.Array:
    """Return an array of one CPU device on another, with the same memory. See `placed_like`."""
    if not has_numpy_form(x):
        data = moved(jax.random.key_data(x), sharding, committed)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    layout = _layout(x.shape, x.dtype, weak_type=x.weak_type)
    view, devices = np.asarray(x), [*sharding.device_set]
    return pxla.batched_device_put(layout, sharding, [view], devices, committed)


_layout = functools.lru_cache(1024)(jax.core.ShapedArray)
