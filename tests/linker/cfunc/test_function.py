"""A C function around running XLA loops, called from several threads."""

import ctypes
import itertools
import mmap
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxlinker.linker import cfunc
from jaxlinker.linker.cache.jax_cache import restoring_jax_cache
from jaxlinker.linker.cfunc import BROKEN, CLOSED, CFunction, function, loop
from jaxlinker.linker.compile import process

pytest.importorskip("llvmlite")
both_ways = pytest.mark.parametrize("switches", sorted({False, cfunc.CAN_SWITCH_STACKS}))

MATRIX = np.random.default_rng(0).normal(size=(200, 200))
DENSITIES = {
    "small": lambda x: -(x**4).sum(),
    # XLA may hand a large sort to its pool of threads, here only at some points.
    "pooled": lambda x: jax.lax.cond(
        x[0] > 0, lambda: (jnp.sort(MATRIX * x[1]) * MATRIX).sum(), x.sum
    ),
    "lapack": lambda x: jnp.linalg.cholesky(MATRIX[:9] @ MATRIX[:9].T + x @ x * np.eye(9)).sum(),
}


def compiled(density, status=lambda x: 0):
    def evaluate(x):
        value, gradient = jax.value_and_grad(density)(x)
        return gradient, value, jnp.int64(status(x))

    with jax.enable_x64(True):
        return cfunc.compile_loop(cfunc.lower_loop(evaluate, np.ones(3), []))


def start(density, switches=True, **options):
    return closing(CFunction(compiled(density, **options), -np.ones(3), [], 2, switches))


def call(running, point):
    point, value, gradient = np.array(point, "float64"), np.zeros(1), np.zeros(3)
    addresses = point.ctypes.data, 3, gradient.ctypes.data, value.ctypes.data
    return cfunc.SIGNATURE(running.address)(running.context, *addresses), value[0], gradient


@both_ways
@pytest.mark.parametrize("name", DENSITIES)
def test_more_callers_than_workers(name, switches):
    points = np.random.default_rng(1).normal(size=(12, 3))
    with start(DENSITIES[name], switches) as running, ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda point: call(running, point), points))
        assert [worker.switching for worker in running._supervisor.workers] == [switches] * 2
    assert not threads_of_workers()
    with jax.enable_x64(True):
        reference = jax.jit(jax.value_and_grad(DENSITIES[name]))
        for point, (status, *answer) in zip(points, answers):
            assert status == 0
            np.testing.assert_allclose(np.hstack(answer), np.hstack(reference(point)), rtol=1e-10)


def test_statuses():
    with start(lambda x: jnp.sqrt(x).sum(), status=lambda x: 7 * (x[0] > 9)) as running:
        assert call(running, [1, 4, 9])[:2] == (0, 6)
        assert np.float64(1e-310) * 0.5 > 0  # XLA's flushing of subnormal numbers stays inside.
        assert call(running, [16, 1, 4])[:2] == (7, 7)
    assert call(running, [1, 2, 3])[0] == CLOSED


def test_a_loop_runs_again_with_jaxs_cache_on(tmp_path):
    with restoring_jax_cache():
        jax.config.update("jax_compilation_cache_dir", str(tmp_path))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        reset_cache()
        for _ in range(2):
            with start(DENSITIES["small"]) as running:
                assert call(running, [1, 2, 0])[:2] == (0, -17)


def test_a_process_that_lowers_nothing_can_call_lapack(tmp_path):
    (tmp_path / "code").write_bytes(pickle.dumps(compiled(DENSITIES["lapack"])))
    script = """if True:
        import pickle, sys, numpy as np
        from jaxlinker.linker.cfunc import CFunction
        running = CFunction(pickle.load(open(sys.argv[1], "rb")), np.ones(3), [], 1)
        running.close()
        assert running.error is None
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "code"], check=True, timeout=120)


_WORDS = ctypes.POINTER(ctypes.c_uint64)
_HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_MESSAGE = ctypes.create_string_buffer(b"the solver gave up")


def _words_at(address, *path):
    for position in path:
        address = ctypes.cast(address, _WORDS)[position]
    return ctypes.cast(address, _WORDS)


def _xla(api, number, *words):
    """Call a function of xla/ffi/api/c_api.h. Return its result, and its first argument."""
    arguments = (ctypes.c_uint64 * (2 + len(words)))(8 * (2 + len(words)), 0, *words)
    return _HANDLER(_words_at(api)[6 + number])(ctypes.addressof(arguments)), arguments[2]


@_HANDLER
def _finish(task):
    _xla(_words_at(task)[0], 14, _words_at(task)[1])  # Future_SetAvailable


_inputs, _tasks = [], []


@_HANDLER
def _solver(address):
    """A native kernel that fails above 9, and below -9 ends in a task of XLA's pool."""
    frame = _words_at(address)
    if frame[1]:  # XLA asks for the version of the interface.
        version = _words_at(address, 1, 3)
        version[1], version[2], version[3] = 24, 0, 1 << 32
        return None
    api, x = frame[2], ctypes.c_double.from_address(_words_at(address, 9, 0)[3]).value
    _inputs.append(x)
    if x < -9:
        frame[21] = _xla(api, 13, 0)[1]  # Future_Create
        _tasks.append(task := (ctypes.c_uint64 * 2)(api, frame[21]))
        finish = ctypes.cast(_finish, ctypes.c_void_p).value
        _xla(api, 11, frame[3], finish, ctypes.addressof(task))  # ThreadPool_Schedule
    return _xla(api, 0, ctypes.addressof(_MESSAGE), 13)[0] if x > 9 else None  # Error_Create


jax.ffi.register_ffi_target("test_solver", jax.ffi.pycapsule(_solver), platform="cpu")


def solving(density, shift=0):
    def checked(x):
        value = density(x)
        argument = jax.lax.stop_gradient(x[0] + shift + 1e-300 * value)
        jax.ffi.ffi_call("test_solver", (), has_side_effect=True)(argument)
        return value

    return checked


def threads_of_workers():
    return [thread for thread in threading.enumerate() if thread.name == "jaxlinker"]


@both_ways
@pytest.mark.parametrize("name", ["small", "pooled"])
def test_an_error_in_xla_breaks_the_function(name, switches):
    points = [[1, 2, 3]] * 4 + [[10, 2, 3]] * 4 + [[1, 2, 3]] * 4
    with start(solving(DENSITIES[name]), switches) as running, ThreadPoolExecutor(3) as threads:
        assert call(running, [1, 2, 3])[0] == 0 and running.error is None
        assert BROKEN in threads.map(lambda point: call(running, point)[0], points)
    assert "the solver gave up" in str(running.error) and not threads_of_workers()
    with start(DENSITIES["small"]) as running:  # On the same devices.
        assert call(running, [1, 2, 0])[:2] == (0, -17)


@both_ways
def test_work_that_xla_hands_to_its_pool(switches):
    _tasks.clear()
    points = np.random.default_rng(2).normal(-9, size=(300, 3))
    with start(solving(DENSITIES["small"]), switches) as running, ThreadPoolExecutor(3) as threads:
        statuses, _, gradients = zip(*threads.map(lambda point: call(running, point), points))
    assert set(statuses) == {0} and len(_tasks) > 100
    np.testing.assert_allclose(gradients, -4 * points**3)


def test_an_error_at_the_first_input():
    with start(solving(DENSITIES["small"], shift=20)) as running:
        # XLA may put the kernel after the exchange, in the same iteration.
        assert call(running, [-1, -1, -1])[0] == BROKEN
    assert "the solver gave up" in str(running.error) and not threads_of_workers()


@both_ways
def test_starting_a_worker_evaluates_the_first_input_a_few_times(switches):
    code = compiled(solving(DENSITIES["small"]))
    for _ in range(20):
        _inputs.clear()
        CFunction(code, np.ones(3), [], 1, switches).close()
        assert 1 <= len(_inputs) <= 4


@both_ways
@pytest.mark.parametrize("rounds", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_stress(switches, rounds):
    """Callers outnumber workers, signals arrive, XLA queues work, and `close` comes at any time."""
    code, rng = compiled(solving(DENSITIES["small"])), np.random.default_rng(3)
    answered = 0

    def keep_calling(running, seed):
        points = np.random.default_rng(seed)
        for count in itertools.count():
            point = points.uniform(-10, 9, 3)
            status, value, gradient = call(running, point)
            if status == CLOSED:
                return count
            found = [status, value, *gradient]
            np.testing.assert_allclose(found, [0, -(point**4).sum(), *(-4 * point**3)], 1e-12)

    handler = signal.signal(signal.SIGUSR1, lambda *args: None)
    try:
        with ThreadPoolExecutor(5, "caller") as threads:
            for seeds in rng.integers(2**32, size=(rounds, 5)):
                with closing(CFunction(code, np.ones(3), [], 2, switches)) as running:
                    callers = [threads.submit(keep_calling, running, seed) for seed in seeds]
                    for _ in range(rng.integers(1, 20)):
                        time.sleep(0.002)
                        for thread in threading.enumerate():
                            if thread.name.startswith("caller"):
                                signal.pthread_kill(thread.ident, signal.SIGUSR1)
                answered += sum(caller.result() for caller in callers)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert answered > rounds and not threads_of_workers()


def test_an_interrupt_at_any_line_leaves_nothing_running():
    code, tracer = compiled(DENSITIES["small"]), sys.gettrace()
    for moment in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, argument):
            ours = frame.f_code.co_filename == function.__file__
            if event == "line" and next(lines) == moment:  # noqa: B023
                raise KeyboardInterrupt
            return interrupt if ours else None

        sys.settrace(interrupt)
        try:
            running = CFunction(code, np.ones(3), [], 2)
            answer = call(running, [1, 2, 0])
            running.close()
        except KeyboardInterrupt:
            running = None
        finally:
            sys.settrace(tracer)
        for thread in threading.enumerate():
            if thread.name.startswith("jaxlinker"):
                thread.join(30)
        assert not threads_of_workers()
        if running is not None:
            break
    assert moment > 10 and answer[:2] == (0, -17)


def test_a_thread_that_cannot_start(monkeypatch):
    code, begin = compiled(DENSITIES["small"]), threading.Thread.start
    for allowed in range(3):
        outcomes = iter([begin] * allowed)

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(threading.Thread, "start", lambda t: next(outcomes, refuse)(t))  # noqa: B023
        with pytest.raises(RuntimeError, match="can't start"):
            CFunction(code, np.ones(3), [], 2)
        assert not threads_of_workers()


def test_a_short_address_space_gives_fewer_workers_or_an_error(monkeypatch):
    code = compiled(DENSITIES["small"])
    monkeypatch.setattr(loop, "_idle_devices", {})
    for module in (function, process):
        monkeypatch.setattr(module, "spare_threads", lambda: 6)
    with closing(CFunction(code, np.ones(3), [], 4)) as running:
        assert len(running._supervisor.workers) == 1 and call(running, [1, 2, 0])[:2] == (0, -17)
        monkeypatch.setattr(process, "spare_threads", lambda: 1)
        with pytest.raises(MemoryError, match="ulimit -v"):
            CFunction(code, np.ones(3), [], 4)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_the_room_under_a_cap():
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 44, before[1]))
    try:
        spare, taken = process.spare_threads(), mmap.mmap(-1, 100 * process._THREAD_BYTES, prot=0)
        with taken:
            assert spare - process.spare_threads() == pytest.approx(100, abs=5)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
