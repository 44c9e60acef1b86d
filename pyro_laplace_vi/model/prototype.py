"""A model's first run, which shows its sites."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median, init_to_sample
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..errors import CheckpointError, ModelError, SimulatorError, SimulatorStopped
from ..private_api import Message, as_default_start, without_function_modes
from ..simulators.ledger import OutOfRuns, current_ledger
from ..simulators.signature import Signature
from ..simulators.simulator import output_dtype
from .batching import NUMERICAL_ERRORS
from .data import as_tensor, observe
from .layout import Call
from .program import Program
from .promotion import Promotion
from .replay import Finished
from .supports import bijection

InitFn = Callable[[Message], Tensor]

START_ATTEMPTS = 60


class Prototype(NamedTuple):
    sites: dict[str, Message]
    drawn: set[str]
    """The plates that draw their own rows."""
    needs_graph: bool
    needs_promotion: bool


def prototype(
    program: Program, init_fn: InitFn, dim: int | None, calls: list[Call], *, afresh: bool = False
) -> Prototype:
    """Run the model once, in its own dtype.

    :param calls: Is filled with the simulator calls, even if the model fails after them.
    :param afresh: Whether simulators must run even where they have run before.
    """
    errors: list[Exception] = []
    failure = Exception()
    # A model that calls autograd needs a graph, and some modules need their dtypes to agree.
    for with_graph, hides_float32 in [(False, False), (True, False), (True, True)]:
        for attempt in range(START_ATTEMPTS):
            # A random start may be one that the model cannot take. Later ones range more widely.
            is_wide = (attempt > 1 or afresh) and init_fn is init_to_median
            start = _Start(init_to_sample if is_wide else init_fn, dim, program, with_graph)
            calls.clear()
            start.calls, start.afresh = calls, afresh
            try:
                promotion = Promotion(hides_float32=hides_float32)
                with torch.set_grad_enabled(with_graph), promotion:
                    sites = _sites(program, start)
                has_promoted = promotion.copies.has_widened or promotion.has_unmasked
                return Prototype(sites, start.drawn, with_graph, has_promoted)
            except ModelError, CheckpointError, SimulatorStopped:
                raise
            except OutOfRuns as error:
                raise failure if attempt else error from None
            except (*NUMERICAL_ERRORS, SimulatorError) as error:
                failure = error
            except RuntimeError as error:
                failure = error
                break
        if start.has_simulated:  # Each further try would cost runs.
            raise failure
        errors.append(failure)
    raise errors[0]


def _sites(program: Program, start: _Start) -> dict[str, Message]:
    with (
        suppress(Finished),
        warnings.catch_warnings(),
        dist.util.validation_enabled(False),
        poutine.block(expose_types=["param"]),
        poutine.trace() as tracer,
        start,
    ):
        warnings.filterwarnings("ignore", "Singular sample")  # Wishart's, on valid draws.
        current_ledger().count_evaluations(1)
        program()
    nodes = tracer.trace.nodes.items()
    return {n: msg for n, msg in nodes if msg["type"] == "sample" and not site_is_subsample(msg)}


class _Start(InitMessenger):
    """Applies an init function, also to sites that cannot be sampled."""

    def __init__(
        self, init_fn: InitFn, dim: int | None, program: Program, with_graph: bool
    ) -> None:
        super().__init__(init_fn)
        self.missing = math.inf if dim is None else dim
        self.program, self.with_graph = program, with_graph
        self.calls: list[Call] = []
        self.known: dict[tuple[Any, Signature], tuple[Signature, Tensor]] = {}
        """One run of a solver shows the shapes for all of its calls."""
        self.drawn: set[str] = set()
        self.afresh = self.has_simulated = False

    def _pyro_simulate(self, msg: Message) -> None:
        simulator, inputs = msg["args"]
        signature, self.has_simulated = Signature.of_inputs(inputs), True
        known = current_ledger().example(len(self.calls)) or self.known.get((simulator, signature))
        if known is None:
            with without_function_modes():  # The solver must not be promoted.
                known = simulator.run_once(inputs, afresh=self.afresh)
            self.known[simulator, signature] = known
        outputs, example = known[0], known[1].to(inputs[0].device if inputs else None)
        msg.update(value=outputs.tensors(example.to(output_dtype(inputs), copy=True)), stop=True)
        self.calls.append(Call(signature, outputs, example))

    def _pyro_sample(self, msg: Message) -> None:
        if not self.missing:
            raise Finished
        if site_is_subsample(msg) and msg["value"] is None:
            self.drawn.add(msg["name"])
        if msg["is_observed"]:
            observe(msg)
        if msg["value"] is not None or site_is_subsample(msg):
            msg["value"] = as_tensor(msg["value"])
            return
        fn, support = msg["fn"], self.program.support_of(msg["fn"])
        if support.is_discrete or isinstance(fn, dist.Delta):
            return  # A reparameteriser may yet replace the site, so it is judged later.
        try:
            with torch.no_grad():
                value = self.init_fn(msg)
        except NotImplementedError:
            value = None
        if value is None and _can_unconstrain(support):
            transform = bijection(support)
            shape = transform.inverse_shape(fn.batch_shape + fn.event_shape)
            value = as_default_start(transform(torch.zeros(shape, device=self.program.device)))
        elif value is not None and not isinstance(value, Tensor):
            value = torch.as_tensor(
                value, dtype=torch.get_default_dtype(), device=self.program.device
            )
        if self.with_graph and value is not None:
            value = value.detach().requires_grad_()
        msg["value"] = value

    def _pyro_post_sample(self, msg: Message) -> None:
        if is_latent(msg) and not site_is_subsample(msg):
            _check_latent(msg, support := self.program.support_of(msg["fn"]))
            self.missing -= bijection(support).inv(msg["value"]).numel()


def _check_latent(msg: Message, support: Any) -> None:
    name, fn = msg["name"], msg["fn"]
    if isinstance(fn, dist.Delta):
        raise ModelError(f"Site {name!r} is an unobserved Delta. Use pyro.deterministic for it.")
    if support.is_discrete:
        remedy = (
            "use a pyro.plate in place of its .to_event()"
            if isinstance(fn, dist.Independent) and fn.base_dist.has_enumerate_support
            else "sum it out by hand, or make it continuous"
        )
        raise ModelError(
            f"Site {name!r} is a discrete latent whose values cannot be enumerated. Observe it "
            f"with obs=, or {remedy}. See https://pyro.ai/examples/enumeration.html."
        )
    if not _can_unconstrain(support):
        raise ModelError(
            f"Site {name!r} has support {support}, which has no map to unconstrained space. "
            "Express it through other sites, with poutine.reparam and, on a sphere, "
            "ProjectedNormalReparam."
        )


def _can_unconstrain(support: Any) -> bool:
    try:
        bijection(support)
    except NotImplementedError:
        return False
    return True


def is_enumerated(msg: Message) -> bool:
    return not msg["is_observed"] and msg["fn"].has_enumerate_support


def is_unmarked(msg: Message) -> bool:
    return is_enumerated(msg) and msg["infer"].get("enumerate") != "parallel"


def is_latent(msg: Message) -> bool:
    return not msg["is_observed"] and not is_enumerated(msg)


def is_derived(msg: Message) -> bool:
    """Enumerated, or computed from other sites by `pyro.deterministic` or a reparameteriser."""
    fn = msg["fn"]
    fn = fn.base_dist if isinstance(fn, dist.MaskedDistribution) else fn
    return is_enumerated(msg) or (msg["is_observed"] and isinstance(fn, dist.Delta))


def is_subsampled(msg: Message) -> bool:
    return any(frame.size != frame.full_size for frame in msg["cond_indep_stack"])


def plates_of(msg: Message) -> tuple[Any, ...]:
    return tuple(frame for frame in msg["cond_indep_stack"] if frame.vectorized)


def depth_of(msg: Message) -> int:
    plates = [-frame.dim for frame in plates_of(msg)]
    return max([0 if is_derived(msg) else len(msg["fn"].batch_shape), *plates])
