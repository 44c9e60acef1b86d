"""Nested data as one .npz file: arrays as they are, all else as JSON. Reading runs no code."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import CheckpointError

FORMAT = "pyro_laplace_vi"
VERSION = 4


class DamagedFile(CheckpointError):
    """A file cannot be understood."""


def full_path(path: str | os.PathLike[str]) -> Path:
    """A path that keeps its meaning if a solver changes the working directory."""
    return Path(path).expanduser().absolute()


def write(path: Path, content: Any) -> None:
    """Replace the file in one step, so that a kill leaves either the old content or the new."""
    arrays: dict[str, Any] = {}

    def set_aside(array: Any) -> dict[str, str]:
        name = f"array{len(arrays)}"
        arrays[name] = array.detach().cpu().numpy() if isinstance(array, torch.Tensor) else array
        return {"__array__": name}

    text = json.dumps({"format": FORMAT, "version": VERSION, "content": content}, default=set_aside)
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> Any:
    """What `write` was given, with lists for tuples and tensors for arrays."""
    with path.open("rb") as file:  # A file that cannot be opened is not thereby damaged.
        try:
            with np.load(file, allow_pickle=False) as arrays:

                def put_back(node: dict[str, Any]) -> Any:
                    is_array = node.keys() == {"__array__"}
                    return torch.from_numpy(arrays[node["__array__"]]) if is_array else node

                root = json.loads(arrays["json"].tobytes(), object_hook=put_back)
                name, version, content = root["format"], root["version"], root["content"]
        except Exception as error:
            raise DamagedFile(f"{path} is damaged, or was not written by {FORMAT}.") from error
    if name != FORMAT or version > VERSION:
        raise CheckpointError(f"{path} has format {name} {version}. Upgrade {FORMAT} to open it.")
    return content
