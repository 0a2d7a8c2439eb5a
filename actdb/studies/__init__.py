"""Published studies, each a script over the public API.

`run` takes a study's name and a folder, and leaves a store and a report there. Each study is the module of its name;
`study.py` is what they share, and `data/` makes their texts. This package may import every layer but `cli` and
`doctor`. It is public, so unlike the other packages it imports what it exports.
"""

import importlib
import os
from pathlib import Path
from typing import Any, Unpack

from actdb._util.errors import check_choice
from actdb._util.options import build_options, takes
from actdb.keywords import StudyKeywords
from actdb.studies.options import STUDIES
from actdb.studies.retention import forgetting
from actdb.studies.rewording import reword

__all__ = ["forgetting", "reword", "run"]


@takes(by_name={name: kind for name, (kind, _) in STUDIES.items()})
def run(name: str, out: str | os.PathLike[str], **options: Unpack[StudyKeywords]) -> dict[str, Any]:
    """Run or resume a study in a folder, and return what it wrote to `results.json`."""
    check_choice("study", name, STUDIES)
    settings = build_options(STUDIES[name][0], dict(options)).filled()
    from actdb.studies.study import Study

    return Study(name, Path(out).expanduser(), settings).run(importlib.import_module(f"actdb.studies.{name}"))
