"""A model's first run, which shows its sites."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median, init_to_sample
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..errors import CheckpointError, ModelError, SimulatorError
from ..simulators.ledger import OutOfRuns, current_ledger
from ..simulators.signature import Signature
from .batching import NUMERICAL_ERRORS
from .layout import Call
from .program import Program, as_tensor
from .promotion import Promotion
from .replay import Finished, Message
from .supports import bijection

InitFn = Callable[[Message], Tensor]

START_ATTEMPTS = 60


def prototype(
    program: Program, init_fn: InitFn, dim: int | None
) -> tuple[dict[str, Message], "_Start"]:
    """Run the model once, in its own dtype, and return its sample sites and what watched it."""
    failure: Exception | None = None
    for attempt in range(START_ATTEMPTS):
        # A random start may be one that the model cannot take. Later ones range more widely.
        start = _Start(
            init_to_sample if attempt > 1 and init_fn is init_to_median else init_fn, dim
        )
        try:
            with (
                suppress(Finished),
                warnings.catch_warnings(),
                torch.no_grad(),
                dist.util.validation_enabled(False),
                Promotion(),
                poutine.block(expose_types=["param"]),
                poutine.trace() as tracer,
                start,
            ):
                warnings.filterwarnings("ignore", "Singular sample")  # Wishart's, on valid draws.
                program()
            break
        except (*NUMERICAL_ERRORS, SimulatorError) as error:
            failure = error
            if isinstance(error, ModelError | CheckpointError) or attempt == START_ATTEMPTS - 1:
                raise
        except OutOfRuns:
            raise failure or SimulatorError(
                "max_runs is too small for one run of the model."
            ) from None
    nodes = tracer.trace.nodes.items()
    sites = {n: msg for n, msg in nodes if msg["type"] == "sample" and not site_is_subsample(msg)}
    return sites, start


class _Start(InitMessenger):
    """Applies an init function, also to sites that cannot be sampled."""

    def __init__(self, init_fn: InitFn, dim: int | None) -> None:
        super().__init__(init_fn)
        self.missing = math.inf if dim is None else dim
        self.calls: list[Call] = []
        self.drawn: set[str] = set()

    def _pyro_simulate(self, msg: Message) -> None:
        simulator, inputs = msg["args"]
        signature = Signature.of_inputs(inputs)
        if (known := current_ledger().example(len(self.calls))) is not None:
            outputs, example = known
            msg.update(value=outputs.tensors(example.clone()), stop=True)
        else:
            msg.update(value=simulator.run_directly(inputs), stop=True)
            flat = torch.cat([value.double().reshape(1, -1) for value in inputs], -1)
            outputs, (example,) = simulator.run(signature, flat)
        self.calls.append(Call(signature, outputs, example))

    def _pyro_sample(self, msg: Message) -> None:
        if not self.missing:
            raise Finished
        if site_is_subsample(msg) and msg["value"] is None:
            self.drawn.add(msg["name"])
        if msg["value"] is not None or site_is_subsample(msg):
            msg["value"] = as_tensor(msg["value"])
            return
        fn = msg["fn"]
        if fn.support.is_discrete or isinstance(fn, dist.Delta):
            return  # A reparameteriser may yet replace the site, so it is judged later.
        try:
            value = self.init_fn(msg)
        except NotImplementedError:
            value = None
        if value is None and _can_unconstrain(fn):
            transform = bijection(fn.support)
            value = transform(torch.zeros(transform.inverse_shape(fn.batch_shape + fn.event_shape)))
            value._pyro_custom_init = False
        elif value is not None and not isinstance(value, Tensor):
            value = torch.as_tensor(value, dtype=torch.get_default_dtype())
        msg["value"] = value

    def _pyro_post_sample(self, msg: Message) -> None:
        if is_latent(msg) and not site_is_subsample(msg):
            _check_latent(msg)
            self.missing -= bijection(msg["fn"].support).inv(msg["value"]).numel()


def _check_latent(msg: Message) -> None:
    name, fn = msg["name"], msg["fn"]
    if isinstance(fn, dist.Delta):
        raise ModelError(f"Site {name!r} is an unobserved Delta. Use pyro.deterministic for it.")
    if fn.support.is_discrete:
        remedy = (
            'mark it with infer={"enumerate": "parallel"} to sum it out'
            if fn.has_enumerate_support
            else "its support cannot be enumerated, so sum it out by hand or make it continuous"
        )
        raise ModelError(f"Site {name!r} is a discrete latent. Observe it with obs=; or {remedy}.")
    if not _can_unconstrain(fn):
        raise ModelError(
            f"Site {name!r} has support {fn.support}, which has no map to unconstrained space. "
            "Express it through other sites, for example with poutine.reparam."
        )


def _can_unconstrain(fn: dist.Distribution) -> bool:
    try:
        bijection(fn.support)
    except NotImplementedError:
        return False
    return True


def is_enumerated(msg: Message) -> bool:
    marked = not msg["is_observed"] and msg["infer"].get("enumerate") == "parallel"
    return marked and msg["fn"].has_enumerate_support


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
