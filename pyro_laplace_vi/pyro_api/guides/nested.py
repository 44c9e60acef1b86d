"""The guide for hierarchical models: globals first, then each block of locals given them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import init_to_median
from pyro.nn.module import pyro_method
from torch import Tensor

from ...approx.nested.attribution import Attribution
from ...approx.nested.blocks import Blocks, are_independent, find_blocks
from ...approx.nested.conditional import Conditional, Locals, Recipe
from ...approx.nested.given_mode import ModeFn, given_mode
from ...approx.nested.marginal import Marginal
from ...approx.nested.table import Cover, Table, can_train_on, no_rows, tabulate
from ...approx.nested.transform import Nesting
from ...errors import ModelError, require_choice
from ...gaussian.families import DiagonalGaussian, Gaussian
from ...gaussian.flow import Flow
from ...model.density import Density
from ...model.layout import Site
from ...model.program import Model, Program
from ...model.prototype import InitFn
from ...model.values import site_values
from ...seeding import seeded
from ..training import (
    TrainingData,
    is_training_call,
    is_twice_differentiable,
    refuse_simulators,
    require_second_derivatives,
    whole_program,
)
from .base import BaseGuide
from .gaussian import AutoFullCovariance, check_dense
from .laplace import AutoLaplaceFamily

Covariance = Literal["free", "schur"]

# While the model's own params are being trained, the table is renewed after this many steps.
PARAM_INTERVAL = 25
# Draws come from exact solves, if the data are at hand, when the table's error is above this.
MAX_TABLE_ERROR = 0.15
INIT_PSI = 0.1
MAX_FLOW_DIM = 256
# The names under which saved files and param stores hold the globals' flow.
FLOW, FLOW_FRAME = "bend", "bend_frame"


class AutoNestedLaplace(BaseGuide):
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
        self.data = TrainingData()
        self.found: tuple[Density, Blocks] | None = None
        """A split that `fit` has already found and checked."""
        self._conditional: Conditional | None = None
        self._table: Table | None = None
        self._cover: Cover | None = None
        self._attribution: tuple[Conditional, Attribution | None] | None = None
        self._steps = 0
        self._trusts_table: bool | None = None
        self._trains_flow = False

    @property
    def core(self) -> BaseGuide:
        return self.outer

    @property
    def local_sites(self) -> list[str]:
        return list(dict.fromkeys(self.blocks.site_names(self.layout)))

    def _create_params(self, start: Tensor, program: Program) -> None:
        refuse_simulators(self.layout, type(self).__name__)
        self._add_memory("start", start)
        self._add_memory("is_exact", torch.tensor(False))
        if self._is_loaded("blocks"):
            index = pyro.get_param_store()[self._pyro_get_fullname("blocks")]
            self.blocks, whole = Blocks(index, len(start)), None
        else:
            whole, self.blocks = self.found or self._find(start, program)
        self._add_memory("blocks", self.blocks.index)
        self._add_memory("table", no_rows(len(self.blocks.globals), self.blocks.index.shape, start))
        names, centre = self.blocks.site_names(self.layout), start[self.blocks.globals]
        self._noisy = start.new_tensor([n not in self.nuisance for n in names] or [1]).bool()
        self._add_param("psi", start.new_full(self._noisy.shape, INIT_PSI), constraints.positive)
        is_scale = self.layout.constrained(start)[self.blocks.globals]
        self._is_scale = is_scale & (len(centre) <= MAX_FLOW_DIM)
        self._add_param(FLOW, centre.new_zeros(Flow.size(self._is_scale)))
        self._add_memory(FLOW_FRAME, torch.stack([centre, torch.ones_like(centre)]))
        self._build_outer(centre, program, whole)

    def _build_outer(self, centre: Tensor, program: Program, whole: Density | None) -> None:
        sites = {n: site for n, site in self.layout.sites.items() if n not in self.local_sites}
        outer: Any = self.outer
        outer.layout, outer.latent_dim = replace(self.layout, sites=sites), len(self.blocks.globals)
        outer.prototype_trace, self.found = pyro.poutine.Trace(), None
        check_dense(outer)
        if not self.uses_schur:
            outer._create_params(centre, program)
            return
        if self.local_sites:
            outer.information_of = _schur_information
        outer.start_at(centre, whole and self._marginal_of(whole, None))

    def _find(self, start: Tensor, program: Program) -> tuple[Density, Blocks]:
        self.data.see(whole_program(self, program.args, program.kwargs), self.layout, start, None)
        whole = self._whole()
        near = DiagonalGaussian(start, torch.full_like(start, 0.01))
        require_second_derivatives(whole, near, type(self).__name__)
        blocks = find_blocks(whole, start, self.named_locals)
        if not self.nuisance <= set(blocks.site_names(self.layout) if blocks else ()):
            blocks = find_blocks(whole, start, self.nuisance)
        if blocks is not None and not len(blocks.globals) and self.named_locals:
            raise ModelError("Every site was named as local. Leave at least one of them global.")
        if blocks is None or not len(blocks.globals):
            blocks = Blocks(torch.zeros(0, 1, dtype=torch.long, device=start.device), len(start))
        return whole, blocks

    def _whole(self) -> Density:
        if (whole := self.data.whole(self.memory["start"].leaf.detach())) is None:
            raise ModelError(
                f"{type(self).__name__} solves for the locals on all rows. Pass the model all the "
                "data, and subsample with a plate's subsample_size."
            )
        return whole

    def _conditional_on(self, whole: Density) -> Conditional:
        known = self._conditional
        if known is None or not known.density.program.is_same_data(whole.program):
            mode = self.conditional_mode and partial(given_mode, self.conditional_mode, self.blocks)
            recipe = Recipe(self.refine, self._noisy, self._psi, mode)
            known = Conditional(whole, self.blocks, recipe, self.centre())
            self._conditional, self._cover = known, None
        known.density = whole
        return known

    def _psi(self) -> Tensor:
        return self.leaves()["psi"].exp()

    def _flow(self) -> Flow:
        centre, unit = self.recall(FLOW_FRAME)
        return Flow(centre, unit, self._is_scale, self.leaves()[FLOW])

    def _fixed_flow(self) -> Flow:
        return Flow(*(part.detach() for part in self._flow()))

    @property
    def integrates_exactly(self) -> bool:
        """Whether the globals are fitted to their marginal density, and not to a bound on it."""
        return bool(self.recall("is_exact"))

    @integrates_exactly.setter
    def integrates_exactly(self, value: bool) -> None:
        self.remember(is_exact=torch.tensor(value))

    def attribution(self) -> Attribution | None:
        """The log joint by block, if the blocks are not Gaussian and the model's terms allow it."""
        if not self.local_sites or not self.refine:
            return None
        conditional = self._conditional_on(self._whole())
        if conditional.is_quadratic:
            return None
        if self._attribution is None or self._attribution[0] is not conditional:
            globals_ = self.gaussian().loc
            found = conditional.at(globals_[None], rough=True)
            self._attribution = (
                conditional,
                Attribution.find(conditional.density, self.blocks, globals_, found),
            )
        return self._attribution[1]

    def other_local_mode(self) -> int | None:
        return (
            self._conditional_on(self._whole()).other_mode(self.gaussian().loc)
            if self.local_sites
            else None
        )

    def resample_locals(self, x: Tensor) -> Tensor:
        if (attribution := self.attribution()) is None:
            return x
        size = max(1, attribution.density.plan.chunk // 4)
        parts = (
            attribution.resample(rows, self.locals_at(self.blocks.split(rows)[0]))
            for rows in x.split(size)
        )
        return torch.cat(list(parts))

    def start_flow(self) -> bool:
        """Train the globals' flow from now on, about where they are. False if that cannot be."""
        if self.uses_schur or not self.local_sites or len(self.blocks.globals) > MAX_FLOW_DIM:
            return False
        if not self.leaves()[FLOW].any():
            self.remember(**{FLOW_FRAME: torch.stack([self.gaussian().loc, self.gaussian().sd])})
        self._trains_flow = True
        return True

    def _marginal_of(self, density: Density, table: Any) -> Density:
        if not self.local_sites:
            return density
        trained = {"psi": not self.refine and not table, FLOW: self._trains_flow}
        extra = {
            self._pyro_get_fullname(n): leaf for n, leaf in self.leaves().items() if trained[n]
        }
        conditional = self._conditional_on(self._whole() if table else density)
        exact = (
            self.attribution() if self.integrates_exactly and not density.plan.subsampled else None
        )
        return Marginal(density, self.outer.layout, conditional, table, self._flow, extra, exact)

    @pyro_method
    def marginal(self, density: Density, *, is_noisy: bool = False) -> Density:
        self.data.use(density, self.outer.centre())
        if not self.uses_schur and (density.plan.subsampled or (is_noisy and self.refine)):
            return self._marginal_of(density, self._training_locals)
        return self._marginal_of(self._whole(), None)

    def train_on(self, density: Density) -> None:
        self.data.use(density, None)
        self.outer.model_params = self.model_params
        self.outer.train_on(self.marginal(density))

    def is_sound(self) -> bool:
        """Check again, where the posterior is, what was assumed at the start."""
        if not self.local_sites:
            return is_twice_differentiable(self._whole(), self.gaussian())
        conditional, q = self._conditional_on(self._whole()), self.gaussian()
        conditional.examine(q.loc)
        with torch.no_grad():
            found = conditional.at(q.loc[None])
        x = self.blocks.join(q.loc, found.loc[0])
        sds = self.blocks.join(q.factor.diagonal(), found.factor[0].diagonal(dim1=-2, dim2=-1))
        if conditional.unsettled is not None or not (x + sds).isfinite().all():
            return False
        near = DiagonalGaussian(x, sds / 2)
        return are_independent(conditional.density, x, self.blocks) and is_twice_differentiable(
            conditional.density, near
        )

    def refresh(self) -> None:
        self._steps += 1
        if self._steps % PARAM_INTERVAL == 0 and self.data.density and self.data.density.params:
            self._cover = None
        if self._steps.bit_count() == 1:
            self._trusts_table = None
        self._tabulate(final=False)

    def finish(self) -> None:
        self._cover, self._trains_flow = None, False
        self._tabulate(final=True)

    def _tabulate(self, *, final: bool) -> None:
        """Renew the table, if the data are at hand and it no longer serves."""
        if final:
            self.data.settle(self.outer.centre())
        if self.data.density is None or not self.local_sites:
            return
        conditional, q = self._conditional_on(self._whole()), self.gaussian()
        if self._cover is not None and self._cover.serves(q, final=final):
            return
        with seeded(0):
            table, error = tabulate(conditional, q, self._fixed_flow(), checked=final)
        if table is None:
            self._marginal_of(self._whole(), None).explain(q.loc, "near the guide's mean")
        self._table, self._cover = table, Cover(q, final, error)
        self.remember(table=table.rows, start=self.blocks.join(q.loc, table(q.loc[None]).loc[0]))

    def locals_at(self, globals_: Tensor) -> Locals:
        if not self.local_sites:
            none = globals_.new_zeros(len(globals_), 0, 1)
            return Locals(none, none[..., None])
        rows = self.recall("table")
        if not len(rows):
            raise ModelError(f"This {type(self).__name__} was saved before it had been trained.")
        if self._table is None or self._table.rows.data_ptr() != rows.data_ptr():
            self._table = Table(rows, self.blocks.index.shape)
        return self._table(globals_)

    def _training_locals(self, globals_: Tensor) -> Locals:
        """The table's locals, or exact ones where its errors would bias the globals."""
        if self._trusts_table is None and not self._audit_table():
            self._cover = None
            self._tabulate(final=False)
            self._audit_table()
        guess = self.locals_at(globals_)
        if self._trusts_table:
            return guess
        # The ELBO has no slope by exact locals, on average. The table's slopes cancel its noise.
        exact = self._conditional_on(self._whole()).at(globals_.detach(), rough=True)
        return Locals(*(part + (true - part).detach() for part, true in zip(guess, exact)))

    def _audit_table(self) -> bool:
        with seeded(self._steps):
            self._trusts_table = not self.local_sites or can_train_on(
                self.locals_at,
                self._conditional_on(self._whole()),
                self.gaussian(),
                self._fixed_flow(),
            )
        return self._trusts_table

    def _nesting(self, outer: Gaussian, locals_at: Callable[[Tensor], Locals]) -> Nesting:
        return Nesting(self.blocks, outer, self._fixed_flow(), locals_at, self._noisy)

    @torch.no_grad()
    def draw(self, z: Tensor) -> Tensor:
        self._tabulate(final=True)
        return self._nesting(self.gaussian(), self._final_locals)(z)

    def _final_locals(self, globals_: Tensor) -> Locals:
        """What draws outside training use: the table, or exact solves if that is too rough."""
        conditional = self._conditional
        if conditional is None or not self._cover or self._cover.error <= MAX_TABLE_ERROR:
            return self.locals_at(globals_)
        parts = map(conditional.at, globals_.detach().split(conditional.density.plan.chunk))
        return Locals(*map(torch.cat, zip(*parts)))

    def core_values(self, z: Tensor) -> dict[str, Tensor]:
        layout, (x, _) = self.outer.layout, self._fixed_flow()(self.gaussian().unwhiten(z))
        if layout.moving:  # The model must run, so it needs some locals.
            locals_ = self.blocks.split(self.centre())[1].expand(len(x), -1, -1)
            layout, x = self.layout, self.blocks.join(x, locals_)
        return site_values(self._program, layout, x, list(self.outer.layout.sites))

    def core_coordinates(self) -> Tensor:
        return self.blocks.globals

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

    def median_point(self) -> Tensor:
        return self.draw(torch.zeros_like(self.centre())[None])[0]

    def gaussian(self) -> Gaussian:
        """The Gaussian on the globals, before any flow."""
        return self.outer.gaussian()

    def move_to(self, gaussian: Gaussian) -> None:
        self.outer.move_to(gaussian)
        self.leaves()[FLOW].detach().zero_()
        self.integrates_exactly = False

    def all_leaves(self) -> dict[str, Tensor]:
        outer = {f"outer.{name}": leaf for name, leaf in self.outer.all_leaves().items()}
        return super().all_leaves() | outer

    @pyro_method
    def announce_params(self) -> None:
        super().announce_params()
        self.outer.announce_params()

    def _monotone_sign(self, site: Site) -> int:
        return 0 if self.local_sites else super()._monotone_sign(site)

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        seen = is_training_call(self) and self.data.see(
            whole_program(self, args, kwargs), self.layout, self.centre(), self.outer.centre()
        )
        marginal = None
        if seen:
            marginal = self._marginal_of(self._whole(), None) if self.uses_schur else None
            if marginal is not None:
                self.outer.data.use(marginal, self.outer.centre())
            self.refresh()
        else:
            self._tabulate(final=True)
        transform = self._transform(marginal, self._training_locals if seen else self._final_locals)
        posterior = dist.TransformedDistribution(self.get_base_dist(), transform)
        return pyro.sample(f"_{self._pyro_name}_latent", posterior, infer={"is_auxiliary": True})

    @pyro_method
    def _transform(
        self, marginal: Density | None, locals_at: Callable[[Tensor], Locals]
    ) -> Nesting:
        self.announce_params()
        return self._nesting(self.outer.live(marginal), locals_at)

    def get_transform(self, *args: Any, **kwargs: Any) -> Nesting:
        self._tabulate(final=True)
        return self._transform(None, self.locals_at)

    def __getstate__(self) -> dict[str, Any]:
        if self.prototype_trace is None:
            return super().__getstate__()
        self._tabulate(final=True)
        unsaved = dict.fromkeys(
            ["_conditional", "_attribution", "_table", "_cover", "conditional_mode"]
        )
        return super().__getstate__() | unsaved


def _schur_information(
    marginal: Marginal, globals_: Tensor, basis: Tensor, known: Tensor | None = None
) -> Tensor:
    conditional = marginal.conditional
    return conditional.information(globals_, basis).schur(conditional.recipe.psi())


def _names(names: Collection[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names)
