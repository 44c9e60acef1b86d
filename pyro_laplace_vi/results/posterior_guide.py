"""A fit's final answer in the form of a Pyro guide."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..model.layout import Site
from ..model.program import Program
from ..private_api import without_outer_handlers
from ..pyro_api.guides.base import BaseGuide, outer_shape
from ..seeding import new_seed, seeded


@dataclass(frozen=True, eq=False)
class PosteriorGuide:
    """It serves `Predictive`. Draws have no density, so it cannot be trained or scored."""

    guide: BaseGuide
    model: Callable[..., Any]
    sample: Callable[..., dict[str, Tensor]]
    bank_size: int
    _broadcasts: dict[tuple[Any, ...], bool] = field(default_factory=dict)
    """What `_model_broadcasts` has found, for each set of arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        layout = self.guide.layout
        self.guide.leaves()  # This puts the model's fitted params in the store.
        # The plates around this call give this site their shape, which says how many draws to make.
        prior = dist.Uniform(self.guide.centre().new_zeros(()), 1.0)
        batch = pyro.sample("_posterior_batch", prior, infer={"is_auxiliary": True}).shape
        with without_outer_handlers():
            draws = self._draw(batch.numel(), new_seed()) if batch.numel() > 1 else self._one_draw()
        sites = [*layout.sites.values(), *self._enumerated_sites(draws, args, kwargs)]
        if any(site.frames for site in sites) and not self._model_broadcasts(args, kwargs):
            sites = [replace(site, frames=(), event_dim=len(site.shape)) for site in sites]
        frames = {frame.name: frame for site in sites for frame in site.frames}
        plates = {
            name: pyro.plate(name, frame.full_size, dim=frame.dim) for name, frame in frames.items()
        }
        values = {}
        for site in sites:
            with ExitStack() as stack:
                for frame in site.frames:
                    stack.enter_context(plates[frame.name])
                value = (
                    draws[site.name].to(site.dtype).reshape(outer_shape(batch, site) + site.shape)
                )
                values[site.name] = pyro.sample(
                    site.name, dist.Delta(value, event_dim=site.event_dim)
                )
        return values

    def _model_broadcasts(self, args: Any, kwargs: Any) -> bool:
        """Whether the model takes values with leading dimensions of size 1.

        `Predictive` adds those to the sites of a guide that has plates, which `parallel=True`
        needs. But they break a model that is written for one draw, as with `means[labels]`.
        """
        if self.guide.layout.calls:  # Finding out would cost a simulator's run.
            return True
        program = Program(self.model, args, kwargs)
        if (key := tuple(program.signature)) not in self._broadcasts:
            self._broadcasts[key] = self._runs_on_padded_values(program)
        return self._broadcasts[key]

    def _runs_on_padded_values(self, program: Program) -> bool:
        layout = self.guide.layout
        with without_outer_handlers(), seeded(0):
            values = {name: draws[0] for name, draws in self._draw(1, 0).items()}
            for name, site in layout.sites.items():
                padding = layout.plate_depth - len(site.batch_shape)
                values[name] = values[name].to(site.dtype).reshape((1,) * padding + site.shape)
            try:
                poutine.condition(program, values)()
            except IndexError, RuntimeError, ValueError:
                return False
        return True

    def _draw(self, count: int, seed: int) -> dict[str, Tensor]:
        layout = self.guide.layout
        return self.sample(count, sites=[*layout.sites, *layout.enumerated], seed=seed)

    def _one_draw(self) -> dict[str, Tensor]:
        """Thousands of draws cost little more than one, so a loop takes its draws from a bank."""
        row = int(torch.randint(self.bank_size, ()))
        return {name: values[row, None].clone() for name, values in self._bank.items()}

    @cached_property
    def _bank(self) -> dict[str, Tensor]:
        return self._draw(self.bank_size, 0)

    def _enumerated_sites(self, draws: dict[str, Tensor], args: Any, kwargs: Any) -> list[Site]:
        """Those that have the shape that they were fitted with. The model draws any others."""
        layout = self.guide.layout
        if not layout.enumerated:
            return []
        first = {name: draws[name][0].to(site.dtype) for name, site in layout.sites.items()}
        with without_outer_handlers():
            nodes = (
                poutine.trace(poutine.condition(self.model, first)).get_trace(*args, **kwargs).nodes
            )
        sites = []
        for name in layout.enumerated:
            if name in nodes and (value := nodes[name]["value"]).shape == draws[name].shape[1:]:
                fn, stack = nodes[name]["fn"], nodes[name]["cond_indep_stack"]
                frames = tuple(frame for frame in stack if frame.vectorized)
                sites.append(
                    Site(
                        name,
                        value.shape,
                        value.shape,
                        fn.event_dim,
                        value.dtype,
                        fn.support,
                        frames,
                    )
                )
        return sites
