"""The guide for hierarchical models: globals first, then the locals given them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal, Self

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import init_to_median
from pyro.nn.module import pyro_method
from torch import Tensor

from ...approx.family import FreeGaussian
from ...approx.field.conditional import FieldConditional
from ...approx.field.search import field_of, find_field
from ...approx.nested.blocks import Blocks, find_blocks
from ...approx.nested.given_mode import ModeFn
from ...approx.nested.marginal import PSI_PARAM, schur_information
from ...approx.posterior import Posterior
from ...approx.with_locals import WithLocals
from ...errors import ModelError, require_choice, require_positive
from ...gaussian.families import DiagonalGaussian, Gaussian
from ...model.density import Density, Params
from ...model.gradient_check import close_to
from ...model.information import Information
from ...model.joint import Joint
from ...model.program import Model, Program
from ...model.prototype import InitFn
from ...model.recorded import recorded
from .base import DenseAffine, FamilyGuide
from .computed import ComputedGuide
from .gaussian import INIT_SCALE, AutoFullCovariance, check_dense
from .kept_blocks import KeptBlocks
from .kept_field import DENSE_ROWS, PATTERN, KeptField
from .kept_locals import KeptLocals
from .laplace import AutoLaplaceFamily
from .nesting import PushedForward

Covariance = Literal["free", "schur"]


class AutoNestedLaplace(ComputedGuide):
    """A Gaussian on the globals and, at each value of them, one on the locals.

    The locals are independent blocks, such as groups, or a sparse field, such as a time series, a
    map or crossed effects. They follow the globals, so a funnel needs no reparameterisation. A
    model with no locals gets a Gaussian on everything. `refine`, `conditional_mode`,
    `nuisance` and `global_covariance` are for blocks: with any of them, the locals are the largest
    set of blocks, and the rest of a field is global.

    :param init_scale: The starting standard deviation of every coordinate. From the first step on,
        the locals follow the globals.
    :param locals: The names of the local sites. By default they are found from the model.
    :param refine: Move each block from its Laplace approximation to its best Gaussian. If false, it
        stays at the conditional mode, with its information corrected by psi.
    :param conditional_mode: Replaces Newton's method. It is called with a dict of the globals'
        values and then the model's arguments, and returns a dict of the locals' values at their
        mode in unconstrained space.
    :param nuisance: Local sites to hold at their mode, with no noise. It turns `refine` off.
    :param global_covariance: "free" trains it. "schur" takes it from the Schur complement of the
        information, corrected by psi as in `AutoLaplaceFamily`.
    """

    local_sites: list[str]
    """The names of the locals, once the guide has run."""
    _sized_param = "start"

    def __init__(
        self,
        model: Model,
        init_loc_fn: InitFn = init_to_median,
        init_scale: float | None = None,
        *,
        locals: Collection[str] | None = None,
        refine: bool = True,
        conditional_mode: ModeFn | None = None,
        nuisance: Collection[str] = (),
        global_covariance: Covariance = "free",
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        require_choice(global_covariance=(global_covariance, Covariance))
        require_positive(init_scale=init_scale)
        super().__init__(model, init_loc_fn, create_plates=create_plates)
        self.nuisance = _names(nuisance)
        self.named_locals = None if locals is None else _names(locals) | self.nuisance
        self.refine, self.conditional_mode = refine and not nuisance, conditional_mode
        self.uses_schur = global_covariance == "schur"
        self.init_scale = init_scale
        self.outer: FamilyGuide = (
            AutoLaplaceFamily(model, init_loc_fn, init_scale)
            if self.uses_schur
            else AutoFullCovariance(model, init_loc_fn, init_scale or INIT_SCALE)
        )
        self._as_given: tuple[Gaussian, list[Tensor]] | None = None
        """A start that the user gave for all latents, and the globals' params at that start."""
        self.may_find_field = self.refine and not (conditional_mode or self.uses_schur)
        self._found: KeptLocals | None = None

    @classmethod
    def of_locals(cls, model: Model, found: KeptLocals) -> Self:
        """A guide for a split that has already been found and checked."""
        guide = cls(model)
        guide._found = found
        return guide

    @property
    def blocks(self) -> Blocks:
        return self.kept.blocks

    @property
    def core(self) -> FamilyGuide:
        return self.outer

    def expect_stored(self, names: Collection[str]) -> None:
        self.may_find_field = f"memory.{PATTERN}" in names

    def _create_params(self, start: Tensor, program: Program) -> None:
        if is_loaded := self._is_loaded("blocks"):
            self.kept = self._stored_locals(len(start))
        else:
            self._first_joint(program, start)
            self.kept = self._found or self._find_locals(start)
        self.local_sites = self.blocks.sites(self.layout)
        self._add_memory("start", start)
        self._add_memory("blocks", self.blocks.index)
        self.kept.add_params(self, start)
        self._build_outer(start[self.blocks.globals], program, None if is_loaded else self.whole())
        if self.local_sites and not is_loaded and (self.has_given_start or self.init_scale):
            given = DiagonalGaussian(start, torch.full_like(start, self.init_scale or INIT_SCALE))
            self._as_given = given, [leaf.detach().clone() for leaf in self.outer.leaves().values()]

    def _build_outer(self, centre: Tensor, program: Program, whole: Joint | None) -> None:
        sites = {n: site for n, site in self.layout.sites.items() if n not in self.local_sites}
        outer = self.outer
        outer.layout, outer.latent_dim = replace(self.layout, sites=sites), len(centre)
        outer.prototype_trace = pyro.poutine.Trace()
        check_dense(outer)
        if not isinstance(outer, AutoLaplaceFamily):
            outer._create_params(centre, program)
        elif self.local_sites:
            family = FreeGaussian(DiagonalGaussian(centre, torch.ones_like(centre)))
            nested = self.kept.read(self, family)
            outer.start_at(centre, whole and nested.on(whole).marginal(whole), schur_information)
        else:
            outer.start_at(centre, whole, Information())

    def _stored_locals(self, dim: int) -> KeptLocals:
        def stored(name: str) -> Tensor:
            return pyro.get_param_store()[self.full_name(name)].detach()

        blocks = Blocks(stored("blocks"), dim)
        if not self._is_loaded(PATTERN):
            return KeptBlocks(blocks)
        return KeptField.stored(blocks, self.layout, stored(PATTERN), stored(DENSE_ROWS))

    def _find_locals(self, start: Tensor) -> KeptLocals:
        whole, names = self.whole(), self.named_locals
        self._require_second_derivatives(whole, close_to(start))
        if self.may_find_field and whole.plain is whole:  # A field is read off the recording.
            whole = recorded(whole)
        try:
            blocks = self._find_blocks(whole, start)
        except ModelError:
            is_known = self.may_find_field and names and names <= self.layout.sites.keys()
            if (field := field_of(whole, start, names or ()) if is_known else None) is None:
                raise
        else:
            if names or not self.may_find_field or not (field := find_field(whole, start, blocks)):
                return KeptBlocks(blocks)
        return KeptField.solved_by(FieldConditional(whole, field, start))

    def _find_blocks(self, whole: Joint, start: Tensor) -> Blocks:
        blocks = find_blocks(whole, start, self.named_locals)
        if not self.nuisance <= set(blocks.site_names(self.layout) if blocks else ()):
            blocks = find_blocks(whole, start, self.nuisance)
        if blocks is not None and not len(blocks.globals) and self.named_locals:
            raise ModelError("Every site was named as local. Leave at least one of them global.")
        if blocks is None or not len(blocks.globals):
            blocks = Blocks(torch.zeros(0, 1, dtype=torch.long, device=start.device), len(start))
        return blocks

    def whole(self) -> Joint:
        if (whole := self.data.whole()) is None:
            raise ModelError(
                f"{type(self).__name__} solves for the locals on all rows. Pass the model all the "
                "data, and subsample with a plate's subsample_size."
            )
        return whole

    def read(self) -> Posterior:
        return self.kept.read(self, self.outer.family()) if self.local_sites else self.outer.read()

    def posterior(self) -> Posterior:
        given = self._untrained_start()
        return super().posterior() if given is None else Posterior(FreeGaussian(given))

    def _untrained_start(self) -> Gaussian | None:
        """Until the first step, the locals are where the user put them, and not solved for."""
        if self._as_given is None:
            return None
        given, leaves = self._as_given
        return given if all(map(torch.equal, leaves, self.outer.leaves().values())) else None

    def values_of(self, posterior: Posterior) -> dict[str, Tensor]:
        values = {n: leaf.detach() for n, leaf in super().all_leaves().items() if "model." not in n}
        values["memory.start"] = posterior.centre
        if isinstance(posterior, WithLocals):
            values |= self.kept.values_of(self, posterior)
        return values | {f"outer.{n}": v for n, v in self.outer.values_of(posterior).items()}

    def write(self, posterior: Posterior) -> None:
        super().write(posterior)
        if isinstance(posterior, WithLocals):
            self.kept.keep(posterior)

    def gaussian(self) -> Gaussian:
        """The Gaussian on the globals, before any flow."""
        return super().posterior().gaussian if self.uses_schur else self.outer.gaussian()

    def options(self) -> dict[str, Any] | None:
        options = {
            "locals": self.local_sites if self.named_locals else None,
            "refine": self.refine,
            "nuisance": sorted(self.nuisance),
            "global_covariance": "schur" if self.uses_schur else "free",
        }
        return None if self.conditional_mode else options

    def centre(self) -> Tensor:
        return self.recall("start").clone()

    def all_leaves(self) -> dict[str, Tensor]:
        outer = {f"outer.{name}": leaf for name, leaf in self.outer.all_leaves().items()}
        return super().all_leaves() | outer

    @pyro_method
    def announce_params(self) -> None:
        super().announce_params()
        self.outer.announce_params()

    def param_leaves(self, density: Density) -> Params:
        params = density.params.items()
        return {name: self.leaves()["psi"] if name == PSI_PARAM else leaf for name, leaf in params}

    def training_density(self, joint: Joint, *, is_noisy: bool) -> Density:
        if not self.local_sites:
            return joint
        return self.kept.training_density(self, joint, is_noisy=is_noisy)

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        is_training = self._training_joint(args, kwargs) is not None
        posterior = dist.TransformedDistribution(self.get_base_dist(), self._transform(is_training))
        return pyro.sample(f"_{self.prefix}_latent", posterior, infer={"is_auxiliary": True})

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Distribution:
        transform = self.get_transform()
        if not self.local_sites:
            return self.outer.get_posterior()
        return PushedForward(self.get_base_dist(), transform)

    def get_transform(self, *args: Any, **kwargs: Any) -> dist.transforms.Transform:
        return self._transform(is_training=False)

    @pyro_method
    def _transform(self, is_training: bool) -> dist.transforms.Transform:
        self.announce_params()
        if not is_training and (given := self._untrained_start()) is not None:
            return dist.transforms.AffineTransform(given.loc, given.sd, event_dim=1)
        if self.local_sites:
            return self.kept.transform(self, is_training=is_training)
        if is_training:
            q = self.outer.live(self.whole())
            return DenseAffine(q.loc, q.factor)
        self.posterior()
        return self.outer.get_transform()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"conditional_mode": None} if self.memory else {})


def _names(names: Collection[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names)
