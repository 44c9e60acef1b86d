"""Reading a result from the file that `Result.save` wrote."""

import os
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor

from ..approx.draws import Draws
from ..check.check import Check
from ..check.diagnosis import Diagnosis
from ..errors import CheckpointError, ModelError
from ..fitting.analysis import analyse
from ..fitting.choice import Nest
from ..fitting.history import Step, is_same_guide
from ..fitting.identity import is_of_format_1, matches
from ..gaussian.families import Gaussian
from ..infer.descent import OtherMode, PaidRuns
from ..infer.status import Status
from ..model.data import private_copy
from ..model.format_1 import IGNORES_MASKS, switched
from ..model.handlers import refuse_enclosing_handlers
from ..model.joint import Joint
from ..model.program import Model, Program
from ..private_api import tree_map, tree_map_only
from ..pyro_api.guides.base import BaseGuide
from ..pyro_api.guides.gaussian import AutoFullCovariance, AutoMeanField
from ..pyro_api.guides.laplace import AutoLaplaceFamily
from ..pyro_api.guides.nested import AutoNestedLaplace
from ..roms.calls import Calls
from ..roms.rom import Focus
from ..roms.surrogate import Surrogate
from ..seeding import seeded
from ..simulators.ledger import Ledger
from ..simulators.signature import Signature
from ..storage import archive
from ..tolerance import DEFAULT_TOLERANCE
from .answer import Answer
from .fitted_model import FittedModel
from .labels import Labels
from .result import Result

_GUIDES = {
    guide.__name__: guide
    for guide in (AutoFullCovariance, AutoMeanField, AutoLaplaceFamily, AutoNestedLaplace)
}


@torch.inference_mode(False)
def load(
    path: str | os.PathLike[str],
    model: Model,
    *args: Any,
    model_kwargs: dict[str, Any] | None = None,
    guide: BaseGuide | None = None,
) -> Result:
    """Read what `Result.save` wrote, for the same model and data. No simulator is run.

    :param path: The file.
    :param model: The model that was fitted.
    :param args: The arguments that it was fitted with, observations included.
    :param model_kwargs: The same for its keyword arguments.
    :param guide: A new guide, built as the fitted one was. It is needed only if that was given a
        function of the user's, which a file cannot hold.
    """
    saved = archive.read(archive.full_path(path))
    if "outcome" not in saved:
        raise CheckpointError(f"{path} is not a saved result. Resume a checkpoint with fit().")
    name, options = saved["guide"]
    if guide is None and (options is None or name not in _GUIDES):
        raise CheckpointError(
            f"{path} was fitted with a customised {name}. Pass a new one as guide=."
        )
    ledger = _Examples(saved)
    is_old = is_of_format_1(saved["model"])
    with (
        seeded(0),
        pyro.settings.context(module_local_params=False),
        ledger.open(),
        switched(IGNORES_MASKS, is_old),
    ):
        refuse_enclosing_handlers("load")
        args, kwargs = tree_map(private_copy, (args, model_kwargs))
        program = Program(model, args, kwargs or {}, as_in_format_1=is_old)
        guide = guide or _GUIDES[name](model, **options)
        guide.expect_stored(saved["values"])
        try:
            joint = analyse(program, guide, nesting=Nest.NOTHING).joint
        except ModelError as error:
            error.add_note("load needs the same arguments as the fit had, with its observations.")
            raise
    for simulator, version in zip(joint.simulators, saved.get("versions", [])):
        if None not in (version, simulator.version) and str(version) != str(simulator.version):
            raise CheckpointError(
                f"{path} was fitted with version {version!r} of simulator {simulator.name!r}, not "
                f"{simulator.version!r}. Fit again, or pass a Simulator of that version."
            )
    difference, origin = matches(saved["model"], joint.plain), guide.read().gaussian
    if difference is not None or not is_same_guide(saved["values"], guide):
        raise CheckpointError(f"{path} is from another fit: {difference or 'its guide differs'}.")
    guide.load_values(saved["values"])
    posterior, fitted = guide.posterior(), FittedModel.of(joint, saved["model"], program)
    fitted = replace(fitted, versions=saved.get("versions", fitted.versions))
    ledger.num_runs, ledger.num_crashes, ledger.num_failures = saved["counts"]
    paid = _paid_runs(saved, joint, posterior.gaussian)
    tolerance = saved.get("tolerance", DEFAULT_TOLERANCE)
    check = Check(joint, origin, tolerance, paid, saved.get("is_misfit", False))
    status, message, reason = saved["outcome"]
    steps = [Step(**step) for step in saved["steps"]]
    diagnosis = saved["diagnosis"] and Diagnosis(**saved["diagnosis"])
    outcome = guide, Status(status), message, reason, steps
    draws = tree_map_only(Tensor, lambda part: part.to(origin.loc.device), saved.get("draws"))
    answer = Answer(posterior, check, draws and Draws(**draws))
    misses = saved.get("guide_misses", False)
    labels = Labels(*saved.get("labels", [{}, {}]))
    return Result(*outcome, answer, fitted, ledger, saved["seed"], diagnosis, misses, labels)


def _paid_runs(saved: dict[str, Any], joint: Joint, q: Gaussian) -> PaidRuns:
    # Until format 4, only the heaviest rival was kept, and without its Gaussian.
    rivals = saved.get("rivals", [[*saved["rival"], None]] if saved.get("rival") else [])
    runs, last_batch, rivals = tree_map_only(
        Tensor, lambda part: part.to(q.loc), (saved["runs"], saved["last_batch"], rivals)
    )
    surrogate, is_noisy = None, saved.get("is_noisy", False)
    if runs:
        surrogate = Surrogate(joint, Calls.of(joint, q).owners).with_batches(runs)
        surrogate.train(q, Focus.NOISE if is_noisy else Focus.CENTRE)
    others = tuple(OtherMode(mass, site, own and type(q)(*own)) for mass, site, own in rivals)
    return PaidRuns(surrogate, last_batch and tuple(last_batch), None, others, is_noisy)


class _Examples(Ledger):
    """Answers the one run of each call that inspecting a model takes, which needs only shapes."""

    def __init__(self, saved: dict[str, Any]) -> None:
        super().__init__()
        self.examples = list(zip(saved["outputs"], saved["model"]["examples"]))

    def example(self, index: int) -> tuple[Signature, torch.Tensor] | None:
        if index >= len(self.examples):
            return None
        signature, outputs = self.examples[index]
        return Signature.from_json(signature), outputs
