"""Telling new rows from the fit's own, where a model has a latent for each row."""

from typing import Any

import numpy as np

from ..errors import ModelError
from ..model.data import as_array
from ..model.joint import Joint
from ..model.program import Program
from ..model.prototype import is_derived, plates_of
from .categories import Place, map_columns, name_of
from .labels import example_sites


def latents_of_other_rows(joint: Joint, given: Program, new: Program) -> set[str]:
    """The discrete latents whose draws are of rows that the new call does not have.

    A continuous one is refused instead, as it may be the level of a series that is to be run under
    other covariates, and only the user can tell.
    """
    changed = _changed_columns(given, new)
    sites = example_sites(joint) if changed else {}
    observed = (msg for msg in sites.values() if msg["is_observed"] and not is_derived(msg))
    rows = {f.name: f.size for msg in observed for f in plates_of(msg) if f.size in changed}
    found = set()
    for name in [*joint.layout.sites, *joint.layout.enumerated] if rows else ():
        for size in (rows[frame.name] for frame in plates_of(sites[name]) if frame.name in rows):
            if name in joint.layout.sites:
                raise ModelError(
                    f"Site {name!r} has an entry for each row, and argument {changed[size]!r} "
                    "differs from the fit's in those rows. If they are new rows, pass as model= a "
                    "function in which that site has another name. If they are the same rows under "
                    "other values, pass the model itself as model=."
                )
            found.add(name)
    return found


def _changed_columns(old: Program, new: Program) -> dict[int, str]:
    """For each length of column in the old call, one that the new call does not begin with."""
    before, after = _columns(old), _columns(new)
    return {
        len(before[place]): name_of(place)
        for place in before
        if place in after and not _begin_alike(before[place], after[place])
    }


def _columns(program: Program) -> dict[Place, np.ndarray]:
    found = {}

    def note(place: Place, value: Any, is_in_frame: bool) -> Any:
        if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
            found[place] = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        return value

    map_columns(note, program)
    return found


def _begin_alike(old: np.ndarray, new: np.ndarray) -> bool:
    shared = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape))
    if old.ndim != new.ndim:
        return False
    if as_array(old) is None or as_array(new) is None:
        return np.array_equal(old[shared].astype(str), new[shared].astype(str))
    return np.allclose(old[shared], new[shared], atol=0, equal_nan=True)
