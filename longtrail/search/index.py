"""The local search engine: BM25 over a tantivy index."""

import asyncio
import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import tantivy
from tantivy import DocAddress, Occur, Query

from longtrail.core.errors import LongtrailError
from longtrail.core.records import Page
from longtrail.core.storage import atomic, read_json, write_json
from longtrail.core.terminal import progress
from longtrail.search.terms import ANALYZER, spaced, terms

_LAYOUT = 2
_MAX_QUERY_TERMS = 256
_PART_CHARACTERS = 200_000
_PART = re.compile(rf".{{1,{_PART_CHARACTERS}}}(?:\s|\Z)|.{{1,{_PART_CHARACTERS}}}", re.DOTALL)


def is_built(folder: Path) -> bool:
    return folder.exists() and read_json(folder / "longtrail.json").get("layout") == _LAYOUT


def build_index(pages: Iterable[Page], folder: Path, fingerprint: str) -> None:
    """Index `pages`, each distinct one once. Passages with the same URL are searched apart and read whole."""
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("url", tokenizer_name="raw", index_option="basic")
    for name in ("title", "text"):
        schema.add_text_field(name, tokenizer_name="words", index_option="freq")
    schema.add_bytes_field("page", stored=True)
    count = 0
    with atomic(folder) as partial, progress("index", None) as bar:
        partial.mkdir()
        index = tantivy.Index(schema.build(), str(partial))
        index.register_tokenizer("words", ANALYZER)
        # One thread keeps the corpus's order, which breaks ties between equal scores.
        writer = index.writer(num_threads=1)
        for count, page in enumerate(_distinct(_in_parts(pages), partial / "seen.db"), 1):
            title = spaced(page.title)
            # The title counts as text too, or a page would rank below those that mention it.
            document = tantivy.Document(url=page.url, title=title, text=[spaced(page.text), title])
            stored = json.dumps([count, page.url, page.title, page.text], ensure_ascii=False)
            document.add_bytes("page", stored.encode())
            writer.add_document(document)
            bar.advance()
        if not count:
            raise LongtrailError("corpus: it holds no page")
        writer.commit()
        writer.wait_merging_threads()
        write_json(
            partial / "longtrail.json", {"fingerprint": fingerprint, "pages": count, "layout": _LAYOUT}
        )


def _in_parts(pages: Iterable[Page]) -> Iterator[Page]:
    """A search reads each page that it finds, so a book is indexed in parts."""
    for page in pages:
        if len(page.text) <= _PART_CHARACTERS:
            yield page
        else:
            yield from (Page(page.url, page.title, part.strip()) for part in _PART.findall(page.text))


def _distinct(pages: Iterable[Page], scratch: Path) -> Iterator[Page]:
    """What has been seen is on disk, so that memory does not grow with the corpus."""
    with closing(sqlite3.connect(scratch)) as seen:
        seen.executescript(
            "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-16000;"
            "CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID"
        )
        for page in pages:
            digest = hashlib.blake2b(f"{page.url}\n{page.text}".encode(), digest_size=12).digest()
            if seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest,)).rowcount:
                yield page
    scratch.unlink()


class LocalIndex:
    def __init__(self, folder: Path) -> None:
        self.fingerprint: str = read_json(folder / "longtrail.json")["fingerprint"]
        try:
            index = tantivy.Index.open(str(folder))
            self._schema, self._searcher = index.schema, index.searcher()
        except ValueError as error:
            raise LongtrailError(f"{folder}: damaged. Delete it, and it is made again ({error})") from error

    async def search(self, query: str, count: int) -> list[Page]:
        # Built from terms rather than parsed, so that nothing the model writes is query syntax.
        clauses = [
            (Occur.Should, Query.term_query(self._schema, field, term, "freq"))
            for term in list(dict.fromkeys(terms(query)))[:_MAX_QUERY_TERMS]
            for field in ("title", "text")
        ]
        found = await asyncio.to_thread(self._best, Query.boolean_query(clauses), count)
        return [page for _, page in found]

    async def fetch(self, url: str) -> Page | None:
        found = await asyncio.to_thread(self._all, Query.term_query(self._schema, "url", url, "basic"))
        return joined([page for _, page in sorted(found, key=lambda passage: passage[0])])

    def _all(self, query: Query) -> list[tuple[int, Page]]:
        found = self._searcher.search(query, 1).count  # type: ignore[attr-defined]
        return self._best(query, found) if found else []

    def _best(self, query: Query, count: int) -> list[tuple[int, Page]]:
        return [
            self._passage(address) for _, address in self._searcher.search(query, count, count=False).hits
        ]

    def _passage(self, address: DocAddress) -> tuple[int, Page]:
        place, *fields = json.loads(self._searcher.doc(address)["page"][0])
        return place, Page(*fields)


def joined(parts: list[Page]) -> Page | None:
    return Page(parts[0].url, parts[0].title, "\n".join(part.text for part in parts)) if parts else None
