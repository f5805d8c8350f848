"""Which files a data setting names: one, a folder of them, or those of a Hugging Face data set."""

import bz2
import gzip
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

from longtrail.core.config_types import HUB_PREFIX
from longtrail.core.errors import LongtrailError

RECORD_KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow")
TABLE_KINDS = (".csv", ".tsv", ".xlsx")
MAX_RECORD_CHARACTERS = 64_000_000
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}


def visible_files(path: Path) -> list[Path]:
    if str(path).startswith(HUB_PREFIX):
        return _hub_files(str(path))
    if not path.exists():
        raise LongtrailError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    # What `save_to_disk` writes.
    if (path / "dataset_dict.json").exists():
        splits = ", ".join(sorted(split.name for split in path.iterdir() if split.is_dir()))
        raise LongtrailError(f"{path}: name the folder of one split: {splits}")
    if (path / "state.json").exists() and (shards := sorted(path.glob("data-*.arrow"))):
        return shards
    # Excel keeps a lock file, `~$name.xlsx`, beside an open workbook.
    shown = (
        f for f in path.rglob("*") if not any(p.startswith((".", "~$")) for p in f.relative_to(path).parts)
    )
    return sorted(file for file in shown if file.is_file())


def data_files(path: Path, kinds: tuple[str, ...] = RECORD_KINDS) -> list[Path]:
    files = [file for file in visible_files(path) if kind_of(file) in kinds]
    if not files and not path.is_dir():
        raise LongtrailError(f"{path}: expected one of {', '.join(kinds)}, or a folder of them")
    return files


def content_hash(path: Path, kinds: tuple[str, ...] = RECORD_KINDS) -> str:
    digest = hashlib.sha256()
    for file in data_files(path, kinds):
        status = file.stat()
        digest.update(_file_digest(file, status.st_size, status.st_ctime_ns))
        if kind_of(file) not in RECORD_KINDS:
            # A document's name is its URL.
            digest.update(os.fsencode(file.relative_to(path) if path.is_dir() else file.name))
    return digest.hexdigest()[:16]


def kind_of(file: Path) -> str:
    """Its extension, without compression or the page range that follows `.xml` in a part of a dump."""
    return Path(re.sub(r"(-p\d+p\d+)?(\.gz|\.bz2)?$", "", file.name.lower())).suffix


@contextmanager
def opened(file: Path, mode: str, **options: str) -> Iterator[IO[Any]]:
    try:
        with _OPENERS.get(file.suffix.lower(), open)(file, mode, **options) as stream:
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        raise LongtrailError(f"{file}: cannot read: {error}") from error


@contextmanager
def opened_text(file: Path) -> Iterator[IO[str]]:
    """Undecodable bytes pass through to `utf8`, whose caller knows their line."""
    with opened(file, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
        yield stream


def lines(file: Path, stream: IO[str]) -> Iterator[str]:
    """One that has no end is refused before it fills the memory."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        yield within_limit(line, f"{file}:{number}")


def within_limit(text: str, place: str) -> str:
    if len(text) > MAX_RECORD_CHARACTERS:
        raise LongtrailError(f"{place}: the record has not ended after {MAX_RECORD_CHARACTERS:,} characters")
    return text


def utf8(text: str, place: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise LongtrailError(f"{place}: not UTF-8; save the file as UTF-8") from error


@cache
def _file_digest(file: Path, *stamp: int) -> bytes:
    """Several checks of one command ask about the same file."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


@cache
def _hub_files(source: str) -> list[Path]:
    """The files as published: `load_dataset` would turn an answer such as 007 into a number."""
    from datasets import load_dataset_builder
    from huggingface_hub import HfFileSystem, hf_hub_download

    if not (parts := re.fullmatch(rf"{HUB_PREFIX}([^/:]+/[^/:]+)(?:/([^:]+))?(?::(.+))?", source)):
        raise LongtrailError(f"{source}: write {HUB_PREFIX}OWNER/NAME[/CONFIG][:SPLIT]")
    name, config, split = parts.groups()
    try:
        splits = {
            str(key): urls for key, urls in load_dataset_builder(name, config).config.data_files.items()
        }
        if (split := split or (next(iter(splits)) if len(splits) == 1 else "")) not in splits:
            raise LongtrailError(f"{source}: end it with one of its splits: :{', :'.join(splits)}")
        places: list[Any] = list(map(HfFileSystem().resolve_path, splits[split]))
        return [
            Path(hf_hub_download(name, at.path_in_repo, repo_type="dataset", revision=at.revision))
            for at in places
        ]
    except (OSError, ValueError, RuntimeError) as error:
        raise LongtrailError(f"{source}: cannot get this data set: {error}") from error
