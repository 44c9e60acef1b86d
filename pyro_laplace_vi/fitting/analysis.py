"""From a user's call to a guide that is set up, and the log joint on all the data."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyro
from pyro.infer.autoguide import init_to_median
from torch import Tensor

from ..errors import ModelError, SimulatorError
from ..model.conversion import TYPE_ERRORS, first_that_runs
from ..model.gradient_check import has_true_gradients_near
from ..model.inspection import inspect
from ..model.joint import Joint
from ..model.layout import Layout
from ..model.program import Program
from ..model.randomness import refuse_randomness, refuse_variational_gp
from ..model.recorded import recorded
from ..pyro_api import store
from ..pyro_api.guides.base import BaseGuide
from ..pyro_api.guides.gaussian import GaussianGuide
from ..simulators.ledger import OutOfRuns, current_ledger
from .choice import Nest, choose


class Analysis(NamedTuple):
    guide: BaseGuide
    joint: Joint
    reason: str
    """Why this guide."""
    is_smooth: bool
    """Whether the model's gradients may be trusted for the search for a start."""
    is_funnel: bool
    """Whether that search would lead down a funnel, so that the guide's own start is better."""


def analyse(program: Program, guide: BaseGuide | None, *, nesting: Nest) -> Analysis:
    """Choose a guide if none is given, set it up, and make the model's params its own."""
    if not program.as_in_format_1:  # What was saved then must still open.
        refuse_variational_gp(program.model)
    with store.without_earlier_fits():
        if guide is not None and guide.prototype_trace is not None:
            guide.requires_grad_().leaves()  # It may have been frozen for NUTS.
        try:
            program, start, joint = first_that_runs(
                program.forms(codes_text=True), partial(_examine, guide)
            )
        except OutOfRuns:
            raise SimulatorError("max_runs is too small even to set the model up.") from None
    reason, is_smooth, is_funnel = "as given", True, False
    if joint.layout.dim:
        joint = recorded(joint)
        is_smooth = _is_smooth(joint, start)
    else:
        _check_without_latents(joint, guide)
    if guide is None:
        guide, reason, is_funnel = choose(joint, start, nesting if is_smooth else Nest.NOTHING)
    guide.data.use(joint)
    if guide.prototype_trace is None:
        # A fit must not depend on what an earlier guide of the same name left in the store.
        params = pyro.get_param_store()
        for name in [name for name in params if name.startswith(f"{guide.prefix}.")]:
            del params[name]
        guide.build(program, joint.layout, start)
    for name in joint.params:
        if (entry := store.stored(name)) is not None:
            guide.model_params[name] = entry
    guide.leaves()
    reason = f"{type(guide).__name__}, {reason}."
    for plate, rows in joint.given_rows.items():
        reason += f" Plate {plate!r} has only its {len(rows):,} given rows, scaled up as in Pyro."
    return Analysis(guide, joint, reason, is_smooth, is_funnel)


def _check_without_latents(joint: Joint, guide: BaseGuide | None) -> None:
    if joint.layout.calls or not (joint.params or joint.layout.enumerated):
        raise ModelError(
            "The model has no latent sites or params, so there is nothing to fit. Declare each "
            "unknown with pyro.sample(name, prior)."
        )
    if joint.params and not joint.has_gradients:
        raise ModelError(
            f"The model leaves PyTorch, so its params {list(joint.params)} have no gradients. Make "
            "each a sample site with a wide prior."
        )
    if not isinstance(guide, GaussianGuide | None):
        raise ModelError("The model has no continuous latent sites. Fit it without guide=.")


def _is_smooth(joint: Joint, start: Tensor) -> bool:
    """Test the gradients at once, as a search by wrong ones would waste thousands of runs.

    A model that passes, and runs under vmap, is taken to be cheap and is not held to the budget.
    """
    ledger, plan = current_ledger(), joint.plan
    if not plan.accepts_gradients or not ledger.counts_evaluations:
        return plan.accepts_gradients
    with suppress(OutOfRuns, RuntimeError):
        if has_true_gradients_near(joint, start):
            ledger.limits_evaluations = not plan.batcher.vectorised
            return True
    return False


def _examine(guide: BaseGuide | None, program: Program) -> tuple[Program, Tensor, Joint]:
    if guide is None or guide.prototype_trace is None:
        seen = program if guide is None else replace(program, model=guide.model)
        layout, start = inspect(seen, init_to_median if guide is None else guide.init_loc_fn)
    else:
        layout, start = guide.layout, guide.centre()
    joint = _on_all_rows(program, layout, start)
    if not joint.plan.accepts_gradients:
        converted = program.with_tensors()
        if not converted.is_same_data(program):
            with suppress(*TYPE_ERRORS):
                return converted, start, _on_all_rows(converted, layout, start)
    return program, start, joint


def _on_all_rows(program: Program, layout: Layout, start: Tensor) -> Joint:
    joint = Joint.of(program, layout, start)
    if joint.plan.subsampled:
        plate = joint.plan.subsampled[0]
        try:
            whole = Joint.of(program.on_all_rows(even_given=True), layout, start)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ModelError(
                f"The model fails on all rows of the subsampled plate {plate!r}"
                ", so it holds only a minibatch. Pass it all the data and index that with the "
                "indices that the plate yields, or train on minibatches in a pyro.infer.SVI loop."
            ) from error
        keeps_rows = joint.given_rows and not program.as_in_format_1
        joint = (keeps_rows and _on_given_rows(joint)) or whole
    refuse_randomness(joint)
    return joint


def _on_given_rows(first: Joint) -> Joint | None:
    """The density on the rows that are passed as `subsample`, unless each run has new ones."""
    joint = Joint.of(first.program.on_all_rows(), first.layout, first.example)
    if not joint.has_same_rows(first):
        return None
    for site in joint.layout.sites.values():
        for plate in {frame.name for frame in site.frames} & set(joint.plan.subsampled):
            raise ModelError(
                f"Site {site.name!r} is in plate {plate!r}, whose subsample= leaves some of its "
                "entries with no density. To fit those rows alone, make the plate as long as they "
                "are, and index the data with them."
            )
    return replace(joint, plan=replace(joint.plan, subsampled=()))  # There are no other rows.
