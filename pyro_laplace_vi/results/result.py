"""What `fit` returns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..check.check import MOST_DRAWS, QUICK_SEARCH_WORK, THOROUGH_SEARCH_WORK, Check
from ..check.comparison import Comparison
from ..check.diagnosis import Diagnosis, judge
from ..check.local_fit import local_fit
from ..check.other_modes import OtherMode
from ..errors import require_positive
from ..fitting.history import Step
from ..fitting.identity import describe
from ..gaussian.families import Gaussian
from ..infer.status import Status
from ..model.threads import threads_for
from ..pyro_api.guides.base import BaseGuide
from ..seeding import PROCESS_LOCK, seeded
from ..simulators.ledger import Ledger
from ..storage import archive
from .inference_data import to_inference_data
from .plots import MAX_CORRELATED, MAX_MARGINALS, plot_fit
from .sampling import MAX_NUMBERS, draw_sites
from .summary import labels_of, summarise

if TYPE_CHECKING:
    import pandas as pd

# Unless they are named, larger derived sites are left out of a summary.
MAX_SUMMARY_ENTRIES = 1000
# A summary takes fewer draws rather than hold more numbers than this.
MAX_SUMMARY_NUMBERS = 2**25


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
    _check: Check
    _seed: int
    diagnosis: Diagnosis | None = None
    """The latest check. `fit` makes one if it converges."""
    _calls: int = 0

    def __post_init__(self) -> None:
        self._centre, params = self.guide.core.centre(), self.guide.model_params
        self._params = {name: entry.leaf.detach().clone() for name, entry in params.items()}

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
            self._calls += 1
            seed = self._seed + self._calls
        layout = self.guide.layout
        names = [*layout.sites, *layout.free_derived] if sites is None else sites
        wanted = {names} if isinstance(names, str) else set(names)
        runs_model = resample or bool(layout.moving or wanted & layout.derived.keys())
        with self._in_use(runs_model, is_paid=bool(layout.simulated & wanted)), seeded(seed):
            return draw_sites(self.guide, self._check, num_samples, names, resample=resample)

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
        num_samples = self._usual_count() if num_samples is None else num_samples
        return summarise(self.sample(num_samples, sites=names, resample=resample, seed=0))

    def diagnose(self, num_draws: int = MOST_DRAWS, *, num_runs: int = 0) -> Diagnosis:
        """Check the guide against the posterior by importance weights, and look for other modes.

        :param num_runs: With a simulator, spend this many new runs on the check. By default it
            spends none, and uses the ROM or the last runs.
        """
        require_positive(num_draws=num_draws)
        compare = partial(self._check.compare, num_draws=num_draws, num_runs=num_runs)
        with self._in_use(True, is_paid=num_runs > 0):
            return self._diagnose(compare, THOROUGH_SEARCH_WORK)[0]

    def to_arviz(self, num_samples: int = 2000, *, log_likelihood: bool | None = None) -> Any:
        """An `arviz.InferenceData`, with plates as dimensions, and the verdict in its `attrs`.

        The draws form one chain, so ArviZ gives no R-hat: it could say nothing about this fit.

        :param log_likelihood: Whether to include it. By default yes, unless it would cost
            simulator runs or hold over 4 GB.
        """
        density, count = self._check.density, num_samples
        if log_likelihood is None:
            log_likelihood = (
                not density.layout.calls and count * density.layout.num_observed <= MAX_NUMBERS
            )
        points: list[Tensor] = []
        with self._in_use(True, is_paid=log_likelihood), seeded(0):
            names = [
                *self._small_sites(),
                *(n for n in density.layout.enumerated if n in density.layout.free_derived),
            ]
            draws = draw_sites(
                self.guide, self._check, count, names, points=points if log_likelihood else None
            )
            x = density.solved(torch.cat(points)) if points else None
            verdict = self.diagnosis.verdict if self.diagnosis else self.message
            return to_inference_data(
                density, draws, x, {"status": self.status.value, "verdict": verdict}
            )

    def plot(self, sites: Sequence[str] | None = None) -> Any:
        """A matplotlib figure of convergence, marginals, correlations and the most correlated pair.

        :param sites: By default the latents, smallest first, up to 30 entries.
        """
        latents = self.guide.layout.sites
        sites = sorted(latents, key=lambda name: latents[name].size) if sites is None else sites
        count = self._usual_count()
        draws = self.sample(count, sites=sites, seed=0)
        columns = torch.cat([value.reshape(count, -1).double() for value in draws.values()], 1)
        varying = (columns != columns[0]).any(0).nonzero()[:MAX_CORRELATED, 0]
        labels = labels_of(draws)
        title = f"{type(self.guide).__name__}: {self.status}"
        if self.diagnosis is not None and self.diagnosis.adequate is not None:
            title += ", a good match" if self.diagnosis.adequate else ", a poor match"
        title += f" (of {len(labels):,} entries, the first are shown)" * (
            len(labels) > MAX_MARGINALS
        )
        return plot_fit(
            self.history, [labels[i] for i in varying], columns[:, varying].cpu().numpy(), title
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to one file, which `load` reads. It holds no code and no data."""
        guide, check = self.guide, self._check
        with self._in_use(False):
            content = {
                "model": check.description or describe(check.density, guide),
                "outputs": [call.outputs for call in guide.layout.calls],
                "guide": [type(guide).__name__, guide.options()],
                "values": guide.all_leaves(),
                "steps": [vars(step) for step in self.history],
                "outcome": [self.status, self.message, self.reason],
                "counts": [self.num_runs, self.num_crashes, self.num_failures],
                "seed": self._seed,
                "diagnosis": self.diagnosis and vars(self.diagnosis),
                "tolerance": check.tolerance,
                "runs": check.surrogate and [rom.batches for rom in check.surrogate.roms],
                "last_batch": check.last_batch,
                "rival": check.rival,
                "is_misfit": check.is_misfit,
                "versions": check.versions,
            }
            archive.write(archive.full_path(path), content)

    def check_quickly(self) -> Gaussian | None:
        """Diagnose the fit at little cost. Returns a far heavier mode, if it finds one."""
        # Mixtures are where a fit is most likely to find the wrong mode.
        work = THOROUGH_SEARCH_WORK if self.guide.layout.enumerated else QUICK_SEARCH_WORK
        diagnosis, other = self._diagnose(
            partial(self._check.compare_quickly, ledger=self._ledger), work
        )
        if other is None or other.log_mass is None:
            return None
        return other.gaussian if other.log_mass > diagnosis.log_evidence + 1 else None

    def _diagnose(
        self, compare: Callable[[BaseGuide], Comparison], search_work: int
    ) -> tuple[Diagnosis, OtherMode | None]:
        with seeded(self._seed), threads_for(self._check.density):
            comparison = compare(self.guide)
            other = self._check.other_mode(self.guide, search_work)
            locals_ = local_fit(self.guide, self._check.density)
        self.diagnosis = judge(
            comparison, self.converged, self.message, other, locals_, self._check.is_misfit
        )
        return self.diagnosis, other

    @contextmanager
    def _in_use(self, runs_model: bool, *, is_paid: bool = False) -> Iterator[None]:
        """Borrow the model's params, and put any runs that are bought into the checkpoint."""
        with ExitStack() as stack:
            if is_paid and self.guide.layout.calls:
                stack.enter_context(self._ledger.sequel())
            stack.enter_context(PROCESS_LOCK)
            stack.enter_context(self.guide.model_params.lent_to(self.guide))
            # The params are those of the fit, unless the guide has been trained further since.
            if torch.equal(self.guide.core.centre(), self._centre):
                stack.enter_context(self.guide.model_params.holding(self._params))
            if runs_model:
                self._check.require_same_model(self.guide)
            yield

    def _small_sites(self) -> list[str]:
        layout = self.guide.layout
        small = (
            n for n, shape in layout.free_derived.items() if shape.numel() <= MAX_SUMMARY_ENTRIES
        )
        return [*layout.sites, *(name for name in small if name not in layout.enumerated)]

    def _usual_count(self) -> int:
        return min(max(MAX_SUMMARY_NUMBERS // self.guide.latent_dim, 256), 4096)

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
