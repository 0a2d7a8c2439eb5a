"""Prints the oldest release of each dependency that pyproject.toml allows, as constraints for `make test-floors`."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in requirements:
            if match := re.match(r"([\w-]+)>=([\d.]+)", requirement):
                print(f"{match[1]}=={match[2]}")
