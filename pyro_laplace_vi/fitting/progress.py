"""One line that says what a fit is doing, and that is cleared when it ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import Event, Thread

from tqdm import tqdm

# A fit that ends within this many seconds shows nothing.
DELAY = 1.0

ShowProgress = Callable[[str, Mapping[str, object]], None]
"""Takes the name of a stage, and its latest figures."""


@contextmanager
def progress_line(is_shown: bool) -> Iterator[ShowProgress]:
    """Its clock runs on a thread, as one pass through a large model can take many seconds."""
    if not is_shown:
        yield lambda stage, figures: None
        return
    line = tqdm(bar_format="fit [{elapsed}] {desc}{postfix}", leave=False, delay=DELAY, miniters=0)
    has_ended = Event()

    def show(stage: str, figures: Mapping[str, object]) -> None:
        line.set_description_str(stage, refresh=False)
        line.set_postfix(dict(figures), refresh=False)
        line.update(0)

    def tick() -> None:
        while not has_ended.wait(DELAY):
            line.update(0)

    (clock := Thread(target=tick, daemon=True)).start()
    try:
        yield show
    finally:
        has_ended.set()
        clock.join()
        line.close()
