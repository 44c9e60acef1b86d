"""The runs of earlier fits that a new fit of the same solvers learns from."""

import hashlib
from functools import cache
from typing import Any

import numpy as np
import torch

from ..roms.surrogate import CallRuns, Runs
from ..seeding import new_seed
from ..simulators.journal import Run
from ..simulators.ledger import current_ledger
from ..simulators.signature import Signature
from .identity import describe
from .problem import Problem


def inherited_runs(problem: Problem) -> Runs:
    joint = problem.joint
    readings = describe(joint, problem.start.centre)["readings"].cpu().numpy()
    fit = new_seed(), problem.tolerance, hashlib.sha256(readings.tobytes()).digest()

    @cache
    def runs_of(simulator: Any, signature: Signature) -> list[Run]:
        return current_ledger().inheritance(simulator, signature, fit)

    def stacked(rows: list[Any], width: int) -> torch.Tensor:
        return torch.as_tensor(np.array(rows).reshape(len(rows), width)).to(joint.example)

    found = []
    for simulator, (inputs, outputs, *_) in zip(joint.simulators, joint.layout.calls):
        runs = [run for run in runs_of(simulator, inputs) if run.signature == outputs]
        batch = CallRuns(
            stacked([run.inputs for run in runs], inputs.size),
            stacked([run.outputs for run in runs], outputs.size),
        )
        if simulator.jacobian and (slopes := runs_of(simulator.jacobian, inputs)):
            by_input = {run.inputs.tobytes(): run.outputs for run in slopes}
            unknown = np.full_like(np.asarray(slopes[0].outputs), np.nan)
            flat = stacked(
                [by_input.get(run.inputs.tobytes(), unknown) for run in runs], unknown.size
            )
            batch = batch._replace(
                jacobians=simulator.jacobian.matrices(flat, inputs, outputs.size)
            )
        found.append(batch)
    return found
