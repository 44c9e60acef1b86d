"""What all our guides share: the layout, the sample sites, the params and pickling."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoContinuous, AutoGuide, init_to_median
from pyro.nn import PyroModule, PyroParam
from pyro.nn.module import pyro_method
from torch import Tensor
from torch.distributions import constraints

from ...gaussian.draws import standard_normal
from ...gaussian.estimate import Estimate
from ...gaussian.families import Gaussian
from ...model.density import Density
from ...model.inspection import inspect
from ...model.layout import Layout, Site
from ...model.program import Model, Program
from ...model.prototype import InitFn
from ...model.replay import Message
from ...model.supports import Image, bijection, elementwise
from ...model.values import constrain, site_values
from ...seeding import seeded
from ...simulators.ledger import Ledger
from .. import store

# Quantiles that have no closed form come from this many quasi-random draws.
QUANTILE_DRAWS = 4096


class BaseGuide(AutoContinuous):
    """An autoguide over one flat float64 vector of unconstrained latents."""

    layout: Layout
    _sized_param = "loc"
    """A stored vector with an entry for each latent coordinate."""
    covariance_follows_mean = False

    def __init__(
        self,
        model: Model,
        init_loc_fn: InitFn = init_to_median,
        *,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        AutoGuide.__init__(self, model, create_plates=create_plates)
        self.init_loc_fn = init_loc_fn
        self.has_given_start = init_loc_fn is not init_to_median
        self._starts_afresh = self.has_given_start
        self.model_params = store.ModelParams()
        """The model's params as `fit` trained them, put back in the store when the guide runs."""
        self.memory: dict[str, store.Entry] = {}
        self.objective: Any = None
        """Left here by one of our losses for one of our optimisers, as `SVI` passes only params."""
        self._program: Program | None = None
        self._model_id = id(getattr(model, "__func__", model))

    @abstractmethod
    def _create_params(self, start: Tensor, program: Program) -> None: ...

    @abstractmethod
    def gaussian(self) -> Gaussian:
        """The guide's current Gaussian, detached."""

    @abstractmethod
    def move_to(self, gaussian: Gaussian) -> None:
        """Write a Gaussian into the params, in place."""

    # Our losses and optimisers move a guide through the methods from here to `from_gradients`.

    @property
    def core(self) -> "BaseGuide":
        """The guide whose Gaussian is optimised."""
        return self

    def core_coordinates(self) -> Tensor | slice:
        """The flat coordinates that the core's Gaussian covers."""
        return slice(None)

    def resample_locals(self, x: Tensor) -> Tensor:
        """Correct the coordinates that the core's Gaussian does not cover."""
        return x

    def marginal(self, density: Density, *, is_noisy: bool = False) -> Density:
        """The density that the core's Gaussian approximates, or a cheap, noisy estimate of it."""
        return density

    def train_on(self, density: Density) -> None:
        """Take note of the data that `fit` is about to use."""

    def refresh(self) -> None:
        """Bring up to date, during training, whatever follows from the params."""

    def finish(self) -> None:
        """The same, to full accuracy, at the end of a fit."""

    def live(self, density: Density | None) -> Gaussian:
        """The Gaussian with its graph. With a density, this is a training step on it."""
        raise NotImplementedError

    def current(self, density: Density, *, is_noisy: bool) -> Gaussian:
        """The Gaussian at which to estimate the ELBO on this density, with new or fixed draws."""
        return self.gaussian()

    def chart(self, estimate: Estimate, params: list[Tensor]) -> Estimate:
        """An estimate at `current`, in the coordinates in which this guide can step."""
        return estimate

    def kept(self, estimate: Estimate, density: Density) -> None:
        """A step is about to be taken from this estimate."""

    def take(self, estimate: Estimate, step: Tensor) -> None:
        """Take a step from where the estimate was made."""
        raise NotImplementedError

    def linearised(self, estimate: Estimate) -> Tensor:
        """A scalar whose gradient by the params is the estimate's."""
        raise NotImplementedError

    def from_gradients(self) -> Estimate:
        """The inverse of `linearised`, from the gradients that one of Pyro's losses left."""
        raise NotImplementedError

    @pyro_method
    def set_up(self, *args: Any, **kwargs: Any) -> None:
        """Inspect the model and create the params, unless that has been done."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        program = Program(self.model, args, kwargs)
        with Ledger().open():  # A simulator checks its old runs against the solver as it is now.
            self.build(program, *inspect(program, self.init_loc_fn, self._loaded_dim()))

    @pyro_method
    def build(self, program: Program, layout: Layout, start: Tensor) -> None:
        """Create the params, for a model that has been inspected."""
        self.layout, self.latent_dim = layout, layout.dim
        frames = [frame for site in self.layout.sites.values() for frame in site.frames]
        self._prototype_frames = {frame.name: frame for frame in frames}
        if self.layout.moving:
            subsampled = any(frame.size != frame.full_size for frame in frames)
            self._program = program.on_all_rows(even_given=True) if subsampled else program
        self._create_params(start, program)
        self.plates = {frame.name: frame for frame in frames}  # `NeuTraReparam` reads their dims.
        self.prototype_trace = poutine.Trace()
        for site in self.layout.sites.values():
            self.prototype_trace.add_node(site.name, **_prototype_node(site))

    def _loaded_dim(self) -> int | None:
        """The dimension of loaded params, if the first call is a prediction.

        Such a call passes None for the observations, which then look like further latents.
        """
        if not self._is_loaded(self._sized_param) or poutine.get_mask() is not False:
            return None
        return len(pyro.get_param_store()[self._pyro_get_fullname(self._sized_param)])

    def _is_loaded(self, name: str) -> bool:
        found = store.stored(self._pyro_get_fullname(name))
        return found is not None and found.leaf not in store.owners

    def _add_memory(self, name: str, value: Tensor) -> None:
        """Keep an untrained tensor in the param store, so that it is saved with the rest."""
        self.memory[name] = store.Entry(value.detach().clone(), constraints.real)

    def recall(self, name: str) -> Tensor:
        self.leaves()
        return self.memory[name].leaf.detach()

    def remember(self, **values: Tensor) -> None:
        self.leaves()
        for name, value in values.items():
            self.memory[name].leaf.data = value.detach()

    def _add_param(
        self, name: str, value: Tensor, constraint: constraints.Constraint = constraints.real
    ) -> None:
        full_name = self._pyro_get_fullname(name)
        found = store.stored(full_name)
        if found is not None and found.leaf in store.owners:
            # As with Pyro's guides, a new guide for the same model carries on from the last one.
            same_model = store.owners[found.leaf].model_id == self._model_id
            if same_model and found.leaf.shape == value.shape and not self._starts_afresh:
                value = torch.distributions.transform_to(constraint)(found.leaf.detach()).clone()
        with pyro.get_param_store().scope(), poutine.block():
            setattr(self, name, PyroParam(value.clone(), constraint))

    @pyro_method
    def leaves(self) -> dict[str, Tensor]:
        """The unconstrained params, reconciled with the param store."""
        self.model_params.claim(self)
        owner, leaves = store.Owner(weakref.ref(self), self._model_id), {}
        for name, entry in self.memory.items():
            self.memory[name] = store.claim(
                self._pyro_get_fullname(name), entry, owner, any_rows=True
            )
        for name, (constraint, _) in self._pyro_params.items():
            key = f"{name}_unconstrained"
            entry = store.Entry(self._parameters[key], constraint)
            leaves[name] = store.claim(self._pyro_get_fullname(name), entry, owner).leaf
            if leaves[name] is not entry.leaf:
                getattr(self, name)  # PyroModule adopts the store's tensor when it reads it.
                leaves[name] = self._parameters[key]
                store.owners[leaves[name]] = owner
        return leaves

    @pyro_method
    def announce_params(self) -> None:
        """Show the params to `SVI`, which trains only those that it sees being read."""
        for name in self.leaves():
            getattr(self, name)

    def all_leaves(self) -> dict[str, Tensor]:
        """The guide's unconstrained params and, after a `fit`, the model's."""
        own = {f"guide.{name}": leaf for name, leaf in self.leaves().items()}
        own |= {f"memory.{name}": entry.leaf for name, entry in self.memory.items()}
        return own | {f"model.{name}": entry.leaf for name, entry in self.model_params.items()}

    def options(self) -> dict[str, Any] | None:
        """The arguments that rebuild this guide, or None if one of them is a function."""
        return {}

    def centre(self) -> Tensor:
        """A flat unconstrained point at or near the centre of the guide."""
        return self.gaussian().loc

    def median_point(self) -> Tensor:
        return self.centre()

    def draw(self, z: Tensor) -> Tensor:
        """Standard normal rows to flat unconstrained draws."""
        return self.gaussian().unwhiten(z)

    def core_values(self, z: Tensor) -> dict[str, Tensor]:
        """Standard normal rows of the core's Gaussian to the values of its sites."""
        x = self.gaussian().unwhiten(z)
        return site_values(self._program, self.layout, x, list(self.layout.sites))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self.set_up(*args, **kwargs)
        self.core.objective = None  # Whatever loss is running now is not the one that left it.
        plates = self._create_plates(*args, **kwargs)
        latent = self.sample_latent(*args, **kwargs)
        values = {}
        for site, value, log_jacobian in self._constrain(latent, poutine.get_mask() is not False):
            with ExitStack() as stack:
                for frame in site.frames:
                    plate = stack.enter_context(plates[frame.name])
                    if len(plate) != frame.full_size:
                        value = value.index_select(frame.dim - site.event_dim, plate)
                        log_jacobian = log_jacobian.index_select(frame.dim, plate)
                delta = dist.Delta(value.to(site.dtype), -log_jacobian, site.event_dim)
                values[site.name] = pyro.sample(site.name, delta)
        return values

    def get_base_dist(self) -> dist.Distribution:
        return dist.Normal(self.centre().new_zeros(self.latent_dim), 1.0).to_event(1)

    def _constrain(
        self, latent: Tensor, with_jacobians: bool
    ) -> Iterator[tuple[Site, Tensor, Tensor]]:
        """Each site with its value and log Jacobian, shaped for the plates around `latent`."""
        rows = latent.reshape(-1, self.latent_dim)
        moving = constrain(self._program, self.layout, rows) if self._program else {}
        for name, unconstrained in self.layout.split(rows).items():
            site = self.layout.sites[name]
            if name in moving:
                value, log_jacobian = moving[name]
            else:
                transform = bijection(site.support)
                value = transform(unconstrained)
                log_jacobian = rows.new_zeros(len(rows), *site.batch_shape)
                if with_jacobians:
                    log_jacobian = site.log_jacobian(transform, unconstrained, value)
            outer = _outer_shape(latent, site)
            yield (
                site,
                value.reshape(outer + site.shape),
                log_jacobian.reshape(outer + site.batch_shape),
            )

    def _unpack_latent(self, latent: Tensor) -> Iterator[tuple[Message, Tensor]]:
        # `NeuTraReparam` reads this.
        for name, unconstrained in self.layout.split(latent).items():
            site, node = self.layout.sites[name], self.prototype_trace.nodes[name]
            if site.moves:
                support = _SupportAt(self, latent, name)
                node = {**node, "fn": dist.ImproperUniform(support, (), ())}
            shape = _outer_shape(latent, site) + site.unconstrained_shape
            yield node, unconstrained.reshape(shape).to(site.dtype)

    def _values(self, rows: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        values = site_values(self._program, self.layout, rows, names)
        return {name: value.to(self.layout.sites[name].dtype) for name, value in values.items()}

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The value of each latent at the centre of the guide."""
        self.set_up(*args, **kwargs)
        centre = self.median_point()[None]
        return {n: value[0] for n, value in self._values(centre, list(self.layout.sites)).items()}

    @torch.no_grad()
    def quantiles(self, quantiles: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The marginal quantiles of each entry of each latent, stacked on a first dimension."""
        self.set_up(*args, **kwargs)
        gaussian = self.gaussian()
        levels = torch.as_tensor(quantiles, dtype=torch.float64).to(gaussian.loc).reshape(-1)
        signs = {name: self._monotone_sign(site) for name, site in self.layout.sites.items()}
        found: dict[str, Tensor] = {}
        for sign in {1, -1} & set(signs.values()):
            rows = gaussian.loc + sign * torch.special.ndtri(levels)[:, None] * gaussian.sd
            found |= self._values(rows, [name for name in signs if signs[name] == sign])
        if mixing := [name for name in signs if not signs[name]]:
            with seeded(0):
                z = standard_normal(QUANTILE_DRAWS, self.centre())
            ranks = (levels * (QUANTILE_DRAWS - 1)).round().long()
            found |= {
                n: v.sort(0).values[ranks] for n, v in self._values(self.draw(z), mixing).items()
            }
        return {name: found[name] for name in self.layout.sites}

    def _monotone_sign(self, site: Site) -> int:
        """1 or -1 if each entry is a rising or falling function of one Gaussian, and else 0."""
        support = elementwise(site.support)
        if site.moves or support.event_dim or isinstance(support, Image):
            return 0
        return -1 if isinstance(support, constraints.less_than) else 1

    def snapshot(self) -> Self:
        """A copy that stays as this guide is now. Unlike a pickled one, it keeps its model."""
        twin = deepcopy(self)
        twin._model, twin.init_loc_fn = self._model, self.init_loc_fn
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # AutoGuide's version takes the model away from the original too.
        state = {**PyroModule.__getstate__(self), "master": None, "objective": None}
        for entry in [*self.model_params.values(), *self.memory.values()]:
            vars(entry.leaf).pop("unconstrained", None)
        if self.prototype_trace is not None:
            state.update(_model=(None,), init_loc_fn=None)
        return state


def _outer_shape(latent: Tensor, site: Site) -> torch.Size:
    """The batch shape of `latent`, less the singleton dimensions that the site's plates fill."""
    batch = latent.shape[:-1]
    cut = max(len(batch) - len(site.batch_shape), 0)
    return batch[:cut] if batch[cut:].numel() == 1 else batch


def _prototype_node(site: Site) -> Message:
    """A stand-in for the model's site that holds none of its data."""
    return {
        "type": "sample",
        "name": site.name,
        "is_observed": False,
        "infer": {},
        "fn": dist.ImproperUniform(
            site.support, site.batch_shape, site.shape[len(site.batch_shape) :]
        ),
        "value": torch.zeros((), dtype=site.dtype).expand(site.shape),
        "cond_indep_stack": site.frames,
    }


class _SupportAt(constraints.Constraint):
    """A moving support, pinned to the latent vector that fixes it."""

    def __init__(self, guide: BaseGuide, latent: Tensor, name: str) -> None:
        self.guide, self.latent, self.name = guide, latent, name

    def constrain(self, unconstrained: Tensor) -> Tensor:
        sites = self.guide._constrain(self.latent, with_jacobians=False)
        return next(value for site, value, _ in sites if site.name == self.name).to(unconstrained)


torch.distributions.biject_to.register(_SupportAt, lambda support: support.constrain)
