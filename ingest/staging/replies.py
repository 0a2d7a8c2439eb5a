"""The dataset of a sampled run: each prompt once for each of its replies, with the drawn ids after its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error
from actdb._util.spelling import how_to_verify, option
from actdb.ingest.edits.positions import StagedPrompts
from actdb.ingest.plans.token_lines import GIVEN_ROLES, GIVEN_TURNS, N_CUT
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.plans.work import SortedFile
from actdb.ingest.prompts.dataset import stage_tables
from actdb.ingest.prompts.prompt_column import TEXT
from actdb.ingest.prompts.side_files import TOKENIZED_FILE, as_record_batch, open_for_writing
from actdb.ingest.prompts.skipping import SKIPPED_FILE
from actdb.ingest.tokenizing import Tokenized
from actdb.store.bucket.keys import Location
from actdb.store.contents.runs import LABELS_FILE, Draft
from actdb.store.files import file_checksum, open_parquet
from actdb.store.format.commits import Manifest
from actdb.store.format.records import Dataset, Run
from actdb.store.format.tables import table_path
from actdb.store.store import Store

REPLY_COLUMNS = pa.schema(
    {
        "prompt_no": pa.int64(),
        "sample_no": pa.int32(),
        "reply": pa.string(),
        "reply_start": pa.int32(),
        "stopped": pa.bool_(),
        "prompt_hash": pa.string(),
    }
)
_OWN_COLUMNS = pa.schema({GIVEN_ROLES: pa.list_(pa.string()), GIVEN_TURNS: pa.list_(pa.int32()), N_CUT: pa.int32()})
_TOKEN_COLUMNS = ["prompt_id", "token_id", "char_start", "char_end", "role", "turn", "n_tokens"]
_TOKENS_AT_ONCE = 1 << 18
_OF_ASSISTANT = ("assistant", "reasoning", "tool_call")


@dataclass(frozen=True)
class Replies:
    """The ids of all replies, end to end: the first prompt's samples, then the second's."""

    bounds: NDArray
    ids: NDArray

    @classmethod
    def drawn_in(cls, store: Store, run: Run) -> Self:
        """From a complete run of draws."""
        folder = store.folder(run)
        path = table_path(folder, "draws", None)
        lists = _read(path, Manifest.load(run, folder).tables["draws"], ["token_ids"])[0]
        return cls(np.append(0, pc.list_value_length(lists).to_numpy().cumsum()), pc.list_flatten(lists).to_numpy())

    @classmethod
    def read_in(cls, store: Store, run: Run, prompts: Draft, n_samples: int) -> Self:
        """From the plan of a sampled run, which has them after their prompts' tokens."""
        checksum = store.contents().plans[run.plan].checksums["tokens.parquet"]
        table = _read(store.root / "plans" / run.plan / "tokens.parquet", checksum, ["token_id", "pos_from_end"])
        stops = np.flatnonzero(table["pos_from_end"].to_numpy() == 0) + 1
        starts = np.append(0, stops[:-1]) + StagedPrompts(prompts.folder).lengths.repeat(n_samples)
        ids = table["token_id"].to_numpy()[expand_ranges(starts, stops)[0]]
        return cls(np.append(0, (stops - starts).cumsum()), ids)

    @classmethod
    def longest(cls, n_replies: int, n_tokens: int) -> Self:
        """What a dry run takes in place of them."""
        return cls(np.arange(n_replies + 1) * n_tokens, np.broadcast_to(np.int32(0), n_replies * n_tokens))


def _read(path: Location, checksum: str, columns: list[str]) -> pa.Table:
    if not path.is_file() or file_checksum(path) != checksum:
        raise Error(f"{path} is damaged, so its replies cannot be trusted. See: {how_to_verify(repair=True)}")
    with open_parquet(path) as file:
        return file.read(columns)


def check_can_reply(prompts: Draft, chat_end: str) -> None:
    if (prompts.folder / LABELS_FILE).exists():
        raise Error("Prompts that are split into words cannot be replied to. Give their text.")
    for column in prompts.dataset.columns:
        if column.name.lower() in REPLY_COLUMNS.names:
            raise Error(f"Sampling brings a column {column.name!r}, and the prompts have one. Rename it.")
    if chat_end in ("auto", "closed") and (closed := _first_closed_chat(prompts, chat_end)) is not None:
        raise Error(
            f"Chat {closed} ends with a closed message, so no reply of the assistant's would follow. Leave out its "
            f"last reply, or give {option('chat_end', 'reply')} for another one or {option('chat_end', 'continue')}."
        )


def _first_closed_chat(prompts: Draft, chat_end: str) -> int | None:
    last_said: dict[int, str] = {}  # the role of each chat's last token that is not the template's
    with pq.ParquetFile(prompts.folder / "tokens.parquet") as file:
        for batch in file.iter_batches(columns=["prompt_id", "role"]):
            said = pa.table(batch).filter(pc.field("role") != "template")
            lasts = said.group_by("prompt_id", use_threads=False).aggregate([("role", "last")])
            last_said |= zip(lasts["prompt_id"].to_pylist(), lasts["role_last"].to_pylist(), strict=True)
    return next((chat for chat, role in last_said.items() if chat_end == "closed" or role in _OF_ASSISTANT), None)


def stage_replies(prompts: Draft, replies: Replies, tokenizer: Any, stop_ids: list[int], folder: Path) -> Dataset:
    """Write what `stage_plan` reads."""
    n_samples = (len(replies.bounds) - 1) // prompts.dataset.n_prompts
    vocabulary, tokens = Vocabulary(tokenizer), SortedFile(prompts.folder / "tokens.parquet", _TOKEN_COLUMNS)
    longest = prompts.plan.longest + int(np.diff(replies.bounds).max())

    def tables(file: pq.ParquetFile, writer: Any) -> Iterator[pa.Table]:
        for batch in file.iter_batches(max(1, _TOKENS_AT_ONCE // (n_samples * longest))):
            numbers = batch["prompt_id"].to_numpy()
            all_lines = tokens.read(numbers[0], numbers[-1] + 1)
            bounds = all_lines["prompt_id"].to_numpy().searchsorted(np.append(numbers, numbers[-1] + 1))
            lines, ids, offsets = [], [], []
            for number, text, (start, stop) in zip(
                numbers.tolist(), batch["text"].to_pylist(), pairwise(bounds), strict=True
            ):
                prompt = _Prompt(number, text, all_lines[start:stop])
                for sample, (first, last) in enumerate(pairwise(replies.bounds[number * n_samples :][: n_samples + 1])):
                    reply = replies.ids[first:last]
                    added, spans = vocabulary.spell_out(prompt.ids, reply)
                    lines.append(prompt.line(sample, added, spans, stopped=reply[-1] in stop_ids))
                    ids.append(np.append(prompt.ids, reply))
                    offsets.append(np.vstack([prompt.offsets, spans + len(text)]))
            whole = (np.concatenate(pieces).astype(np.int32) for pieces in (ids, offsets))
            writer.write_batch(as_record_batch(Tokenized(np.array(list(map(len, ids))), *whole), None))
            ours = pa.Table.from_pylist(lines, pa.schema([(TEXT, pa.string()), *REPLY_COLUMNS, *_OWN_COLUMNS]))
            theirs = [column.take(np.arange(len(lines)) // n_samples) for column in batch.columns[2:]]
            yield pa.table([*theirs, *ours.columns], names=[*batch.schema.names[2:], *ours.column_names])

    if (prompts.folder / SKIPPED_FILE).exists():
        (folder / SKIPPED_FILE).symlink_to(prompts.folder / SKIPPED_FILE)
    with (
        pq.ParquetFile(prompts.folder / "prompts.parquet") as file,
        open_for_writing(folder / TOKENIZED_FILE) as writer,
    ):
        return stage_tables(tables(file, writer), f"{prompts.dataset.name}-replies", folder)


class _Prompt:
    def __init__(self, number: int, text: str, lines: pa.Table) -> None:
        self.ids: NDArray = lines["token_id"].to_numpy()
        self.offsets = np.column_stack([lines[name].fill_null(-1).to_numpy() for name in ("char_start", "char_end")])
        self._text, self._roles, self._turns = text, lines["role"].to_pylist(), lines["turn"].to_pylist()
        if self._roles[0] is None:  # a plain text stands for a user's message
            self._roles = ["template" if end == 0 else "user" for end in self.offsets[:, 1]]
            self._turns = [0] * len(lines)
        # A reply opens a turn, unless the prompt ends within one of the assistant's.
        last_turn = -1 if self._turns[-1] is None else self._turns[-1]
        self._turn = last_turn + (self._roles[-1] not in _OF_ASSISTANT)
        self._columns = {
            "prompt_no": number,
            "reply_start": len(lines),
            N_CUT: lines["n_tokens"][0].as_py() - len(lines),
        }
        self._columns["prompt_hash"] = xxhash.xxh3_64_hexdigest(text.encode())

    def line(self, sample: int, added: str, spans: NDArray, *, stopped: bool) -> dict[str, Any]:
        """`spans` are the places of the reply's tokens in the text that they add."""
        roles = ["assistant"] * len(spans)
        # The end token is the template's, as in a chat. But where it is all, the reply must still have a row.
        if stopped and len(roles) > 1:
            roles[-1] = "template"
        return self._columns | {
            TEXT: self._text + added,
            "sample_no": sample,
            "reply": added[: spans[-1, 0]] if stopped else added,
            "stopped": bool(stopped),
            GIVEN_ROLES: self._roles + roles,
            GIVEN_TURNS: self._turns + [self._turn] * len(roles),
        }
