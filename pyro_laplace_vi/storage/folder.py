"""The files of a checkpoint."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import CheckpointError
from . import archive

MANIFEST, STATE = "manifest.npz", "state.npz"
RUN_NAME = re.compile(r"\d+-[0-9a-f]{32}\.npz")
# What we, file managers and file systems leave in a folder. Hidden files are ignored too.
_HARMLESS = re.compile(r"\..*|.*\.partial|Thumbs\.db|desktop\.ini|lost\+found")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = archive.full_path(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other fits out of it."""
        import filelock  # Most fits have no checkpoint, and need not wait for this.

        if not self._is_usable():
            raise CheckpointError(f"{self.path} exists and is not a checkpoint. Choose a new path.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise CheckpointError(
                f"The checkpoint {self.path} is in use by a fit that is still running. Wait for "
                "that one to end, or give each fit a folder of its own."
            ) from None
        with lock:
            yield

    def _is_usable(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        others = {name for name in os.listdir(self.path) if not _HARMLESS.fullmatch(name)}
        return MANIFEST in others or bool(self.run_names()) or others <= {STATE, "runs", "factors"}

    def run_names(self) -> list[str]:
        """The files of runs, latest first."""
        files = [f for f in (self.path / "runs").glob("*") if RUN_NAME.fullmatch(f.name)]
        return [file.name for file in sorted(files, key=lambda file: -file.stat().st_mtime_ns)]

    def fit_numbers(self) -> list[int]:
        """Those of the fits after the first."""
        return sorted(int(f.name) for f in (self.path / "fits").glob("*") if f.name.isdecimal())

    def read(self, name: str) -> Any:
        """A file's content, or None if it is missing or damaged. A fit can do without any one."""
        try:
            return archive.read(self.path / name)
        except FileNotFoundError:
            return None
        except archive.DamagedFile as error:
            warnings.warn(f"{error} The fit goes on without it.", RuntimeWarning, stacklevel=2)
            return None

    def write(self, name: str, content: Any) -> None:
        try:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            archive.write(self.path / name, content)
        except OSError as error:
            error.add_note(
                f"The checkpoint {self.path} could not be written. The Simulator still holds every "
                "finished run: mend the cause, and make the same call again in this process."
            )
            raise
