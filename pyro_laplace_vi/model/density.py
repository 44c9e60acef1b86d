"""An unnormalised log density of flat unconstrained latents, for many points at once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from ..errors import CheckpointError, ModelError
from ..recording.linear_predictors import LinearPredictors
from .batching import NUMERICAL_ERRORS
from .layout import Layout
from .plan import Plan

Params = Mapping[str, Tensor]


class Evaluation(NamedTuple):
    values: Tensor
    """The log joint at each point: minus infinity wherever it or its gradient is not finite."""
    gradients: Tensor
    """Zero wherever the value is minus infinity."""
    param_gradient: Tensor
    """The gradient by the model's params, flattened, joined, and summed with the weights."""

    def where_finite(self) -> Evaluation:
        """With no density wherever a value or a gradient is not finite."""
        totals = self.values + self.gradients.sum(-1)
        if math.isfinite(totals.sum()):
            return self
        valid = totals.isfinite()
        values = self.values.where(valid, -torch.inf)
        return self._replace(values=values, gradients=self.gradients.where(valid[:, None], 0.0))


@dataclass(frozen=True, eq=False)
class Density(ABC):
    """What inference knows of a model. A subclass gives `traced`, and the rest follows from it."""

    layout: Layout
    plan: Plan
    params: Params
    """The unconstrained tensors that it reads, and that are trained along with the posterior."""

    @abstractmethod
    def traced(self, x: Tensor) -> Tensor:
        """The log density at each row, in one piece and with its autograd graph."""

    @abstractmethod
    def explain(self, x: Tensor, where: str) -> NoReturn:
        """Raise the reason why the density is not finite at a point."""

    @abstractmethod
    def with_seed(self, seed: int) -> Self:
        """The same on another random minibatch."""

    @property
    def has_gradients(self) -> bool:
        return self.plan.accepts_gradients

    @property
    def is_concave(self) -> bool:
        """Whether it is known to be smooth and concave, which spares a search and a test."""
        return False

    @property
    def linear_predictors(self) -> LinearPredictors | None:
        """A cheap way to the Hessian, if there is one."""
        return None

    @property
    def whitened_params(self) -> Collection[str]:
        """The params whose units are already sds of the posterior."""
        return ()

    def param_values(self) -> Params:
        return {name: leaf.detach().clone() for name, leaf in self.params.items()}

    @contextmanager
    def at_params(self, values: Params) -> Iterator[None]:
        """Give the params other values for a while. Backward passes must be made inside too.

        A module reads its own tensors, so their values cannot be passed to it in any other way.
        """
        before = {name: leaf.data for name, leaf in self.params.items()}
        try:
            for name, leaf in self.params.items():
                leaf.data = values.get(name, leaf.data).to(leaf)
            yield
        finally:
            for name, leaf in self.params.items():
                leaf.data = before[name]

    def log_joint(self, x: Tensor) -> Tensor:
        """The log density at each row, or minus infinity where it is not finite."""
        with torch.no_grad():
            x = self._paid_for(x)
            return self._in_chunks(lambda rows: self._values_only(x[rows]), x, 0).values

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Evaluation:
        """The log density and its gradient at each row. Given weights, also by the params."""
        x = self._paid_for(x)

        def on(rows: slice) -> Evaluation:
            return self._with_gradients(x[rows], None if weights is None else weights[rows])

        with torch.enable_grad():
            return self._in_chunks(on, x, self.layout.dim)

    def gradients(self, x: Tensor) -> Tensor:
        """Finite gradients alone, which may cost less. Where there is no density, any will do."""
        return self.evaluate(x).gradients

    def linearised(self, x: Tensor) -> Tensor:
        """The same as `traced`, with a graph that may be right only to first order."""
        if self.params or not (x.requires_grad and torch.is_grad_enabled()):
            return self.traced(x)
        values, gradients, _ = self.evaluate(x)
        return values + ((x - x.detach()) * gradients).sum(-1)

    def values_and_param_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log joint at each row, and the gradient of its mean by the model's params."""
        if not self.params:
            return self.log_joint(x), x.new_zeros(0)
        values, _, param_gradient = self.evaluate(x, x.new_full((len(x),), 1 / len(x)))
        return values, param_gradient

    def _paid_for(self, x: Tensor) -> Tensor:
        """The rows, with whatever must be computed for all of them before they are chunked."""
        return x

    def _values_only(self, x: Tensor) -> Evaluation:
        values = self.traced(x).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return Evaluation(values, x[:, :0], x.new_zeros(0))

    def _with_gradients(self, x: Tensor, weights: Tensor | None) -> Evaluation:
        x = x.detach().requires_grad_()
        values = self.traced(x if self.plan.accepts_gradients else x.detach())
        leaves = [x] if weights is None else [x, *self.params.values()]
        weights = torch.ones_like(values) if weights is None else weights
        if values.requires_grad:
            # Passing the weights as grad_outputs would import SymPy, which takes longer than a fit.
            gradients, *rest = torch.autograd.grad(values @ weights, leaves, materialize_grads=True)
        else:
            gradients, *rest = map(torch.zeros_like, leaves)
        param_gradient = torch.cat([x.new_zeros(0), *(part.flatten() for part in rest)])
        gradients = gradients[:, : self.layout.dim] / weights[:, None]
        found = Evaluation(values.detach(), gradients, param_gradient).where_finite()
        if rest and not (valid := found.values.isfinite()).all():
            param_gradient = torch.zeros_like(param_gradient)
            if valid.any():
                param_gradient = self._with_gradients(x[valid], weights[valid]).param_gradient
        return found._replace(param_gradient=param_gradient)

    def _in_chunks(self, fn: Callable[[slice], Evaluation], x: Tensor, width: int) -> Evaluation:
        """A point at which the model raises has no density. `width` is that of the gradients."""
        size = math.ceil(len(x) / math.ceil(len(x) / self.plan.chunk))
        pending = [(start, min(start + size, len(x))) for start in range(0, len(x), size)][::-1]
        # Filled in place: small results that outlive their chunk would pin its memory in the heap.
        values, gradients = x.new_full((len(x),), -torch.inf), x.new_zeros(len(x), width)
        param_gradient = x.new_zeros(0)
        while pending:
            start, stop = pending.pop()
            try:
                part = fn(slice(start, stop))
            except ModelError, CheckpointError:
                raise
            except NUMERICAL_ERRORS:  # One bad point fails its whole chunk: find it.
                if (middle := (start + stop) // 2) > start:
                    pending += [(middle, stop), (start, middle)]
                continue
            if stop - start == len(x):
                return part
            values[start:stop], gradients[start:stop] = part.values, part.gradients
            param_gradient = part.param_gradient + (param_gradient if len(param_gradient) else 0)
            del part
        return Evaluation(values, gradients, param_gradient)


@torch.no_grad()
def assign(leaves: Params, values: Params) -> None:
    """Write values into the tensors of the same names."""
    for name in leaves.keys() & values.keys():
        leaves[name].copy_(values[name])
