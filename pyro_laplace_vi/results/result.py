"""What `fit` returns."""

import math
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, Never, cast

import torch
from torch import Tensor

from .. import budget
from ..approx.draws import Draws
from ..approx.posterior import Posterior
from ..check.diagnosis import Diagnosis, Findings, judge, judge_without_latents
from ..errors import PoorFitWarning, refuse_keywords, require_positive
from ..fitting.history import Step, stored_values
from ..fitting.identity import describe
from ..gaussian.draws import SUMMARY_DRAWS
from ..gaussian.families import Gaussian
from ..infer.status import EXPLANATIONS, Status
from ..model.data import private_copy
from ..model.layout import Layout
from ..model.program import Model, Program
from ..model.threads import threads_for
from ..model.values import site_values
from ..private_api import tree_map
from ..pyro_api.guides.base import BaseGuide
from ..seeding import seeded
from ..simulators.ledger import Ledger
from ..storage import archive
from .answer import Answer
from .columns import columns_of
from .fitted_model import FittedModel
from .inference_data import in_chain_order, to_inference_data
from .labels import Labels
from .plots import plot_fit
from .posterior_guide import PosteriorGuide
from .prediction import Request, predict
from .rows import latents_of_other_rows
from .sampling import MAX_SUMMARY_ENTRIES, check_request, shown_sites, sites_at, small_sites
from .summary import summarise

if TYPE_CHECKING:
    import pandas as pd


@dataclass(eq=False, repr=False)
class Result:
    """A posterior, the guide that it began as, and how the fit went."""

    _guide: BaseGuide
    status: Status
    """How the fit ended."""
    message: str
    """The same in words, with what to do if it did not converge."""
    reason: str
    """What `fit` chose to do, and why."""
    history: list[Step]
    """The state after each step of the optimiser."""
    _answer: Answer
    _model: FittedModel
    _ledger: Ledger
    _seed: int
    diagnosis: Diagnosis | None = None
    """The latest check, as a `Diagnosis`. `fit` makes one if it converges."""
    _guide_misses: bool = False
    """Whether the guide alone is outside the tolerance, and its correction is the answer."""
    _labels: Labels = field(default_factory=lambda: Labels({}, {}))
    _calls: int = 0

    @property
    def guide(self) -> BaseGuide:
        """The fitted autoguide, with no correction. It warns if it alone misses the tolerance."""
        if self._guide_misses:
            message = (
                "This guide alone misses the tolerance, so fit corrected it. For the corrected "
                "answer, give result.posterior to Predictive, or use result.predict."
            )
            warnings.warn(message, PoorFitWarning, stacklevel=2)
        return self._guide

    @property
    def posterior(self) -> PosteriorGuide:
        """The final answer as a guide for `Predictive`, with its enumerated sites."""
        layout = self._layout
        width = layout.dim + sum(layout.derived[name].numel() for name in layout.enumerated)
        model = self._model.joint.program.model
        return PosteriorGuide(self._guide, model, self.sample, self._usual_count(width))

    @property
    def params(self) -> dict[str, Tensor]:
        """The fitted value of each `pyro.param` and module parameter of the model."""
        return self._model.constrained_params()

    @property
    def converged(self) -> bool:
        """Whether the optimiser reached the best guide, or a correction made up for it."""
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

    @property
    def solver_noise(self) -> list[Any] | None:
        """For each simulator call, the sds of a noisy solver's outputs. None if none is noisy."""
        paid = self._answer.check.paid
        if not paid.is_noisy or paid.surrogate is None:
            return None
        calls = zip(self._layout.calls, paid.surrogate.roms)
        return [call.outputs.tensors(rom.scatter()) for call, rom in calls]

    def sample(
        self,
        num_samples: int = 1000,
        *,
        sites: Sequence[str] | None = None,
        resample: bool | None = None,
        seed: int | None = None,
    ) -> dict[str, Tensor]:
        """A dict of posterior draws of the latent, deterministic and enumerated sites.

        A corrected fit holds thousands of draws, and makes more if more are asked for.

        :param num_samples: The length of each tensor's first dimension.
        :param sites: Only these sites. A site that depends on a simulator's outputs costs a run
            for each draw, so it is drawn only if it is named here.
        :param resample: False gives the guide's own draws. True corrects them even if `fit` did
            not.
        :param seed: By default each call gives new draws, in a sequence fixed by the fit's seed.
        """
        layout, seed = self._layout, self._next_seed() if seed is None else seed
        names = [*layout.sites, *layout.free_derived] if sites is None else sites
        names = [names] if isinstance(names, str) else names
        check_request(layout, num_samples, names)
        runs_model = bool(layout.moving or layout.derived.keys() & set(names))
        with self._in_use(runs_model, is_paid=bool(layout.simulated & set(names))), seeded(seed):
            answer = self._answer_for(num_samples, resample)
            blocks = answer.points(num_samples, answer.choose(num_samples))
            return sites_at(self._model.joint, blocks, num_samples, names)

    def predict(
        self,
        *args: Any,
        num_samples: int = 1000,
        sites: Sequence[str] | None = None,
        model: Model | None = None,
        model_kwargs: dict[str, Any] | None = None,
        seed: int | None = None,
        **misplaced: Never,
    ) -> dict[str, Any]:
        """Run the model on new arguments under the posterior, and return a dict of its draws.

        Observed sites are drawn anew, whatever values they are given. A plate that is longer than
        it was gets its further entries from the model, given each draw.

        :param args: The model's arguments, in any form that `fit` takes. By default the fit's own.
        :param num_samples: The length of each tensor's first dimension.
        :param sites: By default all but the latents that are as they were fitted. "_RETURN" is what
            the model returns.
        :param model: Another function to run. Its sites get the draws of those with their names.
        :param model_kwargs: The model's keyword arguments.
        :param seed: By default each call gives new draws, in a sequence fixed by the fit's seed.
        """
        refuse_keywords("predict", misplaced)
        require_positive(num_samples=num_samples)
        layout, joint = self._layout, self._model.joint
        program, categories = joint.program, None
        if args or model_kwargs or model:
            arguments = tree_map(private_copy, (args, model_kwargs or {}))
            program, categories = (
                Program(model or program.model, *arguments),
                self._model.categories,
            )
        names = [*layout.sites, *layout.free_enumerated]
        seed = self._next_seed() if seed is None else seed
        with self._in_use(bool(layout.moving or layout.enumerated), is_paid=True), seeded(seed):
            if categories is not None and model is None:
                stale = latents_of_other_rows(joint, categories.given, program)
                names = [name for name in names if name not in stale]
            answer = self._answer_for(num_samples, None)
            blocks = (
                site_values(joint.program, layout, x, names, joint.plan.work)
                for x in answer.points(num_samples, answer.choose(num_samples))
            )
            request = Request(
                num_samples, [sites] if isinstance(sites, str) else sites, layout.dtype
            )
            return predict(program, blocks, request, categories)

    def summary(
        self,
        num_samples: int | None = None,
        *,
        sites: Sequence[str] | None = None,
        resample: bool | None = None,
    ) -> "pd.DataFrame":  # noqa: UP037  # `inspect` must not need pandas to be imported.
        """A pandas table of the mean, sd and quantiles of each entry of each site.

        If the fit was corrected, `mcse` is a bound on the Monte Carlo error of each mean. A model
        with no continuous latents gets the values of its params.

        :param num_samples: By default all the draws that are held, or else 4,096. A very large
            model takes as few as 256.
        :param sites: By default the continuous latents, the discrete ones that are one number, and
            the deterministic sites of up to 1,000 entries.
        :param resample: As for `sample`.
        """
        names, held = shown_sites(self._model.joint) if sites is None else sites, self._answer.draws
        count = self._usual_count() if num_samples is None else num_samples
        draws = self.sample(count, sites=names, resample=resample, seed=0)
        params = self.params if sites is None and not self._layout.dim else {}
        small = {n: value for n, value in params.items() if value.numel() <= MAX_SUMMARY_ENTRIES}
        table = summarise(columns_of(draws, self._layout, self._labels), small, self._labels)
        if held is not None and resample is not False:
            table["mcse"] = table["sd"] / math.sqrt(min(held.ess, count))
        return table

    def diagnose(self, num_draws: int = SUMMARY_DRAWS, *, num_runs: int = 0) -> Diagnosis:
        """Check the guide against the posterior by importance weights, and look for other modes.

        :param num_draws: How many draws to weigh.
        :param num_runs: With a simulator, spend this many new runs on the check. By default it
            spends none, and uses the ROM or the last runs.
        """
        require_positive(num_draws=num_draws)
        if num_runs and self._answer.check.paid.is_noisy:
            raise ValueError(
                "The solver is noisy, so single runs cannot test this answer. Call diagnose() "
                "without num_runs, or fit again with a smaller tolerance, which adds runs."
            )
        with self._in_use(True, is_paid=num_runs > 0):
            if not self._layout.dim:
                outcome = self.converged, self.message
                self.diagnosis = judge_without_latents(self._model.joint, *outcome)
                return self.diagnosis
            if num_runs and self._layout.calls and self._answer.draws is not None:
                self._answer, num_runs = self._answer.retested(num_runs, self._seed), 0
            self._diagnose(
                partial(self._answer.check.thoroughly, num_draws=num_draws, num_runs=num_runs)
            )
        return cast(Diagnosis, self.diagnosis)

    def to_arviz(
        self,
        num_samples: int = 2000,
        *,
        log_likelihood: bool | None = None,
        predictive: bool | None = None,
    ) -> Any:
        """The data in ArviZ's form, with plates as dimensions, and the verdict in its `attrs`.

        Only draws from Markov chains are given as several chains, with `sample_stats`. Any others
        form one chain, so ArviZ gives no R-hat: it could say nothing about them.

        :param num_samples: How many draws each group holds.
        :param log_likelihood: Whether to include it. By default yes, unless it would cost
            simulator runs or hold over 4 GB, or the fit is of params alone, which LOO would favour.
        :param predictive: The same for the posterior predictive, prior and prior predictive groups.
        """
        joint, count = self._model.joint, num_samples
        room = (
            0 if joint.layout.calls else budget.MAX_OUTPUT / count / (joint.layout.num_observed + 1)
        )
        is_point_estimate = bool(joint.params) and not joint.layout.dim
        if log_likelihood is None:
            log_likelihood = room >= 1 and not is_point_estimate
        predictive = room >= 3 if predictive is None else predictive
        names = list(dict.fromkeys([*small_sites(joint), *joint.layout.free_enumerated]))
        check_request(joint.layout, count, names)
        with self._in_use(True, is_paid=log_likelihood or predictive), seeded(0):
            answer = self._answer_for(count, None)
            chosen, stats = in_chain_order(answer.draws, count) or (answer.choose(count), {})
            blocks: Iterable[Tensor] = answer.points(count, chosen)
            blocks = list(blocks) if log_likelihood else blocks
            draws = sites_at(joint, blocks, count, names)
            x = joint.solved(torch.cat(list(blocks))) if log_likelihood else None
            verdict = self.diagnosis.verdict if self.diagnosis else self.message
            attrs = {"status": self.status.value, "verdict": verdict}
            return to_inference_data(joint, draws, count, x, stats, attrs, self._labels, predictive)

    def plot(self, sites: Sequence[str] | None = None) -> Any:
        """A matplotlib figure of convergence, correlations and each site's marginals.

        A number gets a histogram, a short vector a forest plot, and a long one a band.

        :param sites: By default the 12 smallest of those in the summary. A vector that is named
            here has each of up to 150 groups labelled.
        """
        names = shown_sites(self._model.joint) if sites is None else sites
        draws = self.sample(self._usual_count(), sites=names, seed=0)
        title = self.diagnosis.verdict if self.diagnosis else self.message
        columns = columns_of(draws, self._layout, self._labels)
        latents = {site.name for site in columns if site.name in self._layout.sites}
        return plot_fit(self.history, columns, latents, title, are_chosen=sites is not None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to one file, which `load` reads. It holds no code and no data.

        :param path: The file.
        """
        guide, model, (posterior, check) = (
            self._guide,
            self._model,
            (self._answer.posterior, self._answer.check),
        )
        paid, draws = check.paid, self._answer.draws
        with self._in_use(False):
            content = {
                "model": model.description or describe(model.joint, posterior.centre),
                "outputs": [call.outputs for call in self._layout.calls],
                "guide": [type(guide).__name__, guide.options()],
                "values": stored_values(guide, posterior, model.params),
                "steps": [vars(step) for step in self.history],
                "outcome": [self.status, self.message, self.reason],
                "counts": [self.num_runs, self.num_crashes, self.num_failures],
                "seed": self._seed,
                "diagnosis": self.diagnosis and vars(self.diagnosis),
                "tolerance": check.tolerance,
                "runs": paid.surrogate and paid.surrogate.batches,
                "last_batch": paid.last_batch,
                "rivals": [(*rival[:2], _stored(rival.gaussian)) for rival in paid.rivals],
                "is_noisy": paid.is_noisy,
                "is_misfit": check.is_misfit,
                "versions": model.versions,
                "draws": draws and vars(draws),
                "labels": self._labels,
                "guide_misses": self._guide_misses,
            }
            archive.write(archive.full_path(path), content)

    # `fit` calls these three as its last stages.

    def check_quickly(self) -> Findings:
        findings = self._diagnose(partial(self._answer.check.quickly, ledger=self._ledger))
        self._answer = replace(self._answer, findings=findings)
        return findings

    def correct(self) -> Generator[Draws]:
        """Correct the guide if it needs that. The result is whole after each round."""
        answer = self._answer
        has_no_rom = self._layout.calls and answer.check.paid.surrogate is None
        if has_no_rom or (self.converged and not answer.is_in_doubt(self._ledger)):
            return
        for draws in answer.improvements(self._ledger, may_run=True):
            self._answer = replace(self._answer, draws=draws)
            yield draws

    def conclude(self) -> None:
        """Bring the status, the reason and the diagnosis in line with the correction."""
        answer, draws = self._answer, self._answer.draws
        if draws is None or answer.findings is None:
            return
        if self.status in (Status.STALLED, Status.NOISY) and draws.fault:
            self.message = "The fit did not converge, even with a correction."
        elif self.status is not Status.INTERRUPTED:
            self.status, self.message = Status.CONVERGED, EXPLANATIONS[Status.CONVERGED]
            self.message += self._ledger.failures()
        self.reason += f" The guide was corrected by {draws.method}."
        was_poor = self.diagnosis is not None and self.diagnosis.adequate is False
        self._guide_misses = was_poor or answer.error_of_guide() > answer.check.tolerance
        self.diagnosis = judge(answer.findings, self.converged, self.message, draws)

    def let_go_of(self, guide: BaseGuide) -> None:
        """Keep a copy of a guide that is about to be trained further."""
        self._guide = guide.snapshot() if self._guide is guide else self._guide

    def _diagnose(self, check: Callable[[Posterior], Findings]) -> Findings:
        with seeded(self._seed), threads_for(self._model.joint):
            findings = check(self._answer.posterior)
        self.diagnosis = judge(findings, self.converged, self.message, self._answer.draws)
        return findings

    def _next_seed(self) -> int:
        self._calls += 1
        return self._seed + self._calls

    def _answer_for(self, count: int, resample: bool | None) -> Answer:
        answer, held = self._answer, self._answer.draws
        if resample is False or not self._layout.dim or (held is None and not resample):
            return replace(answer, draws=None)
        if held is not None and count <= len(held.points):
            return answer
        self._model.require_same_data()
        return answer.with_room_for(count, self._ledger)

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

    def _usual_count(self, width: int = 0) -> int:
        draws = self._answer.draws
        most = SUMMARY_DRAWS if draws is None else len(draws.points)
        return min(max(budget.MEMORY // (width or self._layout.dim or 1), 256), most)

    def __repr__(self) -> str:
        elbo = f", elbo={self.history[-1].elbo:.6g}" if self.history else ""
        return (
            f"Result(status={self.status.value!r}, guide={type(self._guide).__name__}, "
            f"steps={len(self.history)}{elbo})"
        )

    def _repr_html_(self) -> str:
        verdict = (
            self.diagnosis._repr_html_() if self.diagnosis else f"<p>{escape(self.message)}</p>"
        )
        return f"<p>{escape(self.reason)}</p>{verdict}{self.summary().to_html(max_rows=30)}"


def _stored(q: Gaussian | None) -> tuple[Tensor, Tensor] | None:
    return None if q is None else (q.loc, q.factor)
