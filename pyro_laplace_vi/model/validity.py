"""What Pyro's validation would refuse, as tensors of flags.

Validation raises for a whole batch of points at once, so it is turned off while a model runs. Many
distributions then give a finite density to an impossible parameter or value. These checks say where
that has happened, so that the point can be given zero density.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..private_api import gamma_concentration, mask_of
from .format_1 import IGNORES_VALIDITY
from .supports import all_rightmost, elementwise, is_real, support_of, within_bounds

# The commonest distributions need no check: an impossible parameter makes their density NaN.
_SELF_CHECKING = (
    torch.distributions.Normal,
    torch.distributions.MultivariateNormal,
    torch.distributions.Cauchy,
    torch.distributions.Laplace,
    torch.distributions.Uniform,
)
# Nor do those that only pass a value on to their parts.
_NEED_NO_PATCH = (
    *_SELF_CHECKING,
    torch.distributions.Independent,
    torch.distributions.MixtureSameFamily,
    dist.MaskedDistribution,
    dist.Unit,
    dist.Delta,
)
# The log density of an impossible value. Unlike minus infinity, it vanishes when multiplied by 0.
IMPOSSIBLE = -1e290
# A log density of this size, with either sign, has such a term in it.
TOO_LARGE = 1e260


class ParameterCheck(NamedTuple):
    name: str
    constraint: constraints.Constraint
    valid: Tensor
    """It broadcasts to the batch shape of the distribution."""


def parameter_checks(fn: Any, *, every: bool = False) -> Iterator[ParameterCheck]:
    """A check of each parameter of a distribution, and of the distributions that it is built on.

    Without `every`, those are left out whose faults would make the density NaN anyway.
    """
    if IGNORES_VALIDITY.get() or (isinstance(fn, _SELF_CHECKING) and not every):
        return
    if isinstance(fn, dist.GammaGaussianHMM):
        yield ParameterCheck("concentration", constraints.positive, gamma_concentration(fn) > 0)
    parts = _parts(fn)
    for name, constraint in _constraints(fn).items():
        # A property reads a parameter of a part, if there are parts. A lazy one is never given.
        is_given = name in vars(fn) or (not parts and type(getattr(type(fn), name, 0)) is property)
        if not is_given or constraints.is_dependent(constraint):
            continue
        value = getattr(fn, name)
        if isinstance(value, Tensor) and (every or not is_real(constraint)):
            # Many users let a count be continuous, and its bounds are what keeps the density true.
            is_count = elementwise(constraint).is_discrete
            valid = within_bounds(constraint, value) if is_count else constraint.check(value)
            if valid is not None:
                yield ParameterCheck(name, constraint, _by_entry(valid, valid.shape, fn))
    for part in parts:
        for check in parameter_checks(part, every=every):
            yield check._replace(valid=_by_entry(check.valid, part.batch_shape, fn))


def within_support(fn: Any, value: Tensor) -> Tensor | None:
    """Which entries of the batch lie within the bounds of the support, or None if it has none."""
    if IGNORES_VALIDITY.get():
        return None
    if isinstance(fn, torch.distributions.Independent):
        return all_rightmost(within_support(fn.base_dist, value), fn.reinterpreted_batch_ndims)
    if isinstance(fn, dist.MaskedDistribution | ExpandedDistribution):
        return _or_masked(within_support(fn.base_dist, value), fn)
    if isinstance(fn, dist.MaskedMixture):
        first, second = (within_support(part, value) for part in (fn.component0, fn.component1))
        return torch.where(
            fn.mask, True if second is None else second, True if first is None else first
        )
    try:
        return within_bounds(support_of(fn), value)
    except AttributeError, NotImplementedError:  # It declares no support.
        return None


def may_leave_support(fn: Any) -> bool:
    """Whether a latent's bijection may reach further than its distribution does."""
    return isinstance(fn, dist.MaskedMixture) or any(map(may_leave_support, _parts(fn)))


def is_user_defined(fn: Any) -> bool:
    """Whether any part of a distribution is of a class that comes from neither Pyro nor torch."""
    is_known = type(fn).__module__.startswith(("pyro.", "torch."))
    return not is_known or any(map(is_user_defined, _parts(fn)))


@contextmanager
def checked_distributions() -> Iterator[None]:
    """Make distributions check themselves, for a model that calls their `log_prob` or `cdf`.

    The result is checked entry by entry, so a model may still mask or discard an impossible one.
    Torch has no hook for this. So each class is patched when it is first used, until this ends.
    """
    initialise, seen = Distribution.__init__, set()

    def initialise_and_patch(self: Distribution, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if (cls := type(self)) not in seen and not isinstance(self, _NEED_NO_PATCH):
            seen.add(cls)
            patches.enter_context(_replaced(cls, "log_prob", _checked_log_prob(cls.log_prob)))
            patches.enter_context(_replaced(cls, "cdf", _checked_cdf(cls.cdf)))

    with ExitStack() as patches:
        patches.enter_context(_replaced(Distribution, "__init__", initialise_and_patch))
        yield


@contextmanager
def _replaced(cls: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    own = vars(cls).get(name)
    setattr(cls, name, method)
    try:
        yield
    finally:
        delattr(cls, name) if own is None else setattr(cls, name, own)


def _checked_log_prob(log_prob: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        result, value = log_prob(self, *args, **kwargs), next(iter([*args, *kwargs.values()]), None)
        flags = [check.valid for check in parameter_checks(self)]
        for flag in [*flags, within_support(self, value) if isinstance(value, Tensor) else None]:
            result = result if flag is None else result.double().where(flag, IMPOSSIBLE)
        return result

    return checked


def _checked_cdf(cdf: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = cdf(self, *args, **kwargs)
        for check in parameter_checks(self):
            result = result.where(check.valid, torch.nan)
        return result

    return checked


def _parts(fn: Any) -> list[Distribution]:
    return [part for part in vars(fn).values() if isinstance(part, Distribution)]


def _constraints(fn: Any) -> dict[str, constraints.Constraint]:
    try:
        return fn.arg_constraints
    except AttributeError, NotImplementedError:
        return {}


def _by_entry(valid: Tensor, shape: torch.Size, fn: Any) -> Tensor:
    """Flags that broadcast to `shape`, reduced until they broadcast to the batch shape of `fn`."""
    batch = getattr(fn, "batch_shape", ())
    valid = all_rightmost(valid, max(len(shape) - len(batch), 0))
    lines_up = all(size in (1, full) for size, full in zip(valid.shape[::-1], batch[::-1]))
    return _or_masked(valid if lines_up else valid.all(), fn)


def _or_masked(valid: Any, fn: Any) -> Any:
    if valid is None or not isinstance(fn, dist.MaskedDistribution):
        return valid
    return valid | ~mask_of(fn)
