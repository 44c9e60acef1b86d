"""The training data, for guides that are computed from the model.

`Predictive` calls a guide with other arguments, and `median` with none. Such a guide must keep to
what it was trained on.
"""

from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.block_messenger import BlockMessenger
from torch import Tensor

from ..errors import ModelError
from ..gaussian.families import Gaussian
from ..model.density import Density
from ..model.gradient_check import has_true_gradients
from ..model.hessians import has_second_derivatives
from ..model.layout import Layout
from ..model.program import Model, Program
from ..seeding import seeded


def is_training_call(guide: Any) -> bool:
    """An unpickled guide has no model to learn from, and so keeps to what it knows."""
    return torch.is_grad_enabled() and poutine.get_mask() is not False and guide.model is not None


def whole_program(guide: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
    """The guide's model with its likelihood in view, and other guides' latents at their medians."""
    if guide.master is None:
        return Program(_unblocked(guide.model), args, kwargs)
    master = guide.master()
    sites = master.prototype_trace.iter_stochastic_nodes()
    others = {
        name: site["value"].detach() for name, site in sites if name not in guide.layout.sites
    }
    with torch.no_grad(), poutine.block():
        for part in master.children():
            if part is not guide and getattr(part, "prototype_trace", None) is not None:
                others |= part.median(*args, **kwargs)
    return Program(poutine.condition(master.model, others), args, kwargs)


def _unblocked(model: Model) -> Model:
    wrapper = getattr(model, "func", None)
    if (
        isinstance(wrapper, partial)
        and wrapper.args
        and isinstance(wrapper.args[0], BlockMessenger)
    ):
        return _unblocked(wrapper.args[1])
    return model


class TrainingData:
    """The latest training call, as a density.

    Scoring held-out data looks just like a training call. So new data are on trial until the
    guide's mean has moved, and `settle` goes back to the old ones if it has not.
    """

    def __init__(self) -> None:
        self.density: Density | None = None
        self.is_new = False
        """Whether the latest call's arguments differ from those of the call before it."""
        self._whole: tuple[Program, Density | None] | None = None
        self._signature: list[Any] = []
        self._trial: tuple[Tensor, Density, bool] | None = None
        self._rows_vary = False
        """Whether the rows given as `subsample` are minibatches, and not one training set."""

    def see(
        self, program: Program, layout: Layout, x: Tensor, mean: Tensor | None
    ) -> Density | None:
        """The density for a call, or None if the call lacks observations and so is a prediction."""
        last, signature = self.density, program.signature
        if last is not None and not signature and self._signature:
            return None
        alike = last is not None and [s[0] for s in signature] == [s[0] for s in self._signature]
        try:
            density = Density(program, layout, x, like=last if alike else None)
        except ModelError:
            fewer = len(signature) < len(self._signature)
            if fewer or any(value is None for value in program.inputs()):
                return None
            raise
        same = (
            last is not None
            and program.model is last.program.model
            and signature == self._signature
        )
        density.plan.batcher.copies.clear()
        self._whole = (density.program, self._whole[1]) if same and self._whole else None
        self._change(density, mean, last is not None and signature != self._signature)
        return density

    def use(self, density: Density, mean: Tensor | None) -> None:
        """Take the density that one of our losses has made. With no `mean`, there is no trial."""
        if density is not self.density or mean is None:
            changed = density.program.signature != self._signature
            self._change(density, mean, density.plan.is_random and changed and mean is not None)

    def settle(self, mean: Tensor) -> bool:
        """Go back to the earlier data if the latest were never trained on, and say if so."""
        trial, self._trial = self._trial, None
        if trial is None or not torch.equal(trial[0], mean):
            return False
        self._change(trial[1], None, trial[2])
        return True

    def _change(self, density: Density, mean: Tensor | None, is_new: bool) -> None:
        signature = density.program.signature
        if mean is None or (self._trial is not None and not torch.equal(self._trial[0], mean)):
            if mean is not None and self._trial and self.density and not self._rows_vary:
                self._rows_vary = not self.density.has_same_rows(self._trial[1])
            self._trial = None
        if (
            mean is not None
            and self.density
            and self._trial is None
            and signature != self._signature
        ):
            self._trial = mean, self.density, self.is_new
        self.density, self._signature, self.is_new = density, signature, is_new

    def whole(self, x: Tensor) -> Density | None:
        """The density on all rows, if the model can be run on them."""
        density = self.density
        if density is None or not density.plan.subsampled:
            return density
        frames = (frame for site in density.layout.sites.values() for frame in site.frames)
        even_given = self._rows_vary or any(frame.size != frame.full_size for frame in frames)
        if self._whole is None or self._whole[0] is not density.program:
            try:
                whole = Density(
                    density.program.on_all_rows(even_given=even_given), density.layout, x
                )
            except (RuntimeError, ValueError, IndexError):
                whole = None
            self._whole = density.program, whole
        if self._whole[1] is not None:
            self._whole[1].plan.batcher.copies.clear()
        return self._whole[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainingData, ()  # A pickled guide holds no data.


def refuse_simulators(layout: Layout, guide_name: str) -> None:
    if layout.calls:
        raise ModelError(
            f"{guide_name} needs second derivatives, which a Simulator does not have. Use "
            "AutoFullCovariance, or plain fit(model)."
        )


def is_twice_differentiable(density: Density, near: Gaussian) -> bool:
    if not density.plan.accepts_gradients:
        return False
    with seeded(0):
        try:
            return has_true_gradients(density, near) and has_second_derivatives(density, near)
        except RuntimeError:
            return False


def require_second_derivatives(density: Density, near: Gaussian, guide_name: str) -> None:
    if not is_twice_differentiable(density, near):
        raise ModelError(
            f"{guide_name} needs the model's first and second derivatives, and autograd cannot "
            "give them. Use AutoFullCovariance, or plain fit(model)."
        )
