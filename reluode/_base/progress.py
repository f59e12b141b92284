"""A progress bar on stderr, drawn only when the caller asks for one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def reporting(progress: Any, title: str) -> Iterator[Callable[[Any, Any, float], None] | None]:
    """A callback of (done, total, figure): the caller's own, a bar for True, or None."""
    if progress is not True:
        yield progress or None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total, figure: bar.update(
            task, completed=done, total=total, description=f"{title} {figure:.3g}"
        )
        bar.update(task, completed=1, total=1)
