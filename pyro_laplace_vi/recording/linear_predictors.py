"""The Hessian of a concave recording as A' W A: one product in place of a gradient for each column.

The rules that prove concavity admit only sums of elementwise functions of linear predictors
A x + b. So the Hessian by the predictors is a diagonal W.
"""

import torch
from torch import Tensor

from ..gaussian.derivatives import slope
from .convexity import AFFINE, curvatures
from .function import RecordedFunction
from .graph import Graph, Tape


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

    @torch.enable_grad()
    def information(self, x: Tensor, *, graph: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The value, the gradient and minus the Hessian at one point."""
        x = x if x.requires_grad else x.detach().requires_grad_()
        # Copies keep one predictor from counting as a function of another.
        predictors = [part.clone() for part in Tape(self._predict)(x)]
        (value,) = self._finish(*predictors)
        gradient, information = torch.zeros_like(x), x.new_zeros(len(x), len(x))
        for predictor, transposed in zip(predictors, self._transposes(x)):
            slopes = slope(value, predictor, graph=True)
            weights = slope(-slopes.sum(), predictor, graph=graph).flatten()
            gradient = gradient + transposed @ slopes.detach().flatten()
            information = information + (transposed * weights) @ transposed.T
        return value.detach(), gradient, information

    @torch.no_grad()
    def _transposes(self, like: Tensor) -> list[Tensor]:
        """Each A', read off at points so far along the axes that b is lost in rounding."""
        if not self._matrices:
            far = 2.0**300
            rows = RecordedFunction(self._predict)(far * torch.eye(len(like)).to(like))
            self._matrices = [part.reshape(len(like), -1) / far for part in rows]
        return self._matrices
