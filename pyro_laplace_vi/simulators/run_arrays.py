"""Runs in the form that users hand them in and read them out: arrays with a row for each."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from ..errors import SimulatorError
from ..private_api import tree_map
from .journal import Journal, Run
from .signature import Signature, flatten_outputs
from .worker import copy_of


def runs_from(inputs: Any, outputs: Any) -> tuple[Signature, list[Run]]:
    """The signature of the inputs, and the runs whose numbers are all finite."""
    parts = inputs if isinstance(inputs, tuple) else (inputs,)
    arrays = [
        part if isinstance(part, torch.Tensor) else torch.tensor(np.array(part)) for part in parts
    ]
    results = copy_of(outputs)
    shapes = [tuple(array.shape) for array in arrays] + [array.shape for array in results[2]]
    if len({shape[:1] for shape in shapes}) > 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            "Each array of inputs and outputs needs a first dimension with one entry for each run, "
            f"but their shapes are {shapes}. Give the arrays of several arguments as a tuple."
        )
    found, flat = flatten_outputs(results, count := shapes[0][0])
    rows = torch.cat([array.detach().double().reshape(count, -1) for array in arrays], 1)
    runs = [
        Run(own, result, found, 1)
        for own, result in zip(rows.cpu().numpy(), flat)
        if np.isfinite(own).all() and np.isfinite(result).all()
    ]
    return Signature.of_inputs([array[0] for array in arrays]), runs


def arrays_of(journal: Journal, name: str) -> tuple[Any, Any]:
    """Only runs of the commonest shapes can be stacked, so any others are left out."""
    forms = {
        key: (journal.signatures[key], run.signature) for key, run in journal.runs.copy().items()
    }
    if not forms:
        raise SimulatorError(
            f"Simulator {name!r} has no runs yet. To read those of a checkpoint, resume its fit."
        )
    (signature, found), _ = Counter(forms.values()).most_common(1)[0]
    assert found is not None
    runs: list[Any] = [journal.runs[key] for key in forms if forms[key] == (signature, found)]
    inputs = signature.arrays(np.stack([run.inputs for run in runs]))
    outputs = found.tensors(torch.as_tensor(np.stack([run.outputs for run in runs])))
    return inputs[0] if len(inputs) == 1 else tuple(inputs), tree_map(torch.Tensor.numpy, outputs)
