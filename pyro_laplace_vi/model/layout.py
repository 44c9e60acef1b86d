"""Where each site of a model lives in the flat unconstrained vector."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from pyro.distributions.util import sum_rightmost
from torch import Tensor
from torch.distributions import Transform, constraints

from ..simulators.signature import Signature
from .rescaling import Rescaling
from .supports import Image, elementwise, is_real, support_of


@dataclass(frozen=True, eq=False)
class Site:
    """A continuous latent site."""

    name: str
    shape: torch.Size
    unconstrained_shape: torch.Size
    event_dim: int
    dtype: torch.dtype
    support: constraints.Constraint
    frames: tuple[Any, ...]
    """The vectorised plates around the site, with their subsample and full sizes."""
    moves: bool = False
    """Whether the support depends on other latents or on params."""
    active: Tensor | None = None
    """Over the batch shape, which entries count. The rest are masked out and get no coordinate."""
    rescaling: Rescaling | None = None

    @property
    def batch_shape(self) -> torch.Size:
        return self.shape[: len(self.shape) - self.event_dim]

    @property
    def unconstrained_event_dim(self) -> int:
        return len(self.unconstrained_shape) - len(self.batch_shape)

    @property
    def active_entries(self) -> Tensor:
        """`active` for each entry of the value."""
        active = torch.tensor(True) if self.active is None else self.active
        return active[(..., *[None] * self.event_dim)].expand(self.shape)

    @cached_property
    def positions(self) -> Tensor | None:
        """The active entries of the flattened unconstrained value, if some are not."""
        if self.active is None:
            return None
        active = self.active.reshape(self.batch_shape + (1,) * self.unconstrained_event_dim)
        return active.expand(self.unconstrained_shape).flatten().nonzero()[:, 0]

    @cached_property
    def size(self) -> int:
        positions = self.positions
        return math.prod(self.unconstrained_shape) if positions is None else len(positions)

    def support_in(self, fn: Any) -> constraints.Constraint:
        """The support in one run of the model, in which the site has this distribution."""
        return support_of(fn) if isinstance(elementwise(self.support), Image) else fn.support

    def unflatten(self, part: Tensor) -> Tensor:
        batch = part.shape[:-1]
        if self.positions is not None:
            zeros = part.new_zeros(*batch, math.prod(self.unconstrained_shape))
            part = zeros.index_copy(-1, self.positions, part)
        return part.reshape(batch + self.unconstrained_shape)

    def flatten(self, unconstrained: Tensor) -> Tensor:
        flat = unconstrained.expand(self.unconstrained_shape).reshape(-1)
        return flat if self.positions is None else flat[self.positions]

    def subsample(self, unconstrained: Tensor, dim: int, indices: Tensor) -> tuple[Site, Tensor]:
        """The site and its unconstrained value, cut down to some indices of the plate at `dim`."""
        indices = torch.as_tensor(indices)
        axis = len(self.batch_shape) + dim

        def cut(shape: torch.Size) -> torch.Size:
            return torch.Size([*shape[:axis], len(indices), *shape[axis + 1 :]])

        site = replace(
            self,
            shape=cut(self.shape),
            unconstrained_shape=cut(self.unconstrained_shape),
            active=None if self.active is None else self.active.index_select(dim, indices),
        )
        return site, unconstrained.index_select(dim - self.unconstrained_event_dim, indices)

    def log_jacobian(self, transform: Transform, unconstrained: Tensor, value: Tensor) -> Tensor:
        """The transform's log Jacobian for each entry of the batch shape."""
        terms = transform.log_abs_det_jacobian(unconstrained, value)
        terms = sum_rightmost(terms, self.event_dim - transform.codomain.event_dim)
        return terms if self.active is None else terms * self.active


class Call(NamedTuple):
    """One call of a simulator in a model's run."""

    inputs: Signature
    outputs: Signature
    example: Tensor
    """Flat outputs from one real run. They stand in wherever only shapes matter."""
    depth: int = 0
    """The length of the longest chain of calls that feed this one. Equals run at once."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A model's sites, in the order that it samples them."""

    sites: dict[str, Site]
    derived: dict[str, torch.Size] = field(default_factory=dict)
    """Deterministic and enumerated sites: they have values, but no coordinates."""
    enumerated: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()
    """The enumerated sites that the model itself does not mark for parallel enumeration."""
    fillers: dict[str, Tensor] = field(default_factory=dict)
    """For each masked observed site, a valid value to stand in for the masked-out ones."""
    minibatches: tuple[Any, ...] = ()
    """The frames of the plates that draw their own subsample."""
    calls: tuple[Call, ...] = ()
    simulated: frozenset[str] = frozenset()
    """The derived sites that depend on a simulator's outputs."""
    num_observed: int = 0
    plate_depth: int = 0
    dtype: torch.dtype = torch.float64
    """The widest type among the model's latents and observations."""
    has_own_densities: bool = False
    """Whether the model computes densities itself, in a factor or a distribution of its own."""
    needs_graph: bool = False
    """Whether the model calls autograd itself."""
    needs_promotion: bool = False
    """Whether it has float32 numbers, or converts a masked array."""

    @cached_property
    def sizes(self) -> list[int]:
        return [site.size for site in self.sites.values()]

    @cached_property
    def dim(self) -> int:
        return sum(self.sizes)

    @cached_property
    def calls_by_depth(self) -> list[list[int]]:
        depths = [call.depth for call in self.calls]
        return [[i for i, own in enumerate(depths) if own == depth] for depth in sorted({*depths})]

    @property
    def moving(self) -> list[str]:
        return [name for name, site in self.sites.items() if site.moves]

    @property
    def frames(self) -> list[Any]:
        """The vectorised plates around the latents."""
        return [frame for site in self.sites.values() for frame in site.frames]

    @property
    def has_subsampled_latents(self) -> bool:
        return any(frame.size != frame.full_size for frame in self.frames)

    @property
    def free_derived(self) -> dict[str, torch.Size]:
        """The derived sites that cost no simulator runs."""
        return {name: shape for name, shape in self.derived.items() if name not in self.simulated}

    @property
    def free_enumerated(self) -> list[str]:
        """The same for the enumerated sites."""
        return [name for name in self.enumerated if name not in self.simulated]

    def split(self, x: Tensor) -> dict[str, Tensor]:
        """Flat points to unconstrained values by site."""
        parts = x[..., : self.dim].split(self.sizes, -1)
        return {site.name: site.unflatten(part) for site, part in zip(self.sites.values(), parts)}

    def with_example_outputs(self, x: Tensor) -> Tensor:
        """Points followed by the example outputs of each simulator call."""
        return torch.cat([x, *(call.example.expand(*x.shape[:-1], -1) for call in self.calls)], -1)

    def constrained(self, like: Tensor) -> Tensor:
        """Which coordinates belong to a constrained site, and so have no units."""
        flags = like.new_tensor([not is_real(site.support) for site in self.sites.values()]).bool()
        return flags.repeat_interleave(torch.tensor(self.sizes, device=like.device))

    def leading(self, count: int) -> Tensor:
        """Coordinates that stand for all: the first of every site, then the second, and so on."""
        return torch.cat([torch.arange(size) for size in self.sizes]).argsort(stable=True)[:count]

    def site_of(self, coordinate: int) -> str:
        ends = torch.tensor(self.sizes).cumsum(0)
        return list(self.sites)[int((ends <= coordinate).sum())]
