"""A loss bound to a guide and its data: what an optimiser needs beyond gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..gaussian.draws import antithetic
from ..gaussian.estimate import Estimate
from ..gaussian.families import identity_like
from ..gaussian.svec import SQRT2
from ..model.density import Density
from ..pyro_api.guides.base import BaseGuide
from ..seeding import new_seed, seeded
from .params import param_scales

if TYPE_CHECKING:
    from .estimators.base import BatchedELBO

# The params' scales are measured again after this many steps, and kept if within this factor.
RESCALE_INTERVAL = 10
RESCALE_FACTOR = 2.0


class Objective:
    """The ELBO as a function of the current values of the guide's and the model's params."""

    def __init__(self, guide: BaseGuide, density: Density, loss: "BatchedELBO") -> None:
        self.guide, self.density, self.loss = guide, density, loss
        self.latest: Estimate | None = None
        """The last estimate at a state that was kept."""
        self.max_fraction = math.inf
        """The most of a proposed step that may be taken. `fit` lowers it to average out noise."""
        self._kept: tuple[list[tuple[int, int]], Estimate] | None = None
        self._param_scale: Tensor | None = None
        self._steps = 0

    @property
    def needs_trials(self) -> bool:
        """Whether a step may change the covariance by more than its own size shows."""
        return self.guide.covariance_follows_mean

    def begin_step(self) -> Estimate:
        """The estimate here. If the last step's accepted trial still holds, it is that one."""
        kept, self._kept = self._kept, None
        if self.density.plan.is_random:
            self.density, kept = self.density.with_seed(new_seed()), None
        rescaled = self._steps % RESCALE_INTERVAL == 0 and self._rescale()
        self._steps += 1
        if kept is not None and kept[0] == self._versions() and not rescaled:
            estimate = kept[1]
        else:
            estimate = self.estimate()
        self.guide.kept(estimate, self.density)
        self.loss.accept(estimate.gaussian)
        self.latest = estimate if estimate.is_finite else self._retreat(estimate)
        return self.latest

    def estimate(self) -> Estimate:
        """A new estimate here."""
        gaussian = self.guide.current(self.density, is_noisy=self.loss.resample)
        estimate = self.loss.estimate(gaussian, self.density)
        estimate = self.guide.chart(estimate, list(self.density.params.values()))
        if not len(estimate.param_part(estimate.gradient)):
            return estimate
        if self._param_scale is None:
            self._rescale()
        gradient = estimate.gradient.clone()
        estimate.param_part(gradient).mul_(self._param_scale)  # type: ignore[arg-type]
        return replace(estimate, gradient=gradient, param_scale=self._param_scale)

    def substeps(self) -> tuple[int, "Objective"] | None:
        """How many cheap steps should follow the current one, and their objective."""
        if (plan := self.loss.substeps(self._steps - 1)) is None:
            return None
        count, loss, density = plan
        return count, Objective(self.guide, density, loss)

    def keep(self, estimate: Estimate) -> None:
        """Let the next step start from this estimate, if nothing changes before then."""
        self.latest = estimate
        self._kept = (self._versions(), estimate)

    def forget(self) -> None:
        self._kept = None

    def move(self, estimate: Estimate, step: Tensor) -> None:
        """Take a step from where `estimate` was made, which must be here."""
        self.guide.take(estimate, step)
        if estimate.param_scale is not None:
            with torch.no_grad():
                for leaf, change in self._by_param(
                    estimate.param_part(step) * estimate.param_scale
                ):
                    leaf += change

    @contextmanager
    def tentatively(self) -> Iterator[Callable[[], None]]:
        """Undo all moves made inside, unless the function that this yields is called."""
        saved = [(leaf, leaf.detach().clone()) for leaf in self._leaves()]
        try:
            yield saved.clear
        finally:
            with torch.no_grad():
                for leaf, value in saved:
                    leaf.copy_(value)

    def surrogate(self, estimate: Estimate) -> Tensor:
        """A scalar with the loss as its value and the loss's gradients by all params."""
        linear = self.guide.linearised(estimate)
        if estimate.param_scale is not None:
            slopes = estimate.param_part(estimate.gradient) / estimate.param_scale
            linear = linear + sum((leaf * slope).sum() for leaf, slope in self._by_param(slopes))
        return linear.detach() - linear - estimate.elbo

    def _leaves(self) -> list[Tensor]:
        return [*self.guide.leaves().values(), *self.density.params.values()]

    def _versions(self) -> list[tuple[int, int]]:
        return [(leaf.data_ptr(), leaf._version) for leaf in self._leaves()]

    def _by_param(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        leaves = list(self.density.params.values())
        for leaf, part in zip(leaves, flat.split([leaf.numel() for leaf in leaves])):
            yield leaf, part.reshape(leaf.shape).to(leaf)

    def _rescale(self) -> bool:
        if not self.density.params:
            return False
        gaussian, old = self.guide.gaussian(), self._param_scale
        with seeded(self._steps):
            x = gaussian.unwhiten(antithetic(8, gaussian.loc))[: self.density.plan.chunk]
            # One run of any simulators is enough to find a scale.
            new = param_scales(self.density, gaussian.loc[None] if self.density.layout.calls else x)
        if old is not None and (new / old).log().abs().max() < math.log(RESCALE_FACTOR):
            return False
        self._param_scale = new
        return True

    def _retreat(self, estimate: Estimate) -> Estimate:
        """Too many draws had no density. If the mean has one, the way back is to narrow."""
        gaussian = estimate.gaussian
        centre = self.density.evaluate(gaussian.loc[None], gaussian.loc.new_ones(1))
        if not (centre.values.sum() + centre.param_gradient.sum()).isfinite():
            self.density.explain(gaussian.loc, "at the guide's mean")
        ones = identity_like(gaussian.factor)
        gradient = torch.zeros_like(estimate.gradient)
        gradient[: gaussian.size] = gaussian.pack(torch.zeros_like(gaussian.loc), -ones / SQRT2)
        return replace(
            estimate,
            elbo=-math.inf,
            gradient=gradient,
            precision=ones,
            precision_noise=0.0,
            smooth=None,
            higher=None,
        )
