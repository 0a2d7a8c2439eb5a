"""Making each piece's prompts: from a column, a template or words, with whatever else a chat takes from its line."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.errors import Error, listing, notify
from actdb._util.spelling import option
from actdb.ingest.options import PromptOptions
from actdb.ingest.prompts.columns import find_column, find_path, missing_column
from actdb.ingest.prompts.pieces import Piece, as_json, is_nested
from actdb.ingest.prompts.skipping import LINE, SOURCE, Skipped, find_bad
from actdb.ingest.prompts.template import Template
from actdb.ingest.prompts.words import Words
from actdb.ingest.tokenizing import MAX_PROMPT_CHARS, BadPrompt, check_ids, check_size
from actdb.store.format.columns import kind_of

# Our own columns. TEXT holds text, or lists of token ids, or each chat as the bytes of its JSON.
TEXT, TOKEN_TYPES = "\0text", "\0token_types"
_CHAT_COLUMNS = ("messages", "conversations")
_SPELT_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
# Columns that look meant for the model, and the option that would use each.
_MEANT_FOR_THE_MODEL = {
    **dict.fromkeys(("system", "system_prompt"), "system_column"),
    **dict.fromkeys(("tools", "functions"), "tools_column"),
    **dict.fromkeys(("chat_template_kwargs", "image", "images", "position_ids", "token_type_ids")),
}


def prompt_kind(type_: pa.DataType) -> str | None:
    """What a column of this type holds: "text", "ids" or "chat". None if it cannot hold prompts."""
    kind = kind_of(type_)
    if kind.startswith("list of struct"):
        return "chat"
    if kind == "list of integer":
        return "ids"
    # A column of empty cells counts as text, so that the error says that a prompt is empty.
    return "text" if kind in ("text", "null", "list of null") else None


class PromptMaker:
    """`fields` are the other columns that the job names, which may be fields within columns."""

    def __init__(self, options: PromptOptions, fields: Iterable[str], skipped: Skipped) -> None:
        self._options, self._skipped = options, skipped
        self._template = None if options.template is None else Template(options.template)
        self._words = Words(options.words_column, options.text_column) if options.words_column else None
        self._fields = [name for name in (options.words_column, options.ids_column, *fields) if name]
        self._pointed_out: set[str] = set()
        self.kind: str | None = None  # of the prompts so far

    @property
    def keys(self) -> tuple[str, ...]:
        """Unless the user named a column, chats and token ids are also looked for under their usual names."""
        options = self._options
        if self._template:
            return (self._template.fields[0],)
        if options.words_column or options.text_column != "text":
            return (options.words_column or options.text_column,)
        if options.ids_column:
            return ("text", options.ids_column, *_CHAT_COLUMNS)
        return ("text", "messages", "input_ids", "conversations")

    def with_prompts(self, piece: Piece) -> Piece:
        """The piece with its prompts checked, in the column TEXT."""
        if self._skipped.allowed or self._words or self._options.window:
            # Only these pick rows. The type of a column of objects is part of a dataset's id, so otherwise it stays.
            piece = piece.without_views()
        for name in self._fields if self._template else (self._options.text_column, *self._fields):
            piece = piece.with_field(name)
        if self._words:
            self._words.find_labels(piece)
        try:
            made, kind = self._make(piece)
        except BadPrompt:
            if not self._skipped.allowed:
                raise
            whole = piece
            bad = find_bad(0, len(piece.table), lambda start, stop: self._make(whole.take(range(start, stop))))
            for i, error in bad.items():
                self._skipped.add(error, piece.source, piece.lines[i])
            piece = piece.take([i for i in range(len(piece.table)) if i not in bad])
            if not len(piece.table):
                return piece
            made, kind = self._make(piece)
        if self.kind not in (None, kind):
            raise Error(f"From {piece.where(0)} on, text, chats or token ids are mixed. Give each kind its own run.")
        is_first, self.kind = self.kind is None, kind
        self._point_out_unused(piece, made.table)
        if is_first:
            self._point_out_likely_slips(piece, made.table, kind)
        if not self._skipped.allowed:
            return made
        sources = pa.repeat(piece.source.encode(errors="backslashreplace").decode(), len(piece.table))
        table = made.table.append_column(SOURCE, sources).append_column(LINE, pa.array(piece.lines, pa.int64()))
        return replace(made, table=table)

    def _make(self, piece: Piece) -> tuple[Piece, str]:
        options = self._options
        ids_name = find_column(piece.table.column_names, options.ids_column) if options.ids_column else None
        if ids_name:
            piece = _unpadded(piece, ids_name)
        if self._words:
            piece, texts = self._words.split(piece)
            made, kind = replace(piece, table=piece.table.append_column(TEXT, texts)), "text"
        elif self._template:
            made, kind = replace(piece, table=piece.table.append_column(TEXT, self._template.fill(piece))), "text"
        else:
            made, kind = self._from_column(piece, ids_name)
        if self._skipped.allowed:
            _check_early(made, kind, ids_name)
        if kind == "chat" or (kind == "text" and options.wants_chats):
            return self._as_chats(made, piece), kind
        return made, kind

    def _from_column(self, piece: Piece, ids_name: str | None) -> tuple[Piece, str]:
        name = self._column_name(piece)
        is_named = name.strip().lower() == self._options.text_column.lower()
        column = piece.table[name]
        kind = prompt_kind(column.type)
        is_irregular = is_nested(piece.originals.get(name, ())) and pa.types.is_string(column.type)
        if kind == "chat" or is_irregular or (kind == "text" and not is_named and name.lower() in _CHAT_COLUMNS):
            chats = [_chat(cell, piece.where(i), is_named) for i, cell in enumerate(piece.cells(name) or [])]
            table = piece.table.set_column(piece.table.column_names.index(name), TEXT, pa.nulls(len(chats)))
            return replace(piece, table=table, originals={**piece.originals, TEXT: chats}), "chat"
        if not kind or (kind == "text" and not is_named):
            raise BadPrompt(
                f"The prompt in {piece.where(0)} is {column[0].as_py()!r:.60}. Give text in column "
                f"{self._options.text_column!r}, or lists of messages or of token ids. For lists of words, give "
                f"{option('words_column')}."
            )
        if kind == "ids":
            if self._options.ids_column and ids_name != name:
                raise Error(
                    f"Column {name!r} holds token ids, and {option('ids_column')} names another. Give one of the two."
                )
            piece = piece if ids_name else _unpadded(piece, name)
            column = piece.table[name]
        elif any(pa.types.is_dictionary(chunk.type) for chunk in column.chunks):
            column = pa.chunked_array([column.to_pylist()], pa.string())
        if pa.types.is_nested(column.type):
            sizes = pc.list_value_length(column)
        else:
            sizes = pc.binary_length(column.cast(pa.string()))
        first_empty = pc.index(sizes.fill_null(0), 0).as_py()
        if first_empty >= 0:
            raise _empty(piece.where(first_empty), name)
        return replace(piece, table=piece.table.set_column(piece.table.column_names.index(name), TEXT, column)), kind

    def _column_name(self, piece: Piece) -> str:
        names: list[str] = piece.table.column_names
        for candidate in self.keys:
            if name := find_column(names, candidate):
                if names.count(name) > 1:
                    raise Error(f"Two columns of {piece.source} are named {name!r}. Rename one.")
                return name
        raise missing_column(piece.source, self._options.text_column, _with_fields(piece.table.schema))

    def _as_chats(self, made: Piece, given: Piece) -> Piece:
        """Chats travel as JSON, since that keeps the order of their keys and the types of their numbers."""
        chats: list[Any] = made.originals.get(TEXT) or made.table[TEXT].to_pylist()
        more = {key: self._cells(given, name) for key, name in self._options.chat_columns.items()}
        if more:
            chats = [{"messages": chat} | {key: more[key][i] for key in more} for i, chat in enumerate(chats)]
        spelt = []
        for i, chat in enumerate(chats):
            if "reply" in more:
                chat["reply"] = _reply(chat["reply"], made.where(i))
            try:
                spelt.append(as_json(chat).encode())
            except (ValueError, TypeError, RecursionError) as error:
                raise BadPrompt(f"The chat in {made.where(i)} cannot be written as JSON ({error}). Mend it.") from None
        table = made.table.set_column(made.table.column_names.index(TEXT), TEXT, pa.array(spelt, pa.binary()))
        return replace(made, table=table, originals={})

    def _cells(self, piece: Piece, name: str) -> list[Any]:
        cells = piece.cells(name)
        if cells is None and piece.unit != "row" and not piece.untyped:
            return [None] * len(piece.table)  # records may leave a key out; it is an error only if all do
        if cells is None:
            raise no_chat_column(name, piece.table.column_names)
        return cells

    def _point_out_unused(self, given: Piece, made: pa.Table) -> None:
        used = {*self._options.chat_columns.values(), *(self._template.fields if self._template else ())}
        if TOKEN_TYPES in made.column_names:
            used.add("token_type_ids")
        parent, dot, _ = self._options.text_column.rpartition(".")  # as body.tools lies beside body.messages
        for name, remedy in _MEANT_FOR_THE_MODEL.items():
            if name in self._pointed_out or any(name in one.lower().split(".") for one in used):
                continue
            found = find_column(made.column_names, name)
            if not found or made[found].null_count == len(made):
                found = f"{parent}.{name}" if dot and any(given.cells(f"{parent}.{name}") or ()) else None
            if found:
                self._pointed_out.add(name)
                how = f" If it should, give {option(remedy, found)}." if remedy else ""
                notify(f"Column {found!r} is kept as a label, and the model does not see it.{how}")

    def _point_out_likely_slips(self, given: Piece, made: pa.Table, kind: str) -> None:
        names = given.table.column_names
        for name in self._options.chat_columns.values():
            if find_path(names, name) and not find_column(names, name) and not any(given.cells(name) or ()):
                notify(f"None of the first {len(made):,} prompts has anything in {name!r}. Check how that is spelt.")
        if kind == "text" and not self._options.wants_chats and _SPELT_CHAT.match(made[TEXT][0].as_py()):
            notify(
                f"The prompt in {given.where(0)} looks like a list of messages, and is read as plain text. To read "
                f"such JSON as chats, put it in a column 'messages', and leave out {option('text_column')}."
            )


def no_chat_column(name: str, names: Iterable[str]) -> Error:
    own = [other for other in names if not other.startswith("\0")]
    return Error(f"The prompts have no column {name!r}. Their other columns: {listing(own)}.")


def _with_fields(schema: pa.Schema) -> list[str]:
    """The columns' names, with an object's fields in place of its own."""
    names = []
    for field in schema:
        names += [inner.name for inner in field.flatten()] or [field.name]
    return names


def _empty(where: str, name: str) -> BadPrompt:
    missing = f", or has no {name!r}" if "." in name else ""
    return BadPrompt(f"The prompt in {where} is empty{missing}. Fill it in or remove it.")


def _chat(cell: Any, where: str, is_named: bool) -> list[Any]:
    """In a column that is known by its name to hold chats, text is their JSON."""
    if isinstance(cell, str) and not is_named:
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, list | tuple | None) and not cell:
        raise _empty(where, "")
    if not isinstance(cell, list | tuple) or not any(isinstance(message, Mapping) for message in cell):
        raise BadPrompt(f"The prompt in {where} is {cell!r:.60}, and no list of messages. Give the column one type.")
    return list(cell)


def _reply(cell: Any, where: str) -> Any:
    if type(cell) is int:
        return str(cell)
    if not cell or not isinstance(cell, str | list | dict):
        raise BadPrompt(f"The reply in {where} is {cell!r:.60}. Give text, a message, or a list of messages.")
    return cell


def _check_early(piece: Piece, kind: str, ids_name: str | None) -> None:
    """Planning checks these too, but at a point where it cannot go on past them."""
    if kind == "text":
        sizes = pc.utf8_length(piece.table[TEXT].cast(pa.string()))
        if (pc.max(sizes).as_py() or 0) > MAX_PROMPT_CHARS:
            text = max(piece.table[TEXT].to_pylist(), key=len)
            check_size(0, text, len(text))
    if ids_name in piece.table.column_names and prompt_kind(piece.table[ids_name].type) == "ids":
        for ids in piece.table[ids_name].to_pylist():
            check_ids("The prompt", ids)


def _unpadded(piece: Piece, name: str) -> Piece:
    """The piece without its attention_mask and the ids in column `name` that it hides, and with their types."""
    table = piece.table
    mask_name, types_name = (find_column(table.column_names, key) for key in ("attention_mask", "token_type_ids"))
    if not (mask_name or types_name) or prompt_kind(table[name].type) != "ids":
        return piece
    ids = table[name].to_pylist()
    beside = {other: table[other].to_pylist() for other in (mask_name, types_name) if other}
    for other, cells in beside.items():
        for i, cell in enumerate(cells):
            if not isinstance(cell, list) or len(cell) != len(ids[i] or ()):
                raise BadPrompt(f"The {other.lower()} in {piece.where(i)} is not as long as its ids. Mend or drop it.")

    def shown(lists: list[Any]) -> pa.Array:
        if mask_name:
            lists = [list(compress(own or (), mask)) for own, mask in zip(lists, beside[mask_name], strict=True)]
        return pa.array(lists, pa.list_(pa.int64()))

    if types_name:
        for i, types in enumerate(beside[types_name]):
            if not all(type(one) is int and 0 <= one < 1 << 31 for one in types):
                raise BadPrompt(f"The token_type_ids in {piece.where(i)} are {types!r:.60}. Give numbers from 0.")
        table = table.append_column(TOKEN_TYPES, shown(beside[types_name]))
    if mask_name:
        table = table.set_column(table.column_names.index(name), name, shown(ids)).drop_columns(mask_name)
    return replace(piece, table=table, originals={key: own for key, own in piece.originals.items() if key != name})
