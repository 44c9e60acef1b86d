"""The Hessian of a concave recording as A' W A: one product in place of a gradient for each column.

The rules that prove concavity admit only sums of elementwise functions of linear predictors
A x + b. So the Hessian by the predictors is a diagonal W.
"""

from typing import Any

import torch
from torch import Tensor

from ..gaussian.derivatives import slope
from ..gaussian.draws import gauss_hermite
from ..gaussian.families import Gaussian, product
from .convexity import AFFINE, curvatures
from .function import RecordedFunction
from .graph import Graph, Tape

Derivatives = tuple[Tensor, Tensor, Tensor]


class LinearPredictors:
    def __init__(self, graph: Graph) -> None:
        signs, nodes = curvatures(graph), graph.nodes()
        curved = (node for node in nodes if signs[node] != AFFINE)
        inputs = (parent for node in curved for parent in node.parents if signs[parent] == AFFINE)
        self.nodes = list(dict.fromkeys(inputs))
        self._predict = Graph(graph.inputs, self.nodes, [])
        self._finish = Tape(Graph(self.nodes, graph.outputs, []))
        self._matrices: list[Tensor] = []

    @property
    def size(self) -> int:
        return sum(node.size for node in self.nodes) * self._predict.inputs[0].size

    def information(self, x: Tensor, *, graph: bool) -> Derivatives:
        """The value, the gradient and minus the Hessian at one point."""
        with torch.set_grad_enabled(graph):
            value, slopes, weights = self._by_predictors(self._predictors(x), graph=graph)
            return _pulled_back(self._transposes(x), value, slopes, weights)

    @torch.no_grad()
    def expected_information(self, q: Gaussian, order: int) -> Derivatives:
        """The same, averaged over a Gaussian and in its whitened coordinates.

        Each predictor is then a Gaussian number, so one Gauss-Hermite rule serves all of them.
        """
        whitened = [product(transposed.T, q.factor).T for transposed in self._transposes(q.loc)]
        means = self._predictors(q.loc)
        sds = [part.norm(dim=0).view_as(mean) for part, mean in zip(whitened, means)]
        value, slopes, weights = q.loc.new_zeros(()), [0.0] * len(means), [0.0] * len(means)
        for node, mass in zip(*(part.flatten().tolist() for part in gauss_hermite(order, 1))):
            at = [mean.add(sd, alpha=node) for mean, sd in zip(means, sds)]
            own, *parts = self._by_predictors(at, graph=False)
            value = value + mass * own
            slopes, weights = (
                [a + mass * b for a, b in zip(*pair)] for pair in zip((slopes, weights), parts)
            )
        return _pulled_back(whitened, value, slopes, weights)

    def _predictors(self, x: Tensor) -> list[Tensor]:
        # Copies keep one predictor from counting as a function of another.
        return [part.clone() for part in Tape(self._predict)(x)]

    @torch.enable_grad()
    def _by_predictors(
        self, at: list[Tensor], *, graph: bool
    ) -> tuple[Tensor, list[Any], list[Any]]:
        """The value, and by each predictor its slope and minus its second derivative."""
        (value,) = self._finish(*(part.requires_grad_() for part in at))
        slopes = [slope(value, part, graph=True) for part in at]
        weights = [slope(-first.sum(), part, graph=graph) for first, part in zip(slopes, at)]
        return value.detach(), [first.detach() for first in slopes], weights

    @torch.no_grad()
    def _transposes(self, like: Tensor) -> list[Tensor]:
        """Each A', read off at points so far along the axes that b is lost in rounding."""
        if not self._matrices:
            far = 2.0**300
            rows = RecordedFunction(self._predict)(far * torch.eye(len(like)).to(like))
            self._matrices = [part.reshape(len(like), -1) / far for part in rows]
        return self._matrices


def _pulled_back(
    transposes: list[Tensor], value: Tensor, slopes: list[Any], weights: list[Any]
) -> Derivatives:
    gradients = [part @ first.flatten() for part, first in zip(transposes, slopes)]
    matrices = [part * weight.flatten() @ part.T for part, weight in zip(transposes, weights)]
    return value, sum(gradients[1:], gradients[0]), sum(matrices[1:], matrices[0])
