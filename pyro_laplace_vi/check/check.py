"""Checking a posterior against the model, on whatever costs no runs."""

from dataclasses import dataclass

import torch

from .. import budget
from ..approx.emulation import Emulated
from ..approx.posterior import Posterior
from ..gaussian.draws import SUMMARY_DRAWS, standard_normal
from ..gaussian.families import FullGaussian, Gaussian
from ..infer.descent import PaidRuns
from ..model.density import Density
from ..model.joint import Joint
from ..simulators.ledger import Ledger
from .comparison import FEW_DRAWS, Comparison
from .diagnosis import Findings
from .importance import Weighted, weigh, weigh_widely
from .other_modes import NEGLIGIBLE_NATS, Modes, find_other_modes
from .tails import heavy_tails

FEWEST_DRAWS = 32


@dataclass(frozen=True, eq=False)
class Check:
    joint: Joint
    origin: Gaussian
    """The Gaussian before the fit."""
    tolerance: float
    paid: PaidRuns
    is_misfit: bool
    """Whether the last runs were far from the data, in a fit whose runs are paid for."""

    def quickly(self, posterior: Posterior, ledger: Ledger) -> Findings:
        comparison = self._compare_quickly(posterior, ledger)
        # Other modes are likeliest in a mixture, and wherever the posterior is far from Gaussian.
        # But locals that are not Gaussian take too long to solve at far values of the globals.
        is_far = posterior.has_true_marginal and not comparison.is_plain and comparison.is_far
        work = (
            2 * budget.STAGE_WORK
            if is_far or self.joint.layout.enumerated
            else budget.STEP_WORK // 2
        )
        return self._findings(posterior, comparison, work)

    def thoroughly(self, posterior: Posterior, num_draws: int, num_runs: int) -> Findings:
        comparison = self._compare(posterior, num_draws, num_runs)
        return self._findings(posterior, comparison, 2 * budget.STAGE_WORK)

    def free_density(self, posterior: Posterior) -> Density | None:
        """The density that the Gaussian approximates, if it costs no runs."""
        if not self.joint.layout.calls:
            return posterior.marginal(self.joint)
        return self.paid.density(posterior.gaussian)

    def _findings(self, posterior: Posterior, comparison: Comparison, work: int) -> Findings:
        """The search for modes needs gradients. With simulators, the fit has made its own."""
        locals_, density = posterior.local_fit(), posterior.marginal(self.joint)
        least = comparison.log_evidence - NEGLIGIBLE_NATS
        modes = Modes(others=tuple(mode for mode in self.paid.rivals if mode.log_mass > least))
        if not (
            self.joint.layout.calls
            or self.paid.last_batch
            or locals_.other_mode
            or density.is_concave
            or not density.has_gradients
        ):
            q, log_evidence = posterior.gaussian, comparison.log_evidence
            modes = find_other_modes(density, q, self.origin, log_evidence, work)
        is_paid = self.joint.layout.calls or (
            self.paid.last_batch and not density.plan.batcher.vectorised
        )
        tail_shift = (
            0.0
            if is_paid or comparison.is_plain
            else float(heavy_tails(density, posterior.gaussian)[0][0])
        )
        return Findings(comparison, modes, locals_, self.is_misfit, tail_shift)

    def _compare(self, posterior: Posterior, num_draws: int, num_runs: int) -> Comparison:
        """On new runs if any are asked for, else on free draws if there are any."""
        if num_runs and self.joint.layout.calls:
            paid = weigh(self.joint, posterior.gaussian, num_runs)
            return Comparison(posterior, self.joint, paid, paid, self.tolerance)
        if (density := self.free_density(posterior)) is None:
            return self._on_last_batch(posterior)
        room = max(density.plan.affordable(budget.THOROUGH_WORK, num_draws), 256)
        comparison = self._on_new_draws(posterior, density, min(num_draws, room))
        comparison.is_plain = self._if_plainly_gaussian(posterior, density) is not None
        return comparison

    def _compare_quickly(self, posterior: Posterior, ledger: Ledger) -> Comparison:
        """On ever more draws, until the answer is clear or they cost too much."""
        if (density := self.free_density(posterior)) is None:
            return self._on_last_batch(posterior)
        if self.paid.last_batch is not None:
            return self._on_spare_runs(posterior, density, ledger)
        count = max(density.plan.affordable(budget.STEP_WORK, 1024), FEWEST_DRAWS)
        if count < FEW_DRAWS and (plain := self._if_plainly_gaussian(posterior, density)):
            return Comparison(posterior, self.joint, plain, plain, self.tolerance, is_plain=True)
        density = Emulated.if_costly(density, posterior.gaussian, self.tolerance)
        while not (comparison := self._on_new_draws(posterior, density, count)).is_clear:
            most = max(density.plan.affordable(budget.STAGE_WORK, SUMMARY_DRAWS), FEW_DRAWS)
            if count >= most:
                break
            count = min(4 * count, most)
        return comparison

    def _on_new_draws(self, posterior: Posterior, density: Density, count: int) -> Comparison:
        q = posterior.gaussian
        own, wide = weigh(density, q, count), weigh_widely(density, q, count)
        return Comparison(posterior, self.joint, own, wide, self.tolerance)

    def _if_plainly_gaussian(self, posterior: Posterior, density: Density) -> Weighted | None:
        """A few draws, if their gradients show that no mean or sd can be far off.

        A concave log density hides nothing in its tails. Along any direction, the error in a moment
        is then about half the mean square by which its slope differs from the Gaussian's. Unlike
        importance weights, that does not add up over hundreds of dimensions.
        """
        if not (density.is_concave and isinstance(q := posterior.gaussian, FullGaussian)):
            return None
        z = standard_normal(density.plan.pilot_size, q.loc)
        values, gradients, _ = density.evaluate(q.unwhiten(z))
        excess = q.pull(gradients) + z
        along = torch.cat([excess, excess @ q.factor.T / q.sd], 1)
        if not (values.isfinite().all() and along.square().mean(0).max() < self.tolerance):
            return None
        return Weighted(z, values - q.log_density(z), torch.zeros_like(values))

    def _on_spare_runs(self, posterior: Posterior, density: Density, ledger: Ledger) -> Comparison:
        """A model without gradients may be slow, so its check costs at most half of its fit."""
        count = int(min(ledger.num_runs / 2, max(ledger.remaining, 0), SUMMARY_DRAWS)) // 2
        if count < FEW_DRAWS:
            return self._on_last_batch(posterior)
        ledger.num_runs += 2 * count
        return self._on_new_draws(posterior, density, count)

    def _on_last_batch(self, posterior: Posterior) -> Comparison:
        q = posterior.gaussian
        x, values = self.paid.last_batch or (q.loc[None][:0], q.loc[:0])
        paid = Weighted(q.whiten(x), values - q.log_density(q.whiten(x)), torch.zeros_like(values))
        return Comparison(posterior, self.joint, paid, paid, self.tolerance)
