"""Pages and their links, from a corpus or from the passages inside a question set."""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from urllib.parse import quote, unquote

from longtrail.core.errors import LongtrailError, PageError
from longtrail.core.records import Json, LinkedPage, Page
from longtrail.core.terminal import say
from longtrail.core.workers import in_workers
from longtrail.data.fields import fields, list_field, text_field
from longtrail.data.files import RECORD_KINDS, data_files, kind_of, lines, opened, opened_text, visible_files
from longtrail.data.passages import record_pages
from longtrail.data.reading import read_records
from longtrail.data.tables import SEPARATORS, split_lines

_DOCUMENTS = {
    **dict.fromkeys((".html", ".htm", ".xhtml"), "text/html"),
    **dict.fromkeys((".txt", ".md", ".rst"), "text/plain"),
    ".pdf": "application/pdf",
}
CORPUS_KINDS = (*RECORD_KINDS, ".xml", *_DOCUMENTS)
LINK_KINDS = (".csv", ".tsv")
_MAX_DOCUMENT_BYTES = 200_000_000
_JOBS_A_TASK = 16
Job = Callable[[], list[LinkedPage]]


def read_pages(path: Path) -> Iterator[Page]:
    """Records first, then dumps, then documents."""
    others = (f for f in visible_files(path) if kind_of(f) not in CORPUS_KINDS and not _is_link_table(f))
    if path.is_dir() and (skipped := Counter(map(kind_of, others))):
        say(f"{path}: left out " + ", ".join(f"{count} {kind or 'other'}" for kind, count in skipped.items()))
    return (linked.page for linked in read_linked_pages(path, with_links=False) if not linked.redirect)


def read_linked_pages(path: Path, with_links: bool = True) -> Iterator[LinkedPage]:
    files = data_files(path, CORPUS_KINDS)
    documents = [file for file in files if kind_of(file) in _DOCUMENTS]
    for file in (file for file in files if kind_of(file) in RECORD_KINDS):
        convert = partial(_record, with_links)
        records = chain.from_iterable(read_records(file, convert, may_be_empty=path.is_dir()))
        yield from _unless_metadata(file, records) if documents and kind_of(file) == ".json" else records
    dumps = chain.from_iterable(_articles(file) for file in files if kind_of(file) == ".xml")
    jobs: Iterator[Job] = chain(
        dumps,
        (partial(_document, file, path if path.is_dir() else file.parent, with_links) for file in documents),
    )
    yield from chain.from_iterable(in_workers(_run, jobs, _JOBS_A_TASK))


def link_tables(corpus: Path) -> list[Path]:
    return [file for file in visible_files(corpus) if _is_link_table(file)]


def read_link_table(file: Path) -> Iterator[tuple[str, str]]:
    """The source and target of each link. A header names no page, so it does no harm."""
    with opened_text(file) as stream:
        rest = ("\n" if line.startswith("#") else line for line in lines(file, stream))
        top = list(islice(rest, 100))
        separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in top) + (mark == "\t"))
        rows = (cells for _, cells in split_lines(file, chain(top, rest), separator))
        yield from ((cells[0], cells[1]) for cells in rows if len(cells) > 1)


def _run(job: Job) -> list[LinkedPage]:
    return job()


def _is_link_table(file: Path) -> bool:
    return kind_of(file) in LINK_KINDS and "links" in file.name.lower()


def _record(with_links: bool, record: Json) -> list[LinkedPage]:
    given = list_field(record, "links") if with_links else []
    objects = ({"title": link} if isinstance(link, str) else fields(link, "a link") for link in given)
    links = tuple((text_field(link, "text"), text_field(link, "url", "href", "title")) for link in objects)
    return [LinkedPage(page, links) for page in record_pages(record)]


def _unless_metadata(file: Path, pages: Iterator[LinkedPage]) -> Iterator[LinkedPage]:
    """A folder of documents often has a JSON file that describes them."""
    try:
        yield next(pages)
    except (LongtrailError, StopIteration):
        say(f"{file}: left out, as it does not start with a page")
    yield from pages


def _articles(file: Path) -> Iterator[Job]:
    # Parsers are imported only for a corpus that needs them.
    from longtrail.data.mediawiki import read_articles

    return (partial(_article, *article) for article in read_articles(file))


def _article(article: LinkedPage, hidden: frozenset[str]) -> list[LinkedPage]:
    from longtrail.data.mediawiki import plain_article

    if article.redirect:
        return [article]
    return [plain] if (plain := plain_article(article.page, hidden)).page.text else []


def _document(file: Path, root: Path, with_links: bool) -> list[LinkedPage]:
    from longtrail.data.documents import html_links, read_document

    with opened(file, "rb") as stream:
        body = stream.read(_MAX_DOCUMENT_BYTES + 1)
    if len(body) > _MAX_DOCUMENT_BYTES:
        raise LongtrailError(f"{file}: a document may have {_MAX_DOCUMENT_BYTES // 10**6} MB; split it")
    name, kind = file.relative_to(root), _DOCUMENTS[kind_of(file)]
    try:
        page = read_document(_local_url(name), body, kind, limit=_MAX_DOCUMENT_BYTES)
    except PageError as error:
        say(f"{file}: left out, as {error}")
        return []
    anchors = html_links(body) if with_links and kind == "text/html" else []
    links = ((text, _local_url(name.parent / unquote(href.partition("#")[0]))) for text, href in anchors)
    title = page.title or os.fsencode(file.stem).decode(errors="replace")
    return [LinkedPage(Page(page.url, title, page.text), tuple(links))]


def _local_url(name: Path) -> str:
    return "local://" + quote(os.fsencode(posixpath.normpath(name).lstrip("/")))
