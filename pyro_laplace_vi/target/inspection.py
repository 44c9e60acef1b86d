"""Learning a model's layout from a few runs."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import broadcast_shape
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median, init_to_sample
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..errors import CheckpointError, ModelError, SimulatorError
from ..simulators.ledger import OutOfRuns, current_ledger
from ..simulators.signature import Signature
from .batching import NUMERICAL_ERRORS, Batcher
from .checks import check_observed
from .density import log_joint, site_mask
from .layout import Call, Layout, Site
from .program import Program, as_tensor
from .promotion import Promotion
from .replay import Finished, Message, Replay
from .supports import bijection, has_tensor_bounds

InitFn = Callable[[Message], Tensor]

START_ATTEMPTS = 60


def inspect(program: Program, init_fn: InitFn, dim: int | None = None) -> tuple[Layout, Tensor]:
    """The model's layout, and the flat point that `init_fn` chooses.

    Given `dim`, the model is read only as far as the site that brings its latents to that size.
    """
    messages, start = _prototype(program, init_fn, dim)
    drawn = {f.name: f for m in messages.values() for f in _frames(m) if f.name in start.drawn}
    frames = {name: _frames(msg) for name, msg in messages.items()}
    local = [name for name, msg in messages.items() if _is_latent(msg) and _is_subsampled(msg)]
    if start.calls:
        local += [name for name, msg in messages.items() if drawn and _is_subsampled(msg)]
    if local:
        program = program.on_all_rows()
        try:
            messages, start = _prototype(program, init_fn, dim)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ModelError(
                f"Site {local[0]!r} is in a subsampled plate, and the model fails when "
                "that plate covers all rows. Pass the model all the data, and index it with the "
                "indices that the plate yields."
            ) from error
    latents = {name: msg for name, msg in messages.items() if _is_latent(msg)}
    if not latents:
        raise ModelError(
            "The model has no continuous latent sites, so there is nothing to fit. Declare each "
            "unknown with pyro.sample(name, prior)."
        )
    observed = {n: m for n, m in messages.items() if m["is_observed"] and not _is_derived(m)}
    for msg in observed.values():
        check_observed(msg, validate=dist.is_validation_enabled())
    starts = {name: _unconstrain(msg) for name, msg in latents.items()}
    values = [torch.as_tensor(msg["value"]) for msg in [*latents.values(), *observed.values()]]
    layout = Layout(
        sites={n: _site(m, starts[n], frames.get(n, _frames(m))) for n, m in latents.items()},
        derived={n: m["value"].shape for n, m in messages.items() if _is_derived(m)},
        enumerated=tuple(name for name, msg in messages.items() if _is_enumerated(msg)),
        fillers={n: filler for n, m in observed.items() if (filler := _filler(m)) is not None},
        minibatches=tuple(frame for frame in drawn.values() if frame.size != frame.full_size),
        calls=tuple(start.calls),
        num_observed=sum(torch.as_tensor(msg["value"]).numel() for msg in observed.values()),
        plate_depth=max(_depth(msg) for msg in messages.values()),
        dtype=max((v.dtype for v in values if v.is_floating_point()), key=lambda t: t.itemsize),
    )
    layout = _mark_moving_supports(program, layout, _flatten(layout, starts))
    layout = _drop_masked_entries(program, layout, latents, _flatten(layout, starts))
    layout = _mark_simulated(program, layout, _flatten(layout, starts))
    return layout, _flatten(layout, starts)


def _prototype(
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
        if _is_latent(msg) and not site_is_subsample(msg):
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


def _is_enumerated(msg: Message) -> bool:
    marked = not msg["is_observed"] and msg["infer"].get("enumerate") == "parallel"
    return marked and msg["fn"].has_enumerate_support


def _is_latent(msg: Message) -> bool:
    return not msg["is_observed"] and not _is_enumerated(msg)


def _is_derived(msg: Message) -> bool:
    """Enumerated, or computed from other sites by `pyro.deterministic` or a reparameteriser."""
    fn = msg["fn"]
    fn = fn.base_dist if isinstance(fn, dist.MaskedDistribution) else fn
    return _is_enumerated(msg) or (msg["is_observed"] and isinstance(fn, dist.Delta))


def _is_subsampled(msg: Message) -> bool:
    return any(frame.size != frame.full_size for frame in msg["cond_indep_stack"])


def _frames(msg: Message) -> tuple[Any, ...]:
    return tuple(frame for frame in msg["cond_indep_stack"] if frame.vectorized)


def _depth(msg: Message) -> int:
    plates = [-frame.dim for frame in _frames(msg)]
    return max([0 if _is_derived(msg) else len(msg["fn"].batch_shape), *plates])


def _unconstrain(msg: Message) -> Tensor:
    name, fn, value = msg["name"], msg["fn"], msg["value"]
    shape = fn.batch_shape + fn.event_shape
    try:
        value = value.expand(shape)
    except RuntimeError:
        raise ModelError(
            f"Site {name!r} has shape {tuple(shape)}, but init_loc_fn gave it a value of shape "
            f"{tuple(value.shape)}."
        ) from None
    start = bijection(fn.support).inv(value.double())
    if not start.isfinite().all() and getattr(msg["value"], "_pyro_custom_init", True):
        raise ModelError(f"Site {name!r} starts outside its support. Correct its init_loc_fn.")
    # The median of a very diffuse prior can round to the edge of its support.
    return start.nan_to_num(0.0, 0.0, 0.0)


def _site(msg: Message, start: Tensor, frames: tuple[Any, ...]) -> Site:
    fn, value = msg["fn"], msg["value"]
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    shape = torch.Size(fn.batch_shape + fn.event_shape)
    return Site(msg["name"], shape, start.shape, fn.event_dim, dtype, fn.support, frames)


def _filler(msg: Message) -> Tensor | None:
    """Any one observation that counts, if some do not."""
    counted, value = site_mask(msg), torch.as_tensor(msg["value"])
    if counted.dim() == 0 or isinstance(msg["fn"], dist.Unit):
        return None
    event_shape = value.shape[value.dim() - msg["fn"].event_dim :]
    batch_shape = broadcast_shape(counted.shape, value.shape[: value.dim() - len(event_shape)])
    valid = value.expand(batch_shape + event_shape)[counted.expand(batch_shape)]
    return valid[0].clone() if len(valid) else value.new_ones(event_shape)


def _flatten(layout: Layout, starts: dict[str, Tensor]) -> Tensor:
    return torch.cat([site.flatten(starts[name]) for name, site in layout.sites.items()])


def _nearby(x: Tensor) -> Tensor:
    """A point close to `x` with none of its symmetries."""
    offsets = torch.arange(1, len(x) + 1, dtype=x.dtype, device=x.device).sin()
    return x + 0.01 * offsets * (1 + x.abs())


def _mark_moving_supports(program: Program, layout: Layout, x: Tensor) -> Layout:
    suspects = [name for name, site in layout.sites.items() if has_tensor_bounds(site.support)]
    if not suspects:
        return layout

    def centres(point: Tensor) -> list[Tensor]:
        run = Replay(layout, point).run(program, until=suspects)
        supports = {name: run.sites[name]["fn"].support for name in suspects}
        return [bijection(supports[n])(torch.ones_like(run.unconstrained[n])) for n in suspects]

    with torch.enable_grad(), poutine.block():
        pairs = Batcher(vectorised=False, promote=True).map(centres, torch.stack([x, _nearby(x)]))
    sites = dict(layout.sites)
    for name, pair in zip(suspects, pairs):
        if pair.shape[1:] != sites[name].shape:
            raise ModelError(
                f"The support of site {name!r} depends on an enumerated site. Sample it on a "
                "fixed support and transform the value."
            )
        sites[name] = replace(sites[name], moves=pair.requires_grad or not torch.equal(*pair))
    return replace(layout, sites=sites)


def _mark_simulated(program: Program, layout: Layout, x: Tensor) -> Layout:
    """Find what depends on simulator outputs, and refuse what would need their gradients."""
    if not layout.calls:
        return layout

    def values(point: Tensor) -> dict[str, Tensor]:
        run = Replay(layout, point).run(program)
        for index, simulator in enumerate(run.simulators if run.params else ()):
            if Replay(layout, point).inputs_of_call(program, index).requires_grad:
                raise ModelError(
                    f"Simulator {simulator.name!r} takes a pyro.param, which needs gradients to be "
                    "trained. Make it a sample site with a wide prior."
                )
        return {name: run.sites[name]["value"] for name in [*layout.sites, *layout.derived]}

    row = layout.rehearsal(x)
    other = torch.cat([x, _nearby(row[len(x) :])])
    with torch.enable_grad(), poutine.block():
        pairs = Batcher(vectorised=False, promote=True).map(values, torch.stack([row, other]))
    changed = {name for name, pair in pairs.items() if not torch.equal(*pair)}
    if bounded := sorted(changed & layout.sites.keys()):
        raise ModelError(
            f"The support of site {bounded[0]!r} depends on a simulator's outputs. Sample it on a "
            "fixed support and transform the value."
        )
    return replace(layout, simulated=frozenset(layout.derived if layout.enumerated else changed))


def _drop_masked_entries(
    program: Program, layout: Layout, latents: dict[str, Message], x: Tensor
) -> Layout:
    """Give no coordinate to latent entries that neither have a prior nor affect anything."""
    masks = {name: site_mask(msg) for name, msg in latents.items()}
    masks = {name: mask for name, mask in masks.items() if mask.dim() and not mask.all()}
    # `obs_mask` never uses the entries it masks. A user's own mask may mean a flat prior.
    doubtful = [name for name in masks if not name.endswith("_unobserved")]
    slopes = layout.split(_slope_without_jacobians(program, layout, x)) if doubtful else {}
    sites = dict(layout.sites)
    for name, mask in masks.items():
        active = mask.expand(sites[name].batch_shape)
        if name in doubtful:
            active = active | (slopes[name] != 0).reshape(*active.shape, -1).any(-1)
        sites[name] = replace(sites[name], active=active.clone())
    layout = replace(layout, sites=sites)
    if not layout.dim:
        raise ModelError(f"Every entry of {sorted(sites)} is masked out: there is nothing to fit.")
    return layout


def _slope_without_jacobians(program: Program, layout: Layout, x: Tensor) -> Tensor:
    def density(point: Tensor) -> Tensor:
        run = Replay(layout, point).run(program)
        run.log_jacobians.clear()
        return log_joint(run)

    points = _nearby(x)[None].requires_grad_()
    with torch.enable_grad(), poutine.block():
        value = Batcher(vectorised=False, promote=True).map(density, points)
        return torch.autograd.grad(value.sum(), points)[0][0]
