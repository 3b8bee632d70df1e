"""What ``nutpie.compile_pymc_model`` returns for jaxlinker, and ``nutpie.sample`` takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nutpie.sample import CompiledModel as NutpieModel

from jaxlinker.pytensor import upstream
from jaxlinker.pytensor.sampling.model import SampledModel
from jaxlinker.pytensor.sampling.run import Run


@dataclass(frozen=True)
class CompiledModel(upstream.NutpieSampling, NutpieModel):
    sampled: SampledModel
    labels: dict[str, Any]

    @classmethod
    def of(cls, sampled: SampledModel) -> CompiledModel:
        model = sampled.model
        transformed = [
            model.rvs_to_values[v].name for v in model.free_RVs if model.rvs_to_transforms.get(v)
        ]
        dims, coords = upstream.nutpie_labels(model, sampled.shapes, transformed)
        return cls(dims, sampled, coords, reparameterized_names=transformed)

    @property
    def n_dim(self) -> int:
        return self.sampled.setting.start.size

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.sampled.shapes

    @property
    def coords(self) -> dict[str, Any]:
        return self.labels

    def with_data(self, **updates: Any) -> CompiledModel:
        """Return the model with other values of some `pm.Data`."""
        return self.of(self.sampled.with_data(updates))

    def start(self, settings: dict[str, Any], cores: int) -> Run:
        if settings.get("adaptation") == "flow":
            raise NotImplementedError(
                "Adaptation by a normalizing flow needs nutpie's JAX backend: use pm.sample, or "
                "call jaxlinker.pytensor.install() and compile with backend='jax'."
            )
        return self.sampled.run(cores)
