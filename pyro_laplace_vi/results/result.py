"""What `fit` returns."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import PoorFitWarning, require_positive
from ..fitting.history import Step
from ..fitting.status import Status
from ..gaussian.draws import standard_normal
from ..guides.base import BaseGuide
from ..simulators.ledger import Ledger
from ..target.seeding import seeded
from ..target.values import site_values
from .diagnosis import Diagnosis, judge
from .evidence import Evidence
from .importance import are_reliable, pareto_smoothed, resampled, weigh
from .inference_data import CHAINS, to_inference_data
from .modes import NUM_STARTS, heaviest_other_mode
from .plots import MAX_CORRELATED, plot_fit
from .summary import labels_of, summarise

if TYPE_CHECKING:
    import pandas as pd

# The most numbers that one call returns: 4 GB in float64.
MAX_SAMPLE_NUMBERS = 2**29
# Unless they are named, larger derived sites are left out of a summary.
MAX_SUMMARY_ENTRIES = 1000
# A summary takes fewer draws rather than hold more numbers than this.
MAX_SUMMARY_NUMBERS = 2**25
DRAWN_AT_ONCE = 2**22
# Numbers that the check inside `fit` may compute: for its draws, and for each step toward a mode.
QUICK_WORK = 2**23
QUICK_SEARCH_WORK = 2**19
# The same for a check or a resampling that the user asks for.
THOROUGH_WORK = 2**30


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
    _evidence: Evidence
    _seed: int
    diagnosis: Diagnosis | None = None
    """The latest check. `fit` makes one where that is cheap."""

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
        resample: bool = False,
        seed: int | None = None,
    ) -> dict[str, Tensor]:
        """Posterior draws of the latent, deterministic and enumerated sites.

        They are shuffled quasi-random points: each follows the guide exactly, and their averages
        have less error than those of independent draws.

        :param sites: Only these sites. A site that depends on a simulator's outputs costs a run
            for each draw, so it is drawn only if it is named here.
        :param resample: Correct the draws toward the posterior by Pareto-smoothed importance
            resampling, which recovers skew and tails. Some draws then repeat.
        :param seed: By default each call gives new draws, in a sequence fixed by the fit's seed.
        """
        if seed is None:
            seed = self._seed = self._seed + 1
        layout = self.guide.layout
        names = [*layout.sites, *layout.free_derived] if sites is None else sites
        with seeded(seed):
            return self._draw(num_samples, names, resample)

    def summary(
        self,
        num_samples: int | None = None,
        *,
        sites: Sequence[str] | None = None,
        resample: bool = False,
    ) -> "pd.DataFrame":
        """The mean, sd and quantiles of each entry of each site.

        :param num_samples: By default 4,096, or down to 256 for a very large model.
        :param sites: By default all latents, and the deterministic sites of up to 1,000 entries.
        :param resample: As for `sample`.
        """
        names = self._small_sites() if sites is None else sites
        if num_samples is None:
            num_samples = min(max(MAX_SUMMARY_NUMBERS // self.guide.latent_dim, 256), 4096)
        return summarise(self.sample(num_samples, sites=names, resample=resample, seed=0))

    def diagnose(self, num_draws: int = 4096, *, num_runs: int = 0) -> Diagnosis:
        """Check the guide against the posterior by importance weights, and look for other modes.

        :param num_runs: With a simulator, spend this many new runs on the check. By default it
            spends none, and uses the ROM or the last runs.
        """
        require_positive(num_draws=num_draws)
        self.diagnosis = self._diagnose(num_draws, num_runs, THOROUGH_WORK)
        return self.diagnosis

    def to_arviz(self, num_samples: int = 2000, *, log_likelihood: bool | None = None) -> Any:
        """An `arviz.InferenceData`, with plates as dimensions.

        :param log_likelihood: Whether to include it. By default yes, unless it would cost
            simulator runs or hold over 4 GB.
        """
        target, count = self._evidence.target, CHAINS * -(-num_samples // CHAINS)
        if log_likelihood is None:
            log_likelihood = (
                not target.layout.calls and count * target.layout.num_observed <= MAX_SAMPLE_NUMBERS
            )
        points: list[Tensor] = []
        with seeded(0):
            names = [
                *self._small_sites(),
                *(n for n in target.layout.enumerated if n in target.layout.free_derived),
            ]
            draws = self._draw(count, names, False, points if log_likelihood else None)
            return to_inference_data(
                target, draws, target.solved(torch.cat(points)) if points else None
            )

    def plot(self, sites: Sequence[str] | None = None) -> Any:
        """A matplotlib figure of convergence, marginals, correlations and the most correlated pair.

        :param sites: By default the latents, smallest first, up to 30 entries.
        """
        latents = self.guide.layout.sites
        sites = sorted(latents, key=lambda name: latents[name].size) if sites is None else sites
        count = min(max(MAX_SUMMARY_NUMBERS // self.guide.latent_dim, 256), 4096)
        draws = self.sample(count, sites=sites, seed=0)
        columns = torch.cat([value.reshape(count, -1).double() for value in draws.values()], 1)
        varying = (columns != columns[0]).any(0).nonzero()[:MAX_CORRELATED, 0]
        labels = labels_of(draws)
        title = f"{type(self.guide).__name__}: {self.status}"
        return plot_fit(
            self.history, [labels[i] for i in varying], columns[:, varying].cpu().numpy(), title
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to one file, which `load` reads. It holds no code and no data."""
        from .files import save

        save(self, path)

    def check_quickly(self) -> None:
        """Diagnose the fit if that is cheap, and warn if it is poor."""
        target = self._evidence.free_target(self.guide)
        count = 1024 if target is None else target.plan.affordable(QUICK_WORK, 1024)
        if count >= 256:
            self.diagnosis = self._diagnose(count, 0, QUICK_SEARCH_WORK)
            if self.diagnosis.adequate is False:
                warnings.warn(self.diagnosis.verdict, PoorFitWarning, stacklevel=3)

    def _diagnose(self, num_draws: int, num_runs: int, work: int) -> Diagnosis:
        guide, evidence, other = self.guide, self._evidence, None
        target, q = evidence.free_target(guide), guide.gaussian()
        with seeded(0):
            if num_runs and evidence.target.layout.calls:
                draws = evidence.bought(guide, num_runs)
            elif target is None or (evidence.last_batch and work < THOROUGH_WORK):
                draws = evidence.paid_for(guide)
            else:
                draws = weigh(
                    target,
                    q,
                    min(num_draws, max(target.plan.affordable(THOROUGH_WORK, 2**20), 256)),
                )
            # A ROM knows nothing of the places where other modes could be.
            if target is not None and not target.layout.calls and evidence.last_batch is None:
                cost = (
                    NUM_STARTS * (q.dim + 12) * (target.plan.work + q.dim**2) + target.plan.overhead
                )
                other = heaviest_other_mode(target, q, evidence.origin) if cost <= work else None
            variance = evidence.local_variance(guide)
        return judge(
            guide,
            draws,
            converged=self.converged,
            message=self.message,
            other_mode=other,
            local_variance=variance,
        )

    def _small_sites(self) -> list[str]:
        layout = self.guide.layout
        small = (
            n for n, shape in layout.free_derived.items() if shape.numel() <= MAX_SUMMARY_ENTRIES
        )
        return [*layout.sites, *(name for name in small if name not in layout.enumerated)]

    def _corrected(self, count: int) -> Tensor:
        """Whitened draws of the guide's Gaussian, resampled toward the posterior."""
        target, q = self._evidence.free_target(self.guide), self.guide.gaussian()
        if target is None:
            raise ValueError("Resampling needs an accurate ROM, and this fit ended without one.")
        pool = min(
            max(8 * count, 2**14),
            max(count, target.plan.affordable(THOROUGH_WORK, 2**30)),
            MAX_SUMMARY_NUMBERS * 4 // q.dim,
        )
        z, log_ratios = weigh(target, q, pool, widening=(1 + q.dim**-0.5) ** 0.5)
        weights, k = pareto_smoothed(log_ratios)
        if not are_reliable(weights, k):
            message = f"Resampling is unreliable here (Pareto k is {k:.2f}). See result.diagnose()."
            warnings.warn(message, PoorFitWarning, stacklevel=4)
        return z[resampled(weights, count)]

    @torch.no_grad()
    def _draw(
        self, count: int, names: Sequence[str], resample: bool, points: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        names = [names] if isinstance(names, str) else list(names)
        self._check_request(count, names)
        target, layout, like = self._evidence.target, self.guide.layout, self.guide.centre()
        corrected = self._corrected(count) if resample else None
        draws: dict[str, Tensor] = {}
        block = max(1, DRAWN_AT_ONCE // layout.dim)
        for start in range(0, count, block):
            z = standard_normal(min(block, count - start), like)
            z = z[torch.randperm(len(z))]
            if corrected is not None:
                z[:, self.guide.core_coordinates()] = corrected[start : start + block]
            x = self.guide.draw(z)
            if points is not None:
                points.append(x)
            x = target.solved(x) if layout.simulated & set(names) else x
            for name, value in site_values(
                target.program, layout, x, names, target.plan.work
            ).items():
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
        require_positive(num_samples=count)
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

    def _repr_html_(self) -> str:
        verdict = (
            self.diagnosis._repr_html_() if self.diagnosis else f"<p>{escape(self.message)}</p>"
        )
        return f"<p>{escape(self.reason)}</p>{verdict}{self.summary().to_html(max_rows=30)}"
