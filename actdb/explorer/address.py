"""An address holds all that a screen shows, so that it can be kept."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlencode

from actdb._util.errors import Error


def href(path: str, **params: object) -> str:
    query = urlencode({name: value for name, value in params.items() if value not in (None, "")})
    return f"/{path}?{query}" if query else f"/{path}"


@dataclass(frozen=True)
class Address:
    path: str
    params: Mapping[str, str]

    def text(self, name: str, default: str = "") -> str:
        return self.params.get(name) or default

    def number(self, name: str, default: int = 0, most: int = 1 << 62) -> int:
        text = self.text(name, str(default)).strip()
        if not re.fullmatch("[0-9]{1,19}", text) or int(text) > most:
            raise Error(f"{name} cannot be {text!r:.60}. Give a whole number from 0 to {most:,}.")
        return int(text)

    def number_if_any(self, name: str) -> int | None:
        return self.number(name) if self.text(name) else None

    def with_(self, **changes: object) -> str:
        """The same screen, with some parameters changed. None leaves one out."""
        return href(self.path, **{**self.params, **changes})
