"""The training data, for guides that are computed from the model.

`Predictive` calls a guide with other arguments, and `median` with none. Such a guide must keep to
what it was trained on.
"""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.poutine.block_messenger import BlockMessenger
from torch import Tensor

from ..errors import ModelError
from ..model.joint import Joint
from ..model.layout import Layout
from ..model.program import Model, Program
from ..model.recorded import recorded
from ..seeding import seeded
from . import store


def whole_program(guide: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
    """The guide's model with its likelihood in view, and other guides' latents at their medians."""
    if guide.master is None:
        return Program(_unblocked(guide.model), args, kwargs)
    master = guide.master()
    sites = master.prototype_trace.iter_stochastic_nodes()
    others = {
        name: site["value"].detach() for name, site in sites if name not in guide.layout.sites
    }
    with torch.no_grad(), poutine.block():
        for part in master.children():
            if part is not guide and getattr(part, "prototype_trace", None) is not None:
                others |= part.median(*args, **kwargs)
    return Program(poutine.condition(master.model, others), args, kwargs)


def _unblocked(model: Model) -> Model:
    wrapper = getattr(model, "func", None)
    if (
        isinstance(wrapper, partial)
        and wrapper.args
        and isinstance(wrapper.args[0], BlockMessenger)
    ):
        return _unblocked(wrapper.args[1])
    return model


class _Call(NamedTuple):
    program: Program
    joint: Joint
    is_new: bool
    """Whether its arguments differ from those of the call before it."""

    def reads_the_same(self, program: Program) -> bool:
        """Whether another call is of the same model, and the store still holds its params."""
        entries = ((store.stored(name), leaf) for name, leaf in self.joint.params.items())
        is_current = all(entry is not None and entry.leaf is leaf for entry, leaf in entries)
        return is_current and program.model == self.program.model


class TrainingData:
    """The latest training call, as a density. One that is repeated gets recorded.

    Scoring held-out data looks just like a training call. So new data are on trial until the
    guide's mean has moved, and `settle` goes back to the old ones if it has not.
    """

    def __init__(self) -> None:
        self._call: _Call | None = None
        self._before_trial: tuple[Tensor, _Call] | None = None
        self._whole: tuple[Joint, Joint | None] | None = None
        self._calls = self._plain_calls = 0
        self._rows_vary = False
        """Whether the rows given as `subsample` are minibatches, and not one training set."""

    @property
    def is_new(self) -> bool:
        return self._call is not None and self._call.is_new

    def use(self, joint: Joint) -> None:
        """Take the data that `fit` is about to use, with no trial."""
        self._call, self._before_trial = _Call(joint.program, joint, False), None

    def see(self, program: Program, layout: Layout, x: Tensor, mean: Tensor | None) -> Joint:
        """The density for a call: the same object as last time, if the call is the same."""
        last, joint = self._call, self._joint_for(program, layout, x)
        if last is None or mean is None:
            self._call, self._before_trial = _Call(program, joint, False), None
            return joint
        if self._before_trial is not None and not torch.equal(self._before_trial[0], mean):
            self._rows_vary |= not last.joint.has_same_rows(self._before_trial[1].joint)
            self._before_trial = None
        is_new = not program.is_same_data(last.program)
        if is_new and self._before_trial is None:
            self._before_trial = mean.clone(), last
        self._call = _Call(program, joint, is_new)
        return joint

    def _joint_for(self, program: Program, layout: Layout, x: Tensor) -> Joint:
        last = self._call
        if last is None or not last.reads_the_same(program):
            return Joint.of(program, layout, x)
        is_same, joint = program.is_same_data(last.program), last.joint
        if not is_same:
            if not program.has_same_shapes(last.program) or layout.calls or joint.given_rows:
                return Joint.of(program, layout, x)
            joint = joint.with_arguments(program)
        joint.plan.batcher.copies.clear()
        self._calls += 1
        if joint.plain is not joint:
            with seeded(self._calls):  # The guide's draws must not depend on having a recording.
                if joint.is_current(x):
                    return joint
        # A model that cannot be recorded, or that keeps changing, is tried ever more rarely.
        self._plain_calls += 1
        if self._plain_calls.bit_count() == 1:
            return recorded(joint.plain, data_vary=not is_same)
        return joint.plain

    def see_unless_predicting(
        self, program: Program, layout: Layout, x: Tensor, mean: Tensor | None
    ) -> Joint | None:
        """The same, or None if the call lacks observations."""
        given = len(self._call.program.signature) if self._call else 0
        if given and not program.signature:
            return None
        try:
            return self.see(program, layout, x, mean)
        except ModelError:
            if len(program.signature) < given or any(value is None for value in program.inputs()):
                return None
            raise

    def settle(self, mean: Tensor) -> None:
        """Go back to the earlier data if the latest were never trained on."""
        if self._before_trial is not None and torch.equal(self._before_trial[0], mean):
            self._call = self._before_trial[1]
        self._before_trial = None

    @property
    def latest(self) -> Joint | None:
        return self._call and self._call.joint

    def whole(self) -> Joint | None:
        """The latest density on all rows, if there is one and the model can be run on them."""
        joint = self.latest
        if joint is None or not joint.plan.subsampled:
            return joint
        if self._whole is None or self._whole[0] is not joint:
            program = joint.program.on_all_rows(
                even_given=self._rows_vary or joint.layout.has_subsampled_latents
            )
            self._whole = joint, None
            with suppress(RuntimeError, ValueError, IndexError):
                self._whole = joint, Joint.of(program, joint.layout, joint.example)
        if (whole := self._whole[1]) is not None:
            whole.plan.batcher.copies.clear()
        return whole

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainingData, ()  # A pickled guide holds no data.
