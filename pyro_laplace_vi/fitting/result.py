"""What `fit` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..gaussian.draws import standard_normal
from ..guides.base import BaseGuide
from ..simulators.ledger import Ledger
from ..target.seeding import seeded
from ..target.target import Target
from ..target.values import site_values
from .history import Step
from .status import Status
from .summary import summarise

if TYPE_CHECKING:
    import pandas as pd

# The most numbers that one call of `sample` returns: 4 GB in float64.
MAX_SAMPLE_NUMBERS = 2**29
# Unless they are named, larger derived sites are left out of a summary.
MAX_SUMMARY_ENTRIES = 1000
DRAWN_AT_ONCE = 2**22


@dataclass(eq=False, repr=False)
class Result:
    """A fitted guide, and how the fit went."""

    guide: BaseGuide
    status: Status
    message: str
    reason: str
    """What `fit` chose to do, and why."""
    history: list[Step]
    _ledger: Ledger
    _target: Target
    _seed: int

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @property
    def num_runs(self) -> int:
        """Simulator runs, failed attempts included, or evaluations of a model without gradients."""
        return self._ledger.num_runs

    @property
    def num_crashes(self) -> int:
        """Failed attempts at inputs that succeeded when retried."""
        return self._ledger.num_crashes

    @property
    def num_failures(self) -> int:
        """Inputs at which every attempt failed."""
        return self._ledger.num_failures

    def sample(
        self,
        num_samples: int = 1000,
        *,
        sites: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> dict[str, Tensor]:
        """Posterior draws of the latent, deterministic and enumerated sites.

        They are shuffled quasi-random points: each follows the guide exactly, and their averages
        have less error than those of independent draws.

        :param sites: Only these sites. A site that depends on a simulator's outputs costs a run
            for each draw, so it is drawn only if it is named here.
        :param seed: By default each call gives new draws, in a sequence fixed by the fit's seed.
        """
        if seed is None:
            seed = self._seed = self._seed + 1
        layout = self.guide.layout
        names = [*layout.sites, *layout.free_derived] if sites is None else sites
        return self._draw(num_samples, names, seed)

    def summary(
        self, num_samples: int = 4096, *, sites: Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """The mean, sd and quantiles of each entry of each site.

        :param sites: By default all latents, and the deterministic sites of up to 1,000 entries.
        """
        layout = self.guide.layout
        if sites is None:
            small = [
                n
                for n, shape in layout.free_derived.items()
                if shape.numel() <= MAX_SUMMARY_ENTRIES
            ]
            sites = [*layout.sites, *(name for name in small if name not in layout.enumerated)]
        return summarise(self._draw(num_samples, sites, 0))

    @torch.no_grad()
    def _draw(self, count: int, names: Sequence[str], seed: int) -> dict[str, Tensor]:
        names = [names] if isinstance(names, str) else list(names)
        self._check_request(count, names)
        target, layout = self._target, self.guide.layout
        like = self.guide.centre()
        draws: dict[str, Tensor] = {}
        with seeded(seed):
            block = max(1, DRAWN_AT_ONCE // layout.dim)
            for start in range(0, count, block):
                z = standard_normal(min(block, count - start), like)
                x = self.guide.draw(z[torch.randperm(len(z))])
                x = target.solved(x) if layout.simulated & set(names) else x
                values = site_values(target.program, layout, x, names, target.plan.work)
                for name, value in values.items():
                    dtype = layout.dtype if value.is_floating_point() else value.dtype
                    if name not in draws:
                        draws[name] = value.new_empty(count, *value.shape[1:], dtype=dtype)
                    draws[name][start : start + block] = value
        return draws

    def _check_request(self, count: int, names: list[str]) -> None:
        layout = self.guide.layout
        shapes = {name: site.shape for name, site in layout.sites.items()} | layout.derived
        if unknown := [name for name in names if name not in shapes]:
            raise ValueError(
                f"The model has no site {unknown[0]!r} to draw. It has {list(shapes)}."
            )
        if count < 1:
            raise ValueError(f"The number of draws must be positive, not {count}.")
        if count * sum(shapes[name].numel() for name in names) > MAX_SAMPLE_NUMBERS:
            largest = max(names, key=lambda name: shapes[name].numel())
            raise ValueError(
                f"{count:,} draws would hold over {MAX_SAMPLE_NUMBERS:,} numbers, most of them at "
                f"site {largest!r}. Ask for fewer draws, or choose sites with sites=[...]."
            )

    def __repr__(self) -> str:
        elbo = f", elbo={self.history[-1].elbo:.6g}" if self.history else ""
        return (
            f"Result(status={self.status.value!r}, guide={type(self.guide).__name__}, "
            f"steps={len(self.history)}{elbo})"
        )
