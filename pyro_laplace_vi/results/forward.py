"""One run of a model that is given a draw of its latents, and draws all its other sites."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..errors import ModelError
from ..model.data import as_tensor
from ..model.log_joint import is_factor
from ..model.prototype import plates_of
from ..private_api import Message


class Forward(Messenger):
    """Observed sites are drawn anew too.

    :param may_shorten: Whether a latent with fewer entries than in the fit has the first of them.
    """

    def __init__(self, known: Mapping[str, Tensor], may_shorten: bool) -> None:
        super().__init__()
        self.known, self.may_shorten = known, may_shorten
        self.values: dict[str, Any] = {}
        self.new: list[str] = []
        """The sites that are not just a copy of a known value."""
        self.plates: dict[str, set[str]] = {}
        self.factors: dict[str, Tensor] = {}
        self.observed: dict[str, Tensor] = {}

    def terms_of_priors(self) -> dict[str, Tensor]:
        """The factors and observed values which, if they depend on a new latent, shape its prior.

        A factor among rows of data, as for censoring, is a likelihood and shapes nothing.
        """
        of_latents = set().union(*(self.plates[name] for name in self.values if name in self.known))
        of_rows = set().union(*(self.plates[name] for name in self.values)) - of_latents
        factors = {name: v for name, v in self.factors.items() if not self.plates[name] & of_rows}
        return factors | self.observed

    def _process_message(self, msg: Message) -> None:
        msg["stop"] = msg["type"] != "param"
        if msg["type"] != "sample" or site_is_subsample(msg):
            return
        name, fn = msg["name"], msg["fn"]
        self.plates[name] = {frame.name for frame in plates_of(msg)}
        if is_factor(msg):
            self.factors[name] = fn.log_factor
            return
        base = fn.base_dist if isinstance(fn, dist.MaskedDistribution) else fn
        if name in self.known and not msg["is_observed"]:
            msg["value"] = self._from_known(name, fn)
        elif not (msg["is_observed"] and isinstance(base, dist.Delta)):
            if isinstance(observed := as_tensor(msg["value"]), Tensor):
                self.observed[name] = observed
            msg["value"] = _drawn(fn, observed)
        self.values[name] = msg["value"]
        self.new += [name] * (msg["value"] is not self.known.get(name))

    def _from_known(self, name: str, fn: Any) -> Tensor:
        known, shape = self.known[name], fn.batch_shape + fn.event_shape
        if shape == known.shape:
            return known
        if not known.is_floating_point() or fn.has_enumerate_support:  # These are of other rows.
            return _drawn(fn)
        sizes, batch = list(zip(shape, known.shape)), _without_events(fn).batch_shape
        if len(shape) != known.dim() or shape[len(batch) :] != known.shape[len(batch) :]:
            raise _other_shape(
                name,
                known,
                shape,
                "Its entries are drawn jointly, so new ones cannot be added. Draw them as a site "
                "of their own, given this one, in a function that you pass as model=.",
            )
        if not self.may_shorten and any(now < then for now, then in sizes):
            raise _other_shape(
                name,
                known,
                shape,
                "Keep the fitted groups or steps, and put any new ones after them. If none of its "
                "entries is an old one, give the site another name, and it is drawn anew.",
            )
        padding = [n for now, then in reversed(sizes) for n in (0, now - then)]
        is_old = torch.nn.functional.pad(torch.ones_like(known, dtype=torch.bool), padding)
        return torch.nn.functional.pad(known, padding).where(is_old, _drawn(fn))


def _other_shape(name: str, known: Tensor, shape: torch.Size, remedy: str) -> ModelError:
    return ModelError(
        f"Site {name!r} had shape {tuple(known.shape)} in the fit, and has {tuple(shape)} now. "
        f"{remedy}"
    )


def _without_events(fn: Any) -> Any:
    """The distribution with none of its `.to_event`."""
    while isinstance(fn, dist.Independent | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def _drawn(fn: Any, observed: Any = None) -> Tensor:
    """As many values as were observed, where one distribution has served them all."""
    rows = observed.shape[: observed.dim() - fn.event_dim] if isinstance(observed, Tensor) else ()
    with suppress(ValueError):  # The observations may be those of other rows.
        if (batch := np.broadcast_shapes(rows, fn.batch_shape)) != fn.batch_shape:
            fn = fn.expand(batch)
    fn = _without_events(fn)
    if type(fn) is dist.Beta:  # Torch's own sampler of these two does not run under vmap.
        pair = torch.stack([fn.concentration1, fn.concentration0], -1)
        return _normalised_gammas(pair)[..., 0]
    if type(fn) is dist.Binomial:  # Under vmap, its counts must be batched if its chances are.
        return dist.Binomial(fn.total_count + 0 * fn.probs, fn.probs).sample()
    is_dirichlet = type(fn) is dist.Dirichlet
    return _normalised_gammas(fn.concentration) if is_dirichlet else fn.sample()


def _normalised_gammas(concentration: Tensor) -> Tensor:
    gammas = dist.Gamma(concentration, 1.0).sample()
    return gammas / gammas.sum(-1, keepdim=True)
