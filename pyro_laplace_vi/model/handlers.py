"""Pyro handlers that are open around a call of ours."""

from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.seed_messenger import SeedMessenger
from pyro.poutine.trace_messenger import TraceMessenger

from ..errors import ModelError
from ..private_api import open_handlers

_ANY_SITE = {"type": "sample", "name": "", "is_observed": True, "infer": {}}


def refuse_enclosing_handlers(caller: str) -> None:
    """A model runs on batches of points, hidden from outer handlers, so they would do nothing."""
    for handler in reversed(open_handlers()):
        if isinstance(handler, BlockMessenger) and handler.hide_fn(_ANY_SITE):
            return
        if not isinstance(handler, BlockMessenger | SeedMessenger | TraceMessenger):
            raise ModelError(
                f"{caller} was called inside a {type(handler).__name__}, which cannot reach the "
                "model's sites from there. Wrap the model in it instead, as in "
                "poutine.condition(model, data) or poutine.scale(model, scale)."
            )
