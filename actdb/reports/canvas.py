"""Where a plot goes. It imports nothing of Matplotlib, so that a report need not."""

import os
from dataclasses import dataclass
from typing import Any

PathLike = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Canvas:
    path: PathLike
    ax: Any  # the user's Axes, or a list of them, or None


Output = PathLike | Canvas
