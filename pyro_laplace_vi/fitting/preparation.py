"""From a user's call to a guide that is set up and a target on all the data."""

from contextlib import suppress

import pyro

from ..errors import ModelError
from ..guides import store
from ..guides.base import BaseGuide
from ..target.program import Program
from ..target.target import Target


def prepare(program: Program, guide: BaseGuide) -> Target:
    """Set the guide up, and make the model's params its own."""
    with store.without_earlier_fits():
        if guide.prototype_trace is None:
            # A fit must not depend on what an earlier guide of the same name left in the store.
            params = pyro.get_param_store()
            for name in [name for name in params if name.startswith(f"{guide._pyro_name}.")]:
                del params[name]
        try:
            target = _target(program, guide)
        except (TypeError, ValueError, AttributeError, RuntimeError):
            # The arguments go in as they came, and as tensors only if the model cannot take them.
            if (converted := program.with_tensors()).has_same_inputs(program):
                raise
            target = _target(converted, guide)
    for name in target.params:
        if (entry := store.stored(name)) is not None:
            guide.model_params[name] = entry
    guide.leaves()
    guide.train_on(target)
    return target


def _target(program: Program, guide: BaseGuide) -> Target:
    guide.set_up(*program.args, **program.kwargs)
    centre = guide.centre()
    target = Target(program, guide.layout, centre)
    if not target.plan.accepts_gradients and not program.with_tensors().has_same_inputs(program):
        with suppress(TypeError, ValueError, AttributeError, RuntimeError):
            target = Target(program.with_tensors(), guide.layout, centre)
    if target.plan.subsampled:
        try:
            target = Target(target.program.on_all_rows(), guide.layout, centre)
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
