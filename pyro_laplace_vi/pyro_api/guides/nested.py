"""The guide for hierarchical models: globals first, then each block of locals given them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, cast

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import init_to_median
from pyro.nn.module import pyro_method
from torch import Tensor

from ...approx.family import Family, FreeGaussian
from ...approx.nested.blocks import Blocks, Locals, find_blocks
from ...approx.nested.conditional import Conditional, Recipe
from ...approx.nested.given_mode import ModeFn, given_mode
from ...approx.nested.marginal import PSI_PARAM, schur_information
from ...approx.nested.posterior import NestedPosterior
from ...approx.nested.table import Table, no_rows
from ...approx.posterior import Posterior
from ...errors import ModelError, require_choice
from ...gaussian.families import DiagonalGaussian, Gaussian
from ...gaussian.flow import MAX_FLOW_DIM, Flow
from ...infer.objective import REVIEW_INTERVAL
from ...model.density import Density, Params
from ...model.gradient_check import close_to
from ...model.information import Information
from ...model.joint import Joint
from ...model.layout import Site
from ...model.program import Model, Program
from ...model.prototype import InitFn
from ...seeding import seeded
from .base import DenseAffine, FamilyGuide
from .computed import ComputedGuide
from .gaussian import AutoFullCovariance, check_dense
from .laplace import AutoLaplaceFamily
from .nesting import Nesting

Covariance = Literal["free", "schur"]

# In training it serves until the globals have moved this many nats.
TRAINING_DRIFT = 2.0
# A table that loses this many nats narrows the globals by at most twice as much in log sd.
MAX_DEFICIT = 0.02
INIT_PSI = 0.1
# The names under which saved files and param stores hold the globals' flow.
FLOW, FLOW_FRAME = "bend", "bend_frame"


class AutoNestedLaplace(ComputedGuide):
    """A Gaussian on the globals and, at each value of them, one on each block of locals.

    The locals follow the globals, so a funnel needs no reparameterisation, and the cost is linear
    in the number of groups. A model with no locals gets a Gaussian on everything.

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

    _sized_param = "start"

    def __init__(
        self,
        model: Model,
        init_loc_fn: InitFn = init_to_median,
        *,
        locals: Collection[str] | None = None,
        refine: bool = True,
        conditional_mode: ModeFn | None = None,
        nuisance: Collection[str] = (),
        global_covariance: Covariance = "free",
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        require_choice(global_covariance=(global_covariance, Covariance))
        super().__init__(model, init_loc_fn, create_plates=create_plates)
        self.nuisance = _names(nuisance)
        self.named_locals = None if locals is None else _names(locals) | self.nuisance
        self.refine, self.conditional_mode = refine and not nuisance, conditional_mode
        self.uses_schur = global_covariance == "schur"
        self.outer = (AutoLaplaceFamily if self.uses_schur else AutoFullCovariance)(
            model, init_loc_fn
        )
        self._found: Blocks | None = None
        self._conditional: Conditional | None = None
        self._table: Table | None = None
        self._steps = 0
        self._trusts_table = False

    @classmethod
    def of_blocks(cls, model: Model, blocks: Blocks) -> Self:
        """A guide for a split that has already been found and checked."""
        guide = cls(model)
        guide._found = blocks
        return guide

    @property
    def core(self) -> FamilyGuide:
        return self.outer

    @property
    def local_sites(self) -> list[str]:
        return self.blocks.sites(self.layout)

    def _create_params(self, start: Tensor, program: Program) -> None:
        if is_loaded := self._is_loaded("blocks"):
            self.blocks = Blocks(pyro.get_param_store()[self.full_name("blocks")], len(start))
        else:
            self._first_joint(program, start)
            self.blocks = self._found or self._find_blocks(start)
        names, centre = self.blocks.site_names(self.layout), start[self.blocks.globals]
        self._noisy = start.new_tensor([n not in self.nuisance for n in names] or [1]).bool()
        is_scale = self.layout.constrained(start)[self.blocks.globals]
        self._is_scale = is_scale & (len(centre) <= MAX_FLOW_DIM)
        self._add_param("psi", start.new_full(self._noisy.shape, INIT_PSI), constraints.positive)
        self._add_param(FLOW, centre.new_zeros(Flow.size(self._is_scale)))
        self._add_memory("start", start)
        self._add_memory("is_exact", torch.tensor(False))
        self._add_memory("blocks", self.blocks.index)
        self._add_memory("table", no_rows(len(centre), self.blocks.index.shape, start))
        self._add_memory(FLOW_FRAME, torch.stack([centre, torch.ones_like(centre)]))
        self._build_outer(centre, program, None if is_loaded else self._whole())

    def _build_outer(self, centre: Tensor, program: Program, whole: Joint | None) -> None:
        sites = {n: site for n, site in self.layout.sites.items() if n not in self.local_sites}
        outer = self.outer
        outer.layout, outer.latent_dim = replace(self.layout, sites=sites), len(centre)
        outer.prototype_trace = pyro.poutine.Trace()
        check_dense(outer)
        if not isinstance(outer, AutoLaplaceFamily):
            outer._create_params(centre, program)
        elif self.local_sites:
            nested = self._nested(FreeGaussian(DiagonalGaussian(centre, torch.ones_like(centre))))
            outer.start_at(centre, whole and nested.on(whole).marginal(whole), schur_information)
        else:
            outer.start_at(centre, whole, Information())

    def _find_blocks(self, start: Tensor) -> Blocks:
        whole = self._whole()
        self._require_second_derivatives(whole, close_to(start))
        blocks = find_blocks(whole, start, self.named_locals)
        if not self.nuisance <= set(blocks.site_names(self.layout) if blocks else ()):
            blocks = find_blocks(whole, start, self.nuisance)
        if blocks is not None and not len(blocks.globals) and self.named_locals:
            raise ModelError("Every site was named as local. Leave at least one of them global.")
        if blocks is None or not len(blocks.globals):
            blocks = Blocks(torch.zeros(0, 1, dtype=torch.long, device=start.device), len(start))
        return blocks

    def _whole(self) -> Joint:
        if (whole := self.data.whole()) is None:
            raise ModelError(
                f"{type(self).__name__} solves for the locals on all rows. Pass the model all the "
                "data, and subsample with a plate's subsample_size."
            )
        return whole

    def read(self) -> Posterior:
        return self._nested(self.outer.family()) if self.local_sites else self.outer.read()

    def _nested(self, family: Family) -> NestedPosterior:
        values = {name: leaf.detach().clone() for name, leaf in self.leaves().items()}
        rows, table = self.recall("table"), self._table
        if table is None or not table.rows.is_set_to(rows):  # The user has loaded another.
            table = Table(rows, self.blocks.index.shape) if len(rows) else None
        mode = self.conditional_mode and partial(given_mode, self.conditional_mode, self.blocks)
        centre, unit = self.recall(FLOW_FRAME)
        return NestedPosterior(
            family,
            self.blocks,
            Recipe(self.refine, self._noisy, mode),
            self.outer.layout,
            Flow(centre, unit, self._is_scale, values[FLOW]),
            values["psi"],
            self.centre(),
            is_exact=bool(self.recall("is_exact")),
            table=table,
            conditional=self._conditional,
        )

    def values_of(self, posterior: Posterior) -> dict[str, Tensor]:
        values = {n: leaf.detach() for n, leaf in super().all_leaves().items() if "model." not in n}
        values["memory.start"] = posterior.centre
        if isinstance(posterior, NestedPosterior):
            flow, table = posterior.flow, posterior.table
            values |= {
                "guide.psi": posterior.log_psi,
                f"guide.{FLOW}": flow.weights,
                f"memory.{FLOW_FRAME}": torch.stack([flow.centre, flow.unit]),
                "memory.is_exact": torch.tensor(posterior.is_exact),
                "memory.table": table.rows if table else values["memory.table"][:0],
            }
        return values | {f"outer.{n}": v for n, v in self.outer.values_of(posterior).items()}

    def write(self, posterior: Posterior) -> None:
        super().write(posterior)
        if isinstance(posterior, NestedPosterior):
            self._conditional, self._table = posterior.conditional, posterior.table

    def gaussian(self) -> Gaussian:
        """The Gaussian on the globals, before any flow."""
        return super().gaussian() if self.uses_schur else self.outer.gaussian()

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

    def _monotone_sign(self, site: Site) -> int:
        return 0 if self.local_sites else super()._monotone_sign(site)

    def param_leaves(self, density: Density) -> Params:
        own = {PSI_PARAM: self.leaves()["psi"]}
        return {name: own.get(name, leaf) for name, leaf in density.params.items()}

    def training_density(self, joint: Joint, *, is_noisy: bool) -> Density:
        if not self.local_sites:
            return joint
        if not self.uses_schur and (joint.plan.subsampled or (is_noisy and self.refine)):
            posterior, locals_at = self._training_locals()
            return posterior.marginal(joint, locals_at)
        return self._on_data().marginal(self._whole())

    def _on_data(self) -> NestedPosterior:
        posterior = self._nested(self.outer.family()).on(self._whole())
        self._conditional, self._table = posterior.conditional, posterior.table
        return posterior

    def _training_locals(self) -> tuple[NestedPosterior, Callable[[Tensor], Locals]]:
        """A table for one more step, with exact solves where its errors would bias the globals."""
        posterior, self._steps = self._on_data(), self._steps + 1
        is_due = self._steps % REVIEW_INTERVAL == 0 and bool(self._whole().params)
        table = posterior.table
        if is_due or table is None or table.drift(posterior.gaussian) > TRAINING_DRIFT:
            posterior = posterior.tabulated(is_final=False)
        if self._steps.bit_count() == 1:
            self._trusts_table = self._can_train_on(posterior)
            if not self._trusts_table:
                posterior = posterior.tabulated(is_final=False)
                self._trusts_table = self._can_train_on(posterior)
        if posterior.table is not table:
            self.write(posterior)
        return posterior, cast(
            Table, posterior.table
        ) if self._trusts_table else posterior.solved_locals

    def _can_train_on(self, posterior: NestedPosterior) -> bool:
        with seeded(self._steps):
            rows = posterior.solve_rows(posterior.gaussian, 8, rough=True)
        return len(rows) > 0 and cast(Table, posterior.table).elbo_lost_on(rows) < MAX_DEFICIT

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        is_training = self._training_joint(args, kwargs) is not None
        posterior = dist.TransformedDistribution(self.get_base_dist(), self._transform(is_training))
        return pyro.sample(f"_{self.prefix}_latent", posterior, infer={"is_auxiliary": True})

    def get_transform(self, *args: Any, **kwargs: Any) -> dist.transforms.Transform:
        return self._transform(is_training=False)

    @pyro_method
    def _transform(self, is_training: bool) -> dist.transforms.Transform:
        self.announce_params()
        if is_training and self.local_sites:
            nested, locals_at = self._training_locals()
            marginal = nested.marginal(self._whole()) if self.uses_schur else None
            return Nesting(nested, self.outer.live(marginal), locals_at)
        if is_training:
            q = self.outer.live(self._whole())
            return DenseAffine(q.loc, q.factor)
        if isinstance(posterior := self.posterior(), NestedPosterior):
            return Nesting(posterior, self.outer.live(None), posterior.locals_at)
        return self.outer.get_transform()

    def __getstate__(self) -> dict[str, Any]:
        unsaved = ["_conditional", "_table", "conditional_mode"] if self.memory else []
        return super().__getstate__() | dict.fromkeys(unsaved)


def _names(names: Collection[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names)
