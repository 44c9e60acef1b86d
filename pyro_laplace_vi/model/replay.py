"""One run of a model at a given point."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..errors import ModelError
from ..private_api import Message, unconstrained_leaf
from ..simulators.signature import Signature
from .data import as_tensor, observe
from .enumeration import Enumerate
from .layout import Layout, Site
from .program import Program
from .rescaling import unconstrained_prior
from .supports import bijection, is_real
from .validity import checked_distributions


class Finished(Exception):
    """Leaves a model once the wanted sites have been seen."""


class Replay(Messenger):
    """Gives a model the latents in `x` and records its sites, hidden from outer handlers.

    Supports are read from the running model, so they may depend on earlier latents. Params stay
    visible outside, which is how `SVI` finds them. Simulators never run: their outputs come from
    whatever follows the latents in `x`, or else from the layout's examples.
    """

    def __init__(
        self,
        layout: Layout,
        x: Tensor,
        discrete: Mapping[str, Tensor] | None = None,
        indices: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.layout = layout
        self.unconstrained = layout.split(x)
        self.outputs = x[layout.dim :]
        self.discrete = discrete
        self.simulators: list[Any] = []
        self.inputs: list[Tensor] = []
        self.last_call: int | None = None
        self.sites: dict[str, Message] = {}
        self.params: dict[str, Tensor] = {}
        self.indices = dict(indices or {})
        self.subsampled: list[str] = []
        self.given_rows: dict[str, Tensor] = {}
        """The indices that the model itself passes as a plate's `subsample`."""
        self.log_jacobians: list[Tensor] = []
        self.wanted: set[str] | None = None

    def run(self, program: Program, until: Collection[str] | None = None) -> Replay:
        """Run the whole program, or only until the named sites have values."""
        self.wanted = None if until is None else set(until)
        with suppress(Finished), ExitStack() as handlers:
            handlers.enter_context(self)
            if self.layout.has_own_densities:
                handlers.enter_context(checked_distributions())
            if self.layout.enumerated and self.discrete is None:
                handlers.enter_context(
                    Enumerate(self.layout.enumerated, -1 - self.layout.plate_depth)
                )
            program()
            # A subsampled sequential plate leaves sites out by design.
            for name in self.layout.sites if until is None else until:
                if name not in self.sites and not self.subsampled:
                    raise _changed_structure(name)
            if len(self.simulators) < len(self.layout.calls):
                raise _changed_calls()
        return self

    def inputs_up_to(self, program: Program, index: int) -> list[Tensor]:
        """Run as far as a simulator call, and return the flat inputs of each call until then."""
        self.last_call = index
        self.run(program)
        return self.inputs

    def _process_message(self, msg: Message) -> None:
        if msg["type"] == "param":
            return
        msg["stop"] = True
        if msg["type"] == "simulate":
            msg["value"] = self._simulate(*msg["args"])
        if msg["type"] != "sample":
            return
        name = msg["name"]
        if site_is_subsample(msg):
            if msg["value"] is not None:
                msg["value"] = self.given_rows[name] = torch.as_tensor(as_tensor(msg["value"]))
            elif len(self.indices.get(name, ())) == msg["fn"].subsample_size:
                msg["value"] = self.indices[name]
        elif msg["is_observed"]:
            observe(msg)
        elif name in self.layout.sites:
            msg["value"] = self._constrain(self.layout.sites[name], msg)
        elif self.discrete is not None and name in self.discrete:
            msg["value"] = self.discrete[name]
        elif name not in self.layout.enumerated:
            raise _changed_structure(name)

    def _postprocess_message(self, msg: Message) -> None:
        name = msg["name"]
        if msg["type"] == "param":
            self.params[name] = unconstrained_leaf(msg["value"])
        elif msg["type"] == "sample" and site_is_subsample(msg):
            self.indices[name] = msg["value"]
            if len(msg["value"]) < msg["fn"].size:
                self.subsampled.append(name)
        elif msg["type"] == "sample":
            self.sites[name] = msg
            if self.wanted is not None:
                self.wanted.discard(name)
                if not self.wanted:
                    raise Finished

    def _simulate(self, simulator: Any, inputs: list[Tensor]) -> Any:
        index, calls = len(self.simulators), self.layout.calls
        if index >= len(calls) or Signature.of_inputs(inputs) != calls[index].inputs:
            raise _changed_calls()
        self.simulators.append(simulator)
        if self.last_call is not None:
            self.inputs.append(torch.cat([value.double().reshape(-1) for value in inputs]))
        if index == self.last_call:
            raise Finished
        size = calls[index].outputs.size
        flat, self.outputs = self.outputs[:size], self.outputs[size:]
        return calls[index].outputs.tensors((flat if len(flat) else calls[index].example).clone())

    def _constrain(self, site: Site, msg: Message) -> Tensor:
        unconstrained, weight = self.unconstrained[site.name], 1.0
        for frame in msg["cond_indep_stack"]:
            if frame.size != frame.full_size:
                weight *= frame.full_size / frame.size
                if frame.vectorized:
                    site, unconstrained = site.subsample(
                        unconstrained, frame.dim, self.indices[frame.name]
                    )
        fn = msg["fn"]
        if fn.batch_shape + fn.event_shape != site.shape and not self.layout.enumerated:
            raise ModelError(
                f"Site {site.name!r} had shape {tuple(site.shape)} when the guide was set up and "
                f"has {tuple(fn.shape())} now. Make a new guide for data of a new size."
            )
        if site.rescaling is not None and (prior := unconstrained_prior(fn)):
            mean, sd = site.rescaling.moments(*prior[1:])
            unconstrained = mean + sd * unconstrained
            self.log_jacobians.append(sd.log())
        if is_real(support := site.support_in(fn)):
            return unconstrained
        transform = bijection(support)
        value = transform(unconstrained)
        self.log_jacobians.append(weight * site.log_jacobian(transform, unconstrained, value))
        return value


def _changed_calls() -> ModelError:
    return ModelError(
        "The model's simulator calls differ from those that the guide was set up with. Every run "
        "must make the same calls with inputs of the same shapes, and none may take an enumerated "
        "site."
    )


def _changed_structure(name: str) -> ModelError:
    return ModelError(
        f"Site {name!r} appears in some runs of the model and not in others. Every run must "
        "sample the same latents: sample it always, and choose with torch.where."
    )
