"""A long compilation says what it is, and Ctrl-C does not wait for it."""

import _thread
import logging
import platform
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.linker.compile import waiting

PATIENCE = 60


def doubling():
    x = jl.tensor("prices", "float64", (None,))
    total = (2 * x).sum()
    total.name = "total"
    return jl.function([x], total)


def before_compiling(monkeypatch, action):
    original = jax.stages.Lowered.compile

    def compile_later(lowered):
        action()
        return original(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_later)


def test_a_long_compilation_names_its_graph_and_its_caller(monkeypatch, caplog):
    said, f = threading.Event(), doubling()
    monkeypatch.setattr(waiting, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("jaxlinker"), "filters", [lambda _: said.set() or True])
    timers = set(threading.enumerate())
    before_compiling(monkeypatch, lambda: said.wait(PATIENCE))
    assert float(f(np.ones(3))) == 6
    for thread in set(threading.enumerate()) - timers:
        if isinstance(thread, threading.Timer):
            thread.join()
    for part in ("total = ", "prices: float64[3]", __file__, "f(np.ones(3))"):
        assert part in caplog.text


def test_a_finished_compilation_says_nothing(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "NOTICE_SECONDS", 3600)
    doubling()(np.ones(3))
    for timer in [t for t in threading.enumerate() if isinstance(t, threading.Timer)]:
        timer.join(PATIENCE)
        assert not timer.is_alive()
    assert not caplog.text


def test_ctrl_c_returns_before_xla_and_the_function_still_works(monkeypatch):
    released, returned, f = threading.Event(), threading.Event(), doubling()

    def interrupt():
        _thread.interrupt_main()
        released.wait(PATIENCE)
        returned.set()

    monkeypatch.setattr(waiting, "_was_interrupted", False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_compiling(patch, interrupt)
        f(np.ones(3))
    assert not returned.is_set()
    released.set()
    assert float(f(np.ones(3))) == 6


def test_the_compiling_thread_has_the_callers_settings():
    def settings():
        return jax.enable_x64.value, jax.default_device.value, threading.get_ident()

    with jax.enable_x64(True), jax.default_device(jax.devices()[-1]):
        *found, thread = waiting.interruptibly(settings)
    assert found == [True, jax.devices()[-1]] and thread != threading.get_ident()
    assert waiting.interruptibly(settings)[:2] == settings()[:2]


def test_an_error_of_the_compiler_reaches_the_caller(monkeypatch):
    before_compiling(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        doubling()(np.ones(3))


@pytest.mark.parametrize(
    "work, printed",
    [
        (
            "waiting.start(lambda: (threading.main_thread().join(), time.sleep(2), print('done')))",
            "done\n",
        ),
        pytest.param(
            "waiting.interruptibly(lambda: (_thread.interrupt_main(), threading.Event().wait()))",
            "",
            marks=pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs on_exit"),
        ),
    ],
)
def test_the_process_waits_for_a_compilation_unless_it_was_interrupted(work, printed):
    script = f"""
import _thread, contextlib, threading, time
from jaxlinker.linker.compile import waiting
with contextlib.suppress(KeyboardInterrupt):
    {work}
raise SystemExit(3)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=PATIENCE)
    assert (run.returncode, run.stdout.decode()) == (3, printed)
