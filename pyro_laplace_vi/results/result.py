"""What `fit` returns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from .. import budget
from ..approx.posterior import Posterior
from ..check.check import Check
from ..check.diagnosis import Diagnosis, Findings, judge
from ..errors import require_positive
from ..fitting.history import Step, stored_values
from ..fitting.identity import describe
from ..gaussian.draws import SUMMARY_DRAWS
from ..infer.status import Status
from ..model.layout import Layout
from ..model.threads import threads_for
from ..pyro_api.guides.base import BaseGuide
from ..seeding import seeded
from ..simulators.ledger import Ledger
from ..storage import archive
from .fitted_model import FittedModel
from .inference_data import to_inference_data
from .plots import MAX_CORRELATED, MAX_MARGINALS, plot_fit
from .sampling import draw_sites
from .summary import labels_of, summarise

if TYPE_CHECKING:
    import pandas as pd

# Unless they are named, larger derived sites are left out of a summary.
MAX_SUMMARY_ENTRIES = 1000


@dataclass(eq=False, repr=False)
class Result:
    """A fitted guide, and how the fit went."""

    guide: BaseGuide
    status: Status
    message: str
    reason: str
    """What `fit` chose to do, and why."""
    history: list[Step]
    _posterior: Posterior
    _model: FittedModel
    _ledger: Ledger
    _check: Check
    _seed: int
    diagnosis: Diagnosis | None = None
    """The latest check. `fit` makes one if it converges."""
    _calls: int = 0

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
        layout = self._layout
        names = [*layout.sites, *layout.free_derived] if sites is None else sites
        wanted = {names} if isinstance(names, str) else set(names)
        runs_model = resample or bool(layout.moving or wanted & layout.derived.keys())
        with self._in_use(runs_model, is_paid=bool(layout.simulated & wanted)), seeded(seed):
            return draw_sites(self._posterior, self._check, num_samples, names, resample=resample)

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

    def diagnose(self, num_draws: int = SUMMARY_DRAWS, *, num_runs: int = 0) -> Diagnosis:
        """Check the guide against the posterior by importance weights, and look for other modes.

        :param num_runs: With a simulator, spend this many new runs on the check. By default it
            spends none, and uses the ROM or the last runs.
        """
        require_positive(num_draws=num_draws)
        with self._in_use(True, is_paid=num_runs > 0):
            self._diagnose(partial(self._check.thoroughly, num_draws=num_draws, num_runs=num_runs))
        return cast(Diagnosis, self.diagnosis)

    def to_arviz(self, num_samples: int = 2000, *, log_likelihood: bool | None = None) -> Any:
        """An `arviz.InferenceData`, with plates as dimensions, and the verdict in its `attrs`.

        The draws form one chain, so ArviZ gives no R-hat: it could say nothing about this fit.

        :param log_likelihood: Whether to include it. By default yes, unless it would cost
            simulator runs or hold over 4 GB.
        """
        joint, count = self._model.joint, num_samples
        if log_likelihood is None:
            log_likelihood = (
                not joint.layout.calls and count * joint.layout.num_observed <= budget.MAX_OUTPUT
            )
        points: list[Tensor] = []
        with self._in_use(True, is_paid=log_likelihood), seeded(0):
            names = [
                *self._small_sites(),
                *(n for n in joint.layout.enumerated if n in joint.layout.free_derived),
            ]
            draws = draw_sites(
                self._posterior,
                self._check,
                count,
                names,
                points=points if log_likelihood else None,
            )
            x = joint.solved(torch.cat(points)) if points else None
            verdict = self.diagnosis.verdict if self.diagnosis else self.message
            return to_inference_data(
                joint, draws, x, {"status": self.status.value, "verdict": verdict}
            )

    def plot(self, sites: Sequence[str] | None = None) -> Any:
        """A matplotlib figure of convergence, marginals, correlations and the most correlated pair.

        :param sites: By default the latents, smallest first, up to 30 entries.
        """
        latents = self._layout.sites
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
        guide, check, model, paid = self.guide, self._check, self._model, self._check.paid
        with self._in_use(False):
            content = {
                "model": model.description or describe(model.joint, self._posterior.centre),
                "outputs": [call.outputs for call in self._layout.calls],
                "guide": [type(guide).__name__, guide.options()],
                "values": stored_values(guide, self._posterior, model.params),
                "steps": [vars(step) for step in self.history],
                "outcome": [self.status, self.message, self.reason],
                "counts": [self.num_runs, self.num_crashes, self.num_failures],
                "seed": self._seed,
                "diagnosis": self.diagnosis and vars(self.diagnosis),
                "tolerance": check.tolerance,
                "runs": paid.surrogate and [rom.batches for rom in paid.surrogate.roms],
                "last_batch": paid.last_batch,
                "rival": paid.rival,
                "is_misfit": check.is_misfit,
                "versions": model.versions,
            }
            archive.write(archive.full_path(path), content)

    def check_quickly(self) -> Findings:
        """The check that `fit` makes, which also sets `diagnosis`."""
        return self._diagnose(partial(self._check.quickly, ledger=self._ledger))

    def _diagnose(self, check: Callable[[Posterior], Findings]) -> Findings:
        with seeded(self._seed), threads_for(self._model.joint):
            findings = check(self._posterior)
        self.diagnosis = judge(findings, self.converged, self.message)
        return findings

    @contextmanager
    def _in_use(self, runs_model: bool, *, is_paid: bool = False) -> Iterator[None]:
        """Borrow the model's params, and put any runs that are bought into the checkpoint."""
        with ExitStack() as stack:
            if is_paid and self._layout.calls:
                stack.enter_context(self._ledger.sequel())
            stack.enter_context(self._model.in_place())
            if runs_model:
                self._model.require_same_data()
            yield

    @property
    def _layout(self) -> Layout:
        return self._model.joint.layout

    def _small_sites(self) -> list[str]:
        layout = self._layout
        small = (
            n for n, shape in layout.free_derived.items() if shape.numel() <= MAX_SUMMARY_ENTRIES
        )
        return [*layout.sites, *(name for name in small if name not in layout.enumerated)]

    def _usual_count(self) -> int:
        return min(max(budget.MEMORY // self._layout.dim, 256), SUMMARY_DRAWS)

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
