"""The commands that save, apply, show and remove dictionaries."""

from pathlib import Path
from typing import Annotated, Any

import typer

import actdb
from actdb.analyses.options import HeadOptions
from actdb.cli.common import Memory, StorePath, Where, existing
from actdb.cli.flags import with_flags
from actdb.cli.output import say
from actdb.dictionaries.options import DictionaryOptions, EncodeOptions

_Name = Annotated[str, typer.Argument(help="A saved dictionary's name, or neurons:K.")]


@with_flags(DictionaryOptions)
def save_dictionary(
    store: StorePath,
    name: Annotated[str, typer.Argument(help="What to call it.")],
    source: Annotated[str, typer.Argument(help="Its folder or file, or OWNER/REPOSITORY/FOLDER on the hub.")],
    **options: Any,
) -> None:
    """Keep a sparse autoencoder or transcoder of SAELens, sparsify or Gemma Scope in the store."""
    actdb.open(store).save_dictionary(name, source, **options)
    say(f"Saved dictionary {name!r}.")


@with_flags(EncodeOptions)
def encode(store: StorePath, name: _Name, where: Where = None, memory: Memory = None, **options: Any) -> None:
    """Store the features of stored rows. The same command again resumes."""
    print(existing(store, memory).encode(where, name, **options))


@with_flags(HeadOptions)
def show_feature(
    store: StorePath,
    name: _Name,
    feature: Annotated[int, typer.Argument(help="Its number, from 0.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    where: Where = None,
    **options: Any,
) -> None:
    """Write a page about one feature: its examples, its values, and the tokens that it promotes."""
    existing(store).show_feature(name, feature, where, **options).save(output)
    say(f"Saved {output}.")


def remove_dictionary(store: StorePath, name: _Name) -> None:
    """Delete a dictionary, and the features that encode made with it."""
    existing(store).remove_dictionary(name)
