"""What need not be computed again when only our code changes: references and peers' results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.scores import Moments, read_moments, write_moments

REFERENCES = Path(__file__).parent / "references"
PEERS = Path(__file__).parent / "results" / "peers"

reuses_peers = False  # `--cached-peers` sets it.


def reference(
    name: str, compute: Callable[[], dict[str, Moments]] | None = None
) -> dict[str, Moments]:
    """The moments of a long NUTS run. They are computed once, and kept in the repository."""
    path = REFERENCES / f"{name}.json"
    if compute is not None and not path.exists():
        write_moments(path, compute())
    return read_moments(path)


def peer_result[T](function: Callable[..., T], *args: Any) -> T:
    """Every result is stored, but reused only on request, since times differ from run to run."""
    from joblib import Memory  # Workers import this module before their timed fit.

    cached = Memory(PEERS, verbose=0).cache(function)
    # This records the function's code. Without it, the next lookup would distrust what is stored.
    cached.check_call_in_cache(*args)
    return cached(*args) if reuses_peers else cached.call(*args)[0]
