"""From a user's call to a guide that is set up and a target on all the data."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import pyro
import torch
from pyro.infer.autoguide import init_to_median
from torch import Tensor

from ..errors import CheckpointError, ModelError, SimulatorError
from ..gaussian.families import DiagonalGaussian
from ..guides import store
from ..guides.base import BaseGuide
from ..guides.gaussian import MAX_DENSE_DIM, AutoFullCovariance, AutoMeanField
from ..guides.nested import AutoNestedLaplace
from ..guides.training import is_twice_differentiable
from ..nesting.structure import find_blocks
from ..target.inspection import inspect
from ..target.layout import Layout
from ..target.program import Program
from ..target.target import Target

# What a model raises when it is given NumPy or pandas data where it needs tensors.
_TYPE_ERRORS = (TypeError, ValueError, AttributeError, RuntimeError, KeyError)
# Fewer groups than this are not worth nesting.
MIN_GROUPS = 3
# Independent coordinates get a diagonal covariance from this many on.
MIN_DIAGONAL_DIM = 100
# Below this many numbers in a Hessian's worth of gradients, threads save next to nothing.
MIN_THREADED_WORK = 2**21


class Prepared(NamedTuple):
    guide: BaseGuide
    target: Target
    reason: str
    """Why this guide."""


def prepare(program: Program, guide: BaseGuide | None, *, may_nest: bool) -> Prepared:
    """Choose a guide if none is given, set it up, and make the model's params its own."""
    with store.without_earlier_fits():
        if guide is not None and guide.prototype_trace is not None:
            guide.requires_grad_().leaves()  # It may have been frozen for NUTS.
        program, start, target = _examine_or_convert(program, guide)
    reason = "as given"
    if guide is None:
        guide, reason = _choose(target, start, program, may_nest)
    if guide.prototype_trace is None:
        # A fit must not depend on what an earlier guide of the same name left in the store.
        params = pyro.get_param_store()
        for name in [name for name in params if name.startswith(f"{guide._pyro_name}.")]:
            del params[name]
        guide.build(program, target.layout, start)
    for name in target.params:
        if (entry := store.stored(name)) is not None:
            guide.model_params[name] = entry
    guide.leaves()
    guide.train_on(target)
    return Prepared(guide, target, f"{type(guide).__name__}, {reason}.")


@contextmanager
def threads_for(target: Target) -> Iterator[None]:
    """Keep a small model to one thread: on a busy machine, more are far slower."""
    threads, layout = torch.get_num_threads(), target.layout
    small = target.plan.work * layout.dim < MIN_THREADED_WORK
    # A user's solver may want the threads itself.
    torch.set_num_threads(1 if small and not layout.calls else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _examine_or_convert(
    program: Program, guide: BaseGuide | None
) -> tuple[Program, Tensor, Target]:
    """The arguments go in as they came, and as tensors only if the model cannot take them."""
    try:
        return _examine(program, guide)
    except (CheckpointError, SimulatorError):
        raise
    except _TYPE_ERRORS as error:
        failure = error
    try:
        if (converted := program.with_tensors()).is_same_data(program):
            raise failure
        return _examine(converted, guide)
    except (ModelError, CheckpointError, SimulatorError):
        raise
    except (*_TYPE_ERRORS, IndexError):
        frames = [label for label, value in program.named_inputs() if hasattr(value, "columns")]
        if not frames:
            raise
        raise ModelError(
            f"The model raised {failure!r}. If it mixes tensors with columns of the DataFrame in "
            f"{frames[0]}, pass each column as an argument of its own, which fit can convert."
        ) from failure


def _examine(program: Program, guide: BaseGuide | None) -> tuple[Program, Tensor, Target]:
    if guide is None or guide.prototype_trace is None:
        seen = program if guide is None else replace(program, model=guide.model)
        layout, start = inspect(seen, init_to_median if guide is None else guide.init_loc_fn)
    else:
        layout, start = guide.layout, guide.centre()
    target = _on_all_rows(program, layout, start)
    if not target.plan.accepts_gradients:
        converted = program.with_tensors()
        if not converted.is_same_data(program):
            with suppress(*_TYPE_ERRORS):
                return converted, start, _on_all_rows(converted, layout, start)
    return program, start, target


def _on_all_rows(program: Program, layout: Layout, start: Tensor) -> Target:
    target = Target(program, layout, start)
    if target.plan.subsampled:
        try:
            target = Target(program.on_all_rows(), layout, start)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ModelError(
                f"fit uses all rows of the subsampled plate {target.plan.subsampled[0]!r}, and the "
                "model fails on them. Pass it all the data and index that with the indices that "
                "the plate yields, or train on minibatches in a pyro.infer.SVI loop."
            ) from error
    if target.plan.is_random:
        raise ModelError(
            "The model draws random numbers outside its sample sites, as dropout, a hand-made "
            "minibatch or a blocked site does, so it has no fixed density. Make them sample sites "
            "or a plate's subsample_size, or train in a pyro.infer.SVI loop."
        )
    return target


def _choose(
    target: Target, start: Tensor, program: Program, may_nest: bool
) -> tuple[BaseGuide, str]:
    layout, blocks = target.layout, None
    if may_nest and not layout.calls and target.plan.accepts_gradients:
        with suppress(RuntimeError):
            blocks = find_blocks(target, start)
    if blocks is not None and len(blocks.index) >= MIN_GROUPS:
        (groups, size), globals_ = blocks.index.shape, len(blocks.globals)
        if not globals_ and size == 1 and groups >= MIN_DIAGONAL_DIM:
            return AutoMeanField(program.model), "as the latents are independent of each other"
        worthwhile = 0 < globals_ <= min(groups * size, MAX_DENSE_DIM)
        if worthwhile and is_twice_differentiable(
            target, DiagonalGaussian(start, torch.full_like(start, 0.01))
        ):
            guide = AutoNestedLaplace(program.model)
            guide.found = target, blocks
            names = ", ".join(map(repr, dict.fromkeys(blocks.site_names(layout))))
            return guide, f"as {names} form {groups:,} groups that are independent given the rest"
    return AutoFullCovariance(program.model), "the default"
