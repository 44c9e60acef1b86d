"""What all our guides share: the layout, the sample sites, the params and pickling."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, NamedTuple, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide, init_to_median
from pyro.nn import PyroModule, PyroParam
from pyro.nn.module import pyro_method
from torch import Tensor
from torch.distributions import constraints

from ...approx.family import Family
from ...approx.posterior import Posterior
from ...errors import ModelError, NoLatents
from ...gaussian.draws import SUMMARY_DRAWS, antithetic
from ...gaussian.families import Gaussian
from ...infer.objective import Iterate, State
from ...model.density import Density, Params
from ...model.inspection import inspect
from ...model.joint import Joint
from ...model.layout import Layout, Site
from ...model.program import Model, Program
from ...model.prototype import InitFn
from ...model.supports import Image, bijection, elementwise
from ...model.values import constrain, site_values
from ...private_api import Message, OpenAutoGuide, without_model
from ...seeding import seeded
from ...simulators.ledger import Ledger
from .. import store
from ..training import TrainingData


class PendingStep(NamedTuple):
    """A step that a loss has begun, and that an optimiser may finish."""

    start: Iterate
    params: Params
    """The tensors that its params stand for."""
    finish: Callable[[State], None]


class BaseGuide(OpenAutoGuide):
    """An autoguide over one flat float64 vector of unconstrained latents.

    It keeps a `Posterior` in Pyro's params: `read` makes the value, and `write` stores one.

    :param model: A Pyro model.
    :param init_loc_fn: Gives each site its start, as Pyro's `init_to_value` does.
    :param create_plates: Makes the guide's plates from the model's arguments, as in Pyro.
    """

    layout: Layout
    _sized_param = "loc"
    """A stored vector with an entry for each latent coordinate."""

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
        self.data = TrainingData()
        self.pending: PendingStep | None = None
        """Left here by one of our losses for one of our optimisers, as `SVI` passes only params."""
        self._program: Program | None = None
        self._model_id = id(getattr(model, "__func__", model))

    @abstractmethod
    def _create_params(self, start: Tensor, program: Program) -> None: ...

    @property
    @abstractmethod
    def core(self) -> FamilyGuide:
        """The guide that holds the Gaussian on the globals."""

    @abstractmethod
    def read(self) -> Posterior:
        """What the params hold now."""

    @abstractmethod
    def values_of(self, posterior: Posterior) -> dict[str, Tensor]:
        """What they would hold for a posterior, under the names of `all_leaves`."""

    def posterior(self) -> Posterior:
        """The same as `read`, with anything that follows from the data brought up to date."""
        return self.read()

    def gaussian(self) -> Gaussian:
        """The Gaussian, with `loc`, `sd` and `scale_tril`. A nested guide's is on its globals."""
        return self.posterior().gaussian

    @torch.no_grad()
    def write(self, posterior: Posterior) -> None:
        self.load_values(self.values_of(posterior))

    def adopt(self, posterior: Posterior) -> None:
        """Write a posterior that is complete on the training data."""
        self.write(posterior)

    @torch.no_grad()
    def load_values(self, values: Mapping[str, Tensor]) -> None:
        """Trained tensors are written in place, so that optimisers go on knowing them."""
        leaves = self.all_leaves()
        for name in leaves.keys() & values.keys():
            leaf, value = leaves[name], values[name].to(leaves[name].device)
            if name.removeprefix("outer.").startswith("memory."):
                leaf.data = value.detach()
            elif not torch.equal(leaf, value):
                leaf.copy_(value)

    def see(self, program: Program) -> Joint:
        """The density of a training call."""
        mean = self.core.centre()
        return self.data.see(
            program, self.layout, mean if self.core is self else self.centre(), mean
        )

    def training_density(self, joint: Joint, *, is_noisy: bool) -> Density:
        """The density for the next step of the core's Gaussian, or a cheap estimate of it."""
        return joint

    def param_leaves(self, density: Density) -> Params:
        """The tensors in which the density's params are kept between steps."""
        return density.params

    @pyro_method
    def set_up(self, *args: Any, **kwargs: Any) -> None:
        """Inspect the model and create the params, unless that has been done."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        program = Program(self.model, args, kwargs)
        with Ledger().open():  # A simulator checks its old runs against the solver as it is now.
            layout, start = inspect(program, self.init_loc_fn, self._loaded_dim())
            _check_for_stock_loop(layout)
            self.build(program, layout, start)

    @pyro_method
    def build(self, program: Program, layout: Layout, start: Tensor) -> None:
        """Create the params, for a model that has been inspected."""
        self.layout, self.latent_dim = layout, layout.dim
        if layout.moving:
            subsampled = layout.has_subsampled_latents
            self._program = program.on_all_rows(even_given=True) if subsampled else program
        self._create_params(start, program)
        self.declare_plates(layout.frames)
        self.prototype_trace = poutine.Trace()
        for site in self.layout.sites.values():
            self.prototype_trace.add_node(site.name, **_prototype_node(site))

    def _loaded_dim(self) -> int | None:
        """The dimension of loaded params, if the first call is a prediction.

        Such a call passes None for the observations, which then look like further latents.
        """
        if not self._is_loaded(self._sized_param) or poutine.get_mask() is not False:
            return None
        return len(pyro.get_param_store()[self.full_name(self._sized_param)])

    def _is_loaded(self, name: str) -> bool:
        found = store.stored(self.full_name(name))
        return found is not None and found.leaf not in store.owners

    def _add_memory(self, name: str, value: Tensor) -> None:
        """Keep an untrained tensor in the param store, so that it is saved with the rest."""
        self.memory[name] = store.Entry(value.detach().clone(), constraints.real)

    def recall(self, name: str) -> Tensor:
        self.leaves()
        return self.memory[name].leaf.detach()

    def _add_param(
        self, name: str, value: Tensor, constraint: constraints.Constraint = constraints.real
    ) -> None:
        full_name = self.full_name(name)
        found = store.stored(full_name)
        if found is not None and found.leaf in store.owners:
            # As with Pyro's guides, a new guide for the same model carries on from the last one.
            same_model = store.owners[found.leaf].model_id == self._model_id
            if same_model and found.leaf.shape == value.shape and not self._starts_afresh:
                leaf = found.leaf.detach().to(value.device)
                value = torch.distributions.transform_to(constraint)(leaf).clone()
        with pyro.get_param_store().scope(), poutine.block():
            setattr(self, name, PyroParam(value.clone(), constraint))

    @pyro_method
    def leaves(self) -> dict[str, Tensor]:
        """The unconstrained params, reconciled with the param store."""
        self.model_params.claim(self)
        owner, leaves = store.Owner(weakref.ref(self), self._model_id), {}
        for name, entry in self.memory.items():
            self.memory[name] = store.claim(self.full_name(name), entry, owner, any_rows=True)
        for name, own in self.own_params().items():
            entry = store.Entry(*own)
            leaves[name] = store.claim(self.full_name(name), entry, owner).leaf
            if leaves[name] is not entry.leaf:
                getattr(self, name)  # PyroModule adopts the store's tensor when it reads it.
                leaves[name] = self.own_params()[name][0]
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

    def expect_stored(self, names: Collection[str]) -> None:
        """Before it is set up, learn the names of the values that it is about to be given."""

    def options(self) -> dict[str, Any] | None:
        """The arguments that rebuild this guide, or None if one of them is a function."""
        return {}

    def centre(self) -> Tensor:
        """A flat unconstrained point at or near the centre of the guide."""
        return self.leaves()["loc"].detach().clone()

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self.set_up(*args, **kwargs)
        self.core.pending = None  # Whatever loss is running now is not the one that left it.
        plates = self.open_plates(*args, **kwargs)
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

    @torch.no_grad()
    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        # Pyro's own guides have this hook, and programs that were written for them call it.
        posterior = self.get_posterior(*args, **kwargs)
        return posterior.mean, posterior.stddev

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
            outer = outer_shape(latent.shape[:-1], site)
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
            shape = outer_shape(latent.shape[:-1], site) + site.unconstrained_shape
            yield node, unconstrained.reshape(shape).to(site.dtype)

    def _values(self, rows: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        values = site_values(self._program, self.layout, rows, names)
        return {name: value.to(self.layout.sites[name].dtype) for name, value in values.items()}

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The value of each latent at the centre of the guide. Every guide has these methods.

        :param args, kwargs: The model's, which are needed only if the guide has not yet run.
        """
        self.set_up(*args, **kwargs)
        centre = self.posterior().draw(torch.zeros_like(self.centre())[None])
        return {n: value[0] for n, value in self._values(centre, list(self.layout.sites)).items()}

    @torch.no_grad()
    def quantiles(self, quantiles: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The marginal quantiles of each entry of each latent, stacked on a first dimension.

        :param quantiles: Levels between 0 and 1.
        :param args, kwargs: As for `median`.
        """
        self.set_up(*args, **kwargs)
        posterior = self.posterior()
        gaussian = posterior.gaussian
        levels = torch.as_tensor(quantiles, dtype=torch.float64).to(gaussian.loc).reshape(-1)
        exact = self.core.layout.sites if posterior.has_gaussian_globals else {}
        signs = {n: (n in exact) * _monotone_sign(site) for n, site in self.layout.sites.items()}
        found: dict[str, Tensor] = {}
        for sign in {1, -1} & set(signs.values()):
            rows, z = posterior.centre.repeat(len(levels), 1), torch.special.ndtri(levels)[:, None]
            rows[:, posterior.globals] = gaussian.loc + sign * z * gaussian.sd
            found |= self._values(rows, [name for name in signs if signs[name] == sign])
        if mixing := [name for name in signs if not signs[name]]:
            with seeded(0):
                z = antithetic(SUMMARY_DRAWS, self.centre())
            z = torch.cat([z, 0 * z[:1]])  # Then a symmetric site has its exact median.
            ranks = (levels * SUMMARY_DRAWS).round().long()
            found |= {
                n: v.sort(0).values[ranks]
                for n, v in self._values(posterior.draw(z), mixing).items()
            }
        return {name: found[name] for name in self.layout.sites}

    def snapshot(self) -> Self:
        """A copy that stays as this guide is now. Unlike a pickled one, it keeps its model."""
        twin = deepcopy(self)
        twin.set_model(self.model)
        twin.init_loc_fn = self.init_loc_fn
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # AutoGuide's version takes the model away from the original too.
        state = {**PyroModule.__getstate__(self), "master": None, "pending": None}
        for entry in [*self.model_params.values(), *self.memory.values()]:
            vars(entry.leaf).pop("unconstrained", None)
        if self.prototype_trace is not None:
            state = without_model(state) | {"init_loc_fn": None}
        return state


class FamilyGuide(BaseGuide):
    """A guide that holds one member of a `Family`, and translates its gradients for Pyro."""

    @property
    def core(self) -> Self:
        return self

    @abstractmethod
    def family(self) -> Family: ...

    def read(self) -> Posterior:
        return Posterior(self.family())

    @abstractmethod
    def live(self, density: Density | None) -> Gaussian:
        """The Gaussian with its graph. With a density, this is a training step on it."""

    @abstractmethod
    def linearised(self, start: Iterate) -> Tensor:
        """A scalar whose gradient by the params is that of the estimate."""

    @abstractmethod
    def from_gradients(self) -> Iterate:
        """The inverse of `linearised`, from the gradients that one of Pyro's losses left."""

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Distribution:
        """The distribution of the flat unconstrained latents, in float64.

        :param args, kwargs: They are ignored.
        """
        q = self.live(None)
        return dist.MultivariateNormal(q.loc, scale_tril=q.factor, validate_args=False)

    def get_transform(self, *args: Any, **kwargs: Any) -> dist.transforms.Transform:
        q = self.live(None)
        return DenseAffine(q.loc, q.factor)


class DenseAffine(dist.transforms.LowerCholeskyAffine):
    """The factor is float64, and `NeuTraReparam` may bring points in the model's own dtype."""

    def _call(self, x: Tensor) -> Tensor:
        return super()._call(x.to(self.loc))


def _check_for_stock_loop(layout: Layout) -> None:
    """Refuse what `fit` can handle, but Pyro's losses and `Predictive` would get wrong."""
    for name in layout.unmarked:
        raise ModelError(
            f"Site {name!r} is a discrete latent. Observe it with obs=, or mark it with "
            'infer={"enumerate": "parallel"} to sum it out, or call fit, which needs no mark. See '
            "https://pyro.ai/examples/enumeration.html."
        )
    if not layout.dim:
        raise NoLatents(
            "The model has no continuous latent sites, so it needs no guide. Call fit(model), "
            "which optimises its params."
        )


def outer_shape(batch: torch.Size, site: Site) -> torch.Size:
    """A batch shape, less the singleton dimensions that the site's plates fill."""
    cut = max(len(batch) - len(site.batch_shape), 0)
    return batch[:cut] if batch[cut:].numel() == 1 else batch


def _monotone_sign(site: Site) -> int:
    """1 or -1 if each entry is a rising or falling function of one coordinate, and else 0."""
    support = elementwise(site.support)
    if site.moves or support.event_dim or isinstance(support, Image):
        return 0
    return -1 if isinstance(support, constraints.less_than) else 1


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
