"""Saved dictionaries: a record for each name, and a file of weights that is named by its own checksum."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from actdb._util.errors import Error, listing, notify
from actdb._util.scratch import Scratch
from actdb.store.bucket.keys import Location
from actdb.store.contents.shared_drafts import copy_file
from actdb.store.files import can_memory_map, delete, file_checksum, list_names, make_folder, replacing
from actdb.store.format.records import Run, SiteName
from actdb.store.format.validation import Count, Hash, LayerNumber, Text, read_record, write_record
from actdb.store.local import content_id
from actdb.store.store import Contents, Store

NEURONS = "neurons"  # "neurons:64" stands where a dictionary's name does, and needs none
# Module paths whose output is that of a named site, unless a norm follows.
SITE_OF_MODULE = {"mlp": "mlp_out", "attention": "attn_out", "attn": "attn_out", "self_attn": "attn_out"}


@dataclass(frozen=True, kw_only=True)
class Dictionary:
    """A record in dictionaries/. docs/format.md says how its settings and weights make features."""

    name: Text
    kind: Literal["relu", "jumprelu", "topk", "gated"]
    weights: Hash
    width: Count
    n_features: Count
    k: Count | None
    subtract_b_dec: bool
    center: bool
    normalize: Literal["none", "layer_norm", "constant_norm_rescale"]
    site: SiteName | None
    layer: LayerNumber | None
    output_site: SiteName | None  # of a transcoder
    model: Text | None

    @property
    def id(self) -> str:
        """A hash of all that decides a row's features."""
        return content_id([self.weights, self.k, self.subtract_b_dec, self.center, self.normalize, self.output_site])

    def lies_at(self, site: str, layer: int) -> bool:
        """Whether these are the rows that it was trained on, as far as that is known."""
        if self.site and self.layer is not None:
            return same_place(self.site, self.layer, site, layer)
        is_own_site = not self.site or SITE_OF_MODULE.get(self.site, self.site) == SITE_OF_MODULE.get(site, site)
        return is_own_site and self.layer in (None, layer)

    def misplaced(self, site: str, layer: int) -> str | None:
        """The notice to give, if it does not lie there."""
        if self.lies_at(site, layer):
            return None
        own = (self.site or site) + ("" if self.layer is None else f" at layer {self.layer}")
        return (
            f"Dictionary {self.name!r} was trained on {own}, and is applied to {site} at layer {layer}. Its features "
            "may mean nothing there."
        )


def same_place(site: str, layer: int, other_site: str, other_layer: int) -> bool:
    return _plain_place(site, layer) == _plain_place(other_site, other_layer)


def _plain_place(site: str, layer: int) -> tuple[str, int]:
    return ("resid_post", layer - 1) if site == "resid_pre" else (SITE_OF_MODULE.get(site, site), layer)


def check_dictionary_name(name: object) -> None:
    # A colon or a comma would end the name in an edit, or in `encode`.
    if not isinstance(name, str) or not name or name != name.strip() or not name.isprintable() or {*":,'"} & {*name}:
        raise Error(f"A dictionary cannot be named {name!r}. Give printable text with no colon, comma or quote.")
    if name == NEURONS:
        raise Error(f"The name {NEURONS!r} stands for a row's own largest values. Choose another.")


def record_path(store: Store, name: str) -> Location:
    return store.root / "dictionaries" / f"{content_id(name)}.json"


def record_paths(store: Store) -> list[Location]:
    folder = store.root / "dictionaries"
    return [folder / name for name in list_names(folder) if name.endswith(".json")]


def weights_path(store: Store, saved: Dictionary) -> Location:
    return store.root / "dictionaries" / f"{saved.weights}.safetensors"


def read_dictionary(path: Location) -> Dictionary:
    try:
        return read_record(path, Dictionary)
    except Error as error:
        raise type(error)(f"{error} Save that dictionary again.") from None


def load_dictionary(store: Store, name: str) -> Dictionary:
    if not isinstance(name, str):
        raise Error(f"A {type(name).__name__} is no name. Save it with db.save_dictionary, and give that.")
    if not record_path(store, name).is_file():
        names = sorted(read_dictionary(path).name for path in record_paths(store))
        raise Error(f"No dictionary is saved as {name!r}. Saved: {listing(names)}. Save one with db.save_dictionary.")
    return read_dictionary(record_path(store, name))


@contextmanager
def local_weights(store: Store, saved: Dictionary) -> Iterator[Path]:
    """The file of weights on this machine, checked."""
    path = weights_path(store, saved)
    with Scratch() as scratch:
        if path.is_file() and not can_memory_map(path):
            copy_file(path, scratch / path.name)
            path = scratch / path.name
        if not path.is_file() or file_checksum(path) != saved.weights:
            raise Error(f"{weights_path(store, saved)} is missing or was altered. Save {saved.name!r} again.")
        yield Path(str(path))


def users_of(contents: Contents, name: str) -> list[Run]:
    """The runs that hold a dictionary's features."""
    runs = (contents.all_runs | contents.without_index).values()
    return [run for run in runs if any(one.dictionary == name for one in run.feature_sets)]


def check_is_free_for(store: Store, saved: Dictionary) -> None:
    """Two dictionaries' features under one name would pass for one's."""
    for run in users_of(store.contents(), saved.name):
        if any(one.dictionary == saved.name and one.dictionary_id != saved.id for one in run.feature_sets):
            raise Error(
                f"{store.root} holds features of another dictionary named {saved.name!r}, in run {run.name!r}. "
                "Choose another name, or remove those with db.remove_dictionary."
            )


def save_dictionary(store: Store, saved: Dictionary, weights: Path) -> None:
    """It replaces whatever had the name, unless that has features in the store."""
    saved = replace(saved, weights=file_checksum(weights))
    with store.lock():
        check_is_free_for(store, saved)
        target = weights_path(store, saved)
        make_folder(target.parent)
        if not target.is_file() or file_checksum(target) != saved.weights:
            with replacing(target) as temporary:
                shutil.copyfile(weights, temporary)
        write_record(record_path(store, saved.name), asdict(saved))
        drop_unused_weights(store)


def copy_dictionaries(source: Store, target: Store, used: set[str], *, all_saved: bool) -> None:
    """Copy those whose features are to be copied, and perhaps all others. The target keeps its own."""
    others = [read_dictionary(path) for path in record_paths(source)] if all_saved else []
    for saved in dict.fromkeys([*(load_dictionary(source, name) for name in sorted(used)), *others]):
        if not record_path(target, saved.name).is_file():
            with local_weights(source, saved) as path:
                save_dictionary(target, saved, path)
        elif load_dictionary(target, saved.name).id != saved.id:
            clash = f"{target.root} has another dictionary named {saved.name!r}"
            if saved.name in used:
                raise Error(f"{clash}, so these features would pass for its. Remove it there first.")
            notify(f"{clash}, and keeps it.")


def drop_unused_weights(store: Store) -> None:
    """Under the lock. A record that cannot be read may name any file."""
    try:
        used = {weights_path(store, read_dictionary(path)).name for path in record_paths(store)}
    except Error:
        return
    for name in list_names(store.root / "dictionaries"):
        if name.endswith(".safetensors") and name not in used:
            delete(store.root / "dictionaries" / name)
