"""What the guides share that are computed from the model's second derivatives."""

from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ...approx.posterior import Posterior
from ...errors import ModelError
from ...gaussian.families import Gaussian
from ...model.hessians import is_twice_differentiable
from ...model.joint import Joint
from ...model.program import Program
from ..training import whole_program
from .base import BaseGuide


class ComputedGuide(BaseGuide):
    """Keeps its untrained tensors true to the training data, for as long as those are at hand."""

    _completed: tuple[Joint | None, list[Tensor], Posterior] | None = None

    def posterior(self) -> Posterior:
        # `Predictive` asks for this once for each draw, so it is kept until something changes.
        self.data.settle(self.core.centre())
        whole, known = self.data.whole(), self._completed
        if known and known[0] is whole and all(map(_is_same, known[1], self.all_leaves().values())):
            return known[2]
        with torch.no_grad():
            self.adopt(posterior := self.read() if whole is None else self.read().completed(whole))
        return posterior

    def adopt(self, posterior: Posterior) -> None:
        super().adopt(posterior)
        leaves = self.all_leaves().values()
        values = [leaf.detach().clone() if leaf.requires_grad else leaf.detach() for leaf in leaves]
        self._completed = self.data.whole(), values, posterior

    def _training_joint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Joint | None:
        """The density of a call of the guide, unless that is a prediction."""
        # An unpickled guide has no model to learn from, and so keeps to what it knows.
        if not torch.is_grad_enabled() or poutine.get_mask() is False or self.model is None:
            return None
        program = whole_program(self, args, kwargs)
        return self.data.see_unless_predicting(
            program, self.layout, self.centre(), self.core.centre()
        )

    def _first_joint(self, program: Program, start: Tensor) -> Joint | None:
        """The density of the call that sets the guide up, or that `fit` has given it."""
        if self.layout.calls:
            raise ModelError(
                f"{type(self).__name__} needs second derivatives, which a Simulator does not have. "
                "Use AutoFullCovariance, or plain fit(model)."
            )
        if self.data.latest is not None:
            return self.data.latest
        program = whole_program(self, program.args, program.kwargs)
        return self.data.see_unless_predicting(program, self.layout, start, None)

    def _require_second_derivatives(self, joint: Joint, near: Gaussian) -> None:
        if not is_twice_differentiable(joint, near):
            raise ModelError(
                f"{type(self).__name__} needs the model's first and second derivatives, and "
                "autograd cannot give them. Use AutoFullCovariance, or plain fit(model)."
            )

    def __getstate__(self) -> dict[str, Any]:
        if self.memory:
            self.posterior()
        return super().__getstate__() | {"_completed": None}


def _is_same(known: Tensor, leaf: Tensor) -> bool:
    """Untrained tensors may be large, and are replaced rather than written into."""
    return known.is_set_to(leaf) or torch.equal(known, leaf)
