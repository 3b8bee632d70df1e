"""Every patch of PyMC, nutpie, pymc-extras and Bambi.

Each is made when its module is imported, before or after this one. If a name is gone, that import
raises. A replacement gets the original function first, and only calls that unless the call
concerns a mode with jaxlinker's linker. Its docstring gives the reason for the patch.
"""

from __future__ import annotations

import abc
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import NamedTuple

import wrapt
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.jax.linker import JAXLinker

from jaxlinker.pymc import fit
from jaxlinker.pytensor import upstream as _patched_first  # noqa: F401
from jaxlinker.pytensor.linker import JaxlinkerLinker


class Patch(NamedTuple):
    """Replaces `target`, an attribute below a module, by `replacement`, a function of this package.

    A function that others may have imported by name already is changed `in_place`.
    """

    target: str
    replacement: str
    in_place: bool = False


PATCHES = {
    "pymc": [
        # These two set the `Fit` that the others act on.
        Patch("sampling.mcmc.sample", "calls:sample", True),
        Patch("smc.sampling.sample_smc", "calls:sample", True),
        Patch("sampling.mcmc._sample_external_nuts", "calls:sample_externally"),
        Patch(
            "sampling.parallel._initialize_multiprocessing_context",
            "engines.workers:context",
            True,
        ),
        Patch("sampling.forward.sample_posterior_predictive", "draws.calls:predict", True),
        Patch("sampling.forward.get_vars_in_point_list", "draws.calls:note_trace"),
        Patch("sampling.forward.point_wrapper", "draws.calls:read_ahead"),
        Patch("sampling.forward.sample_prior_predictive", "draws.calls:sample_prior", True),
        Patch("sampling.forward.compile_forward_sampling_function", "draws.calls:note_forward"),
        Patch("sampling.forward.draw", "draws.calls:draw", True),
        Patch("sampling.forward.compile", "draws.calls:note_function"),
        Patch("backends.arviz.apply_function_over_dataset", "draws.calls:over_dataset", True),
        Patch("backends.arviz.dataset_to_point_list", "draws.calls:note_points"),
        Patch("sampling.mcmc.assign_step_methods", "engines.steps:assign_steps"),
        Patch("Model.check_start_vals", "engines.steps:check_start"),
        Patch("sampling.mcmc.init_nuts", "engines.steps:run_steps"),
        Patch("sampling.mcmc._sample_many", "engines.steps:run_steps"),
        Patch("sampling.mcmc._mp_sample", "engines.steps:run_steps_in_parallel"),
        Patch("sampling.mcmc._sample_population", "engines.chains:sample_population"),
        Patch("smc.sampling.ParallelSMCSampler", "engines.chains:smc_sampler"),
        Patch("backends.base.BaseTrace.__init__", "engines.steps:start_trace"),
        Patch("sampling.population._iter_population", "engines.steps:iterate_population"),
        Patch("smc.kernels.SMC_KERNEL.__init__", "engines.steps:start_smc"),
        Patch("smc.sampling._build_trace_from_kernel_state", "engines.steps:finish_smc_chain"),
        Patch(
            "variational.opvi.ObjectiveFunction.step_function", "engines.variational:compile_step"
        ),
        Patch("variational.Inference._iterate_with_loss", "engines.variational:iterate"),
    ],
    "pymc.sampling.jax": [
        Patch("sample_jax_nuts", "calls:sample_with_jax", True),
        Patch("get_jaxified_graph", "calls:jaxified_graph", True),
        Patch("_replace_shared_variables", "calls:freeze_data"),
        Patch("get_jaxified_logp", "engines.jax_nuts:jaxified_logp"),
        Patch("_get_batched_jittered_initial_points", "engines.jax_nuts:widen_starts"),
        Patch("_sample_numpyro_nuts", "engines.jax_nuts:run_numpyro"),
        Patch("_sample_blackjax_nuts", "engines.jax_nuts:run_blackjax"),
        Patch("_postprocess_samples", "engines.jax_nuts:map_over_draws"),
    ],
    "nutpie.compile_pymc": [Patch("compile_pymc_model", "calls:compile_for_nutpie", True)],
    "nutpie.sample": [
        Patch("sample", "calls:sample_with_nutpie", True),
        Patch("_BackgroundSampler.__init__", "engines.nutpie.audit:start_sampler"),
        Patch("_BackgroundSampler._extract", "engines.nutpie.compiled:label_trace"),
    ],
    "pymc_extras.inference.laplace_approx.scipy_interface": [
        Patch("scipy_optimize_funcs_from_loss", "calls:compile_objective", True)
    ],
    "pymc_extras.inference.pathfinder.multipath": [
        Patch("make_generator", "engines.chains:pathfinder_paths")
    ],
    "bambi": [Patch("Model.fit", "calls:fit_with_bambi")],
}
# The private names that engines/upstream.py uses.
REQUIRED = {
    "nutpie.compile_pymc": ["_prepare_dims_and_coords"],
    "nutpie.sample": ["_lib.PyMcModel", "_lib.PySampler.from_pymc", "CompiledModel._make_sampler"],
}


def _call(
    replacement: str, original: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Import the replacement only now: a patch is made while PyMC may be half imported."""
    if "pymc" not in sys.modules:  # nutpie also samples Stan's models.
        return original(*args, **kwargs)
    return pkgutil.resolve_name(f"jaxlinker.pymc.{replacement}")(original, *args, **kwargs)


def _forward(*args: object, _patched: Callable[..., object], **kwargs: object) -> object:
    return _patched(*args, **kwargs)


def _apply(patch: Patch, module: ModuleType) -> None:
    path, _, name = patch.target.rpartition(".")
    owner = operator.attrgetter(path)(module) if path else module
    target = getattr(owner, name)
    if patch.in_place:
        original = FunctionType(target.__code__, target.__globals__, name, target.__defaults__)
        original.__kwdefaults__ = target.__kwdefaults__
        target.__code__, target.__wrapped__ = _forward.__code__, original
        target.__kwdefaults__ = {"_patched": functools.partial(_call, patch.replacement, original)}
        return

    @functools.wraps(target)
    def patched(*args: object, **kwargs: object) -> object:
        return _call(patch.replacement, target, *args, **kwargs)

    setattr(owner, name, patched)


def _patch_module(module: ModuleType) -> None:
    for name in REQUIRED.get(module.__name__, ()):
        operator.attrgetter(name)(module)
    for patch in PATCHES[module.__name__]:
        _apply(patch, module)


for _name in PATCHES:
    wrapt.register_post_import_hook(_patch_module, _name)


class _StockLinker(abc.ABC):  # noqa: B024
    """Stands for `JAXLinker` in SMC, which refuses to reseed one. Ours can be reseeded."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return issubclass(other, JAXLinker) and not issubclass(other, JaxlinkerLinker)


@wrapt.when_imported("pymc.smc.kernels")
def _allow_reseeding(kernels: ModuleType) -> None:
    assert kernels.JAXLinker is JAXLinker
    vars(kernels)["JAXLinker"] = _StockLinker


_usual_optimizer = vars(Mode)["optimizer"]


def _optimizer(mode: Mode) -> GraphRewriter:
    """Leave our tunings out of all that PyMC compiles for a fit that has failed its audit."""
    current = fit.current.get()
    if current is not None and not current.tuned and isinstance(mode.linker, JaxlinkerLinker):
        mode = mode.excluding("jaxlinker_tuning")
    return _usual_optimizer.__get__(mode)


Mode.optimizer = property(_optimizer)  # type: ignore[assignment, method-assign]
