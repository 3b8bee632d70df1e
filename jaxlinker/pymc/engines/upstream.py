"""The private names of nutpie and PyMC that the engines use, each with the reason."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import spawn
from typing import Any, Protocol

import numpy as np
import pymc as pm
import pytensor
from pymc.step_methods.compound import BlockedStep


def step_function(method: BlockedStep) -> object:
    """Return the PyTensor function by which one of PyMC's step methods knows the log density."""
    if not type(method).__module__.startswith("pymc."):
        return None
    if hasattr(method, "_logp_dlogp_func"):
        return getattr(method._logp_dlogp_func, "_pytensor_function", None)
    if hasattr(method, "fs"):
        return method.fs[0].f
    return getattr(method, "delta_logp", None) or getattr(method, "logp", None)


class _NameWithoutMain(str):
    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)


def without_main(name: str) -> str:
    """Return a name for a spawned process, with which it does not import the main module.

    `multiprocessing` has no option for that, and tells the function that decides only the name.
    """
    _patch_preparation()
    return _NameWithoutMain(name)


@functools.cache
def _patch_preparation() -> None:
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        if isinstance(name, _NameWithoutMain):
            return {key: x for key, x in data.items() if not key.startswith("init_main_from_")}
        return data

    spawn.get_preparation_data = get_preparation_data


def nutpie_labels(
    model: pm.Model, shapes: dict[str, tuple[int, ...]], transformed: list[str]
) -> tuple[dict[str, tuple[str, ...]], dict[str, Sequence[object]]]:
    """Return the dims and coords that nutpie gives a trace, so that ours are the same."""
    from nutpie.compile_pymc import _prepare_dims_and_coords

    with pytensor.config.change_flags(mode="FAST_COMPILE"):  # It evaluates the lengths of dims.
        return _prepare_dims_and_coords(model, (shapes, shapes, shapes.values()), transformed)


class NativeFunction(Protocol):
    """A C function, and the pointer that nutpie passes to it last."""

    address: int
    user_data: int


def nutpie_model(
    logp: NativeFunction,
    expand: NativeFunction,
    start: Callable[[int], np.ndarray],
    n_dim: int,
    shapes: Mapping[str, tuple[int, ...]],
    dims: Mapping[str, tuple[str, ...]],
    coords: Mapping[str, Sequence[object]],
) -> object:
    """Wrap C functions for nutpie, which takes them in public only from its own Numba backend."""
    from nutpie import _lib

    sizes = {name: len(values) for name, values in coords.items()}
    dtypes = ["float64"] * len(shapes)
    variables = _lib.PyVariable.new_variables(
        [*shapes], dtypes, [*shapes.values()], sizes, {**dims}
    )
    n_stored = sum(map(math.prod, shapes.values()))
    return _lib.PyMcModel(
        _lib.LogpFunc(logp.address, logp.user_data, logp),
        _lib.ExpandFunc(n_dim, n_stored, expand.address, expand.user_data, expand),
        variables,
        n_dim,
        sizes,
        dict(coords),
        start,
        None,
    )


def nutpie_sampler(model: object, cores: int, seed: int, early: float, **options: object) -> Any:
    """Start NUTS on a `nutpie_model`, with no progress bar and no conversion to xarray.

    The `early` share of tuning forgets older draws quickly, and the rest tunes only the step size.
    ``nutpie.sample`` has no option for that.
    """
    from nutpie import _lib

    settings = _lib.PyNutsSettings.Diag(seed)
    settings.update(options)
    nested = settings.as_dict()["settings"]
    nested["adapt_options"] |= {"early_window": early, "step_size_window": 1 - early}
    settings.update_settings(nested)
    quiet = _lib.ProgressType.none(), None, 100
    return _lib.PySampler.from_pymc(settings, cores, model, *quiet, _lib.PyStorage.arrow())


# Starts nutpie's sampler on a `nutpie_model`, with so many threads and some settings changed.
Launch = Callable[[object, int, Mapping[str, float]], object]


class OwnSampler:
    """A base for nutpie's `CompiledModel`, which has no public way to bring its own sampler."""

    def start(self, settings: Mapping[str, Any], cores: int, launch: Launch) -> object:
        """Return a running sampler."""
        raise NotImplementedError

    def _make_sampler(self, settings: Any, init_mean: object, cores: int, *rest: object) -> object:
        from nutpie import _lib

        def launch(model: object, threads: int, changes: Mapping[str, float]) -> object:
            settings.update(dict(changes))
            return _lib.PySampler.from_pymc(settings, threads, model, *rest)

        return self.start(settings.as_dict(), cores, launch)


def sampler_of(background: Any) -> object:
    """Return what `OwnSampler.start` has returned, or a wrapper of it."""
    return background._sampler


def wrap_sampler(background: Any, wrap: Callable[[Any], object]) -> None:
    """Wrap the sampler inside nutpie's own, which alone shows unconstrained draws as it runs."""
    background._sampler = wrap(background._sampler)
