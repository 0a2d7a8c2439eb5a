"""The options of saving a dictionary and of encoding stored rows, for Python and the command line."""

from dataclasses import dataclass
from typing import Annotated

from actdb._util.errors import Error, check_choice, check_count
from actdb.ingest.options import MAX_ACTIVE_HELP
from actdb.ingest.parsing import share_of
from actdb.store.format.records import SITE_NAME


@dataclass(frozen=True, kw_only=True)
class DictionaryOptions:
    site: Annotated[str | None, "Where its rows are read. By default, where its config says."] = None
    layer: Annotated[int | None, "The zero-based block of that site."] = None
    output_site: Annotated[str | None, "Of a transcoder: the site in that block whose rows it predicts."] = None
    center: Annotated[bool, "Take each row's own mean off first, as TransformerLens's centred models do."] = False
    k: Annotated[int | None, "For plain tensors: keep each row's k largest features."] = None
    subtract_b_dec: Annotated[bool, "For plain tensors: subtract b_dec from a row before encoding it."] = False

    def __post_init__(self) -> None:
        for site in (self.site, self.output_site):
            if site is not None and not (isinstance(site, str) and SITE_NAME.fullmatch(site)):
                raise Error(f"A site cannot be named {site!r}. Give one such as resid_post, or a module path.")
        for name, least in (("layer", 0), ("k", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
                object.__setattr__(self, name, int(getattr(self, name)))
        for name in ("center", "subtract_b_dec"):
            check_choice(name, getattr(self, name), [True, False])


@dataclass(frozen=True, kw_only=True)
class EncodeOptions:
    device: Annotated[str, "auto (CUDA, else CPU), cpu, cuda or cuda:N."] = "auto"
    shard: Annotated[str | None, "I/N: do only share I of N, counted from 0, as in a Slurm array."] = None
    max_active: Annotated[int | None, MAX_ACTIVE_HELP] = None
    part_tokens: Annotated[int | None, "Rows between commits: the most work that a crash loses."] = None
    progress: Annotated[bool, "Show progress on stderr."] = True

    def __post_init__(self) -> None:
        share_of(self.shard, 0)  # refuses a shard that is misspelt
        for name in ("max_active", "part_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
