import bz2
import gzip
from xml.sax.saxutils import escape

import pyarrow
import pytest
from pyarrow import parquet

from longtrail.core.errors import LongtrailError
from longtrail.core.records import Page
from longtrail.data.corpus import CORPUS_KINDS, read_pages
from longtrail.data.files import content_hash
from tests.search.sites import pdf
from tests.support import write_rows

ARTICLE = """{{Use British English}}{{Infobox person|name=Ada|born={{birth date|1815|12|10}}|spouse=}}
[[Datei:Ada.jpg|thumb|A [[portrait]]]]'''Ada''' ({{IPA|x}}) wrote<ref name="a"/> on the \
[[Analytical Engine|engine]]<ref>{{cite|title=Notes}}</ref>, \
{{convert|5|km|mi}} from [[London]]&nbsp;town.<!-- a note -->
== Work ==
{| class="wikitable"
|-
| 1843 || ''Notes''
|}
[[Category:People]]"""


def dump(*pages):
    site = (
        '<siteinfo><base>https://w.example/wiki/Main</base><namespaces><namespace key="6">Datei</namespace>'
    )
    opening = f'<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/">{site}</namespaces></siteinfo>'
    return "\n".join([opening, *pages, "</mediawiki>"]).encode()


def wiki_page(title, *versions, space=0, extra=""):
    revisions = "".join(f"<revision><text>{escape(text)}</text></revision>" for text in versions)
    return f"<page><title>{title}</title><ns>{space}</ns>{extra}{revisions}</page>"


def test_a_dump_gives_the_latest_text_of_its_articles(tmp_path):
    others = (
        wiki_page("Talk:Ada", "Chat.", space=1),
        wiki_page("Byron", "#REDIRECT", extra='<redirect title="A"/>'),
    )
    path = tmp_path / "wiki-pages-articles1.xml-p1p41242.bz2"
    path.write_bytes(bz2.compress(dump(*others, wiki_page("Ada (née B)", "Old.", ARTICLE))))
    [page] = read_pages(path)
    assert (page.url, page.title) == ("https://w.example/wiki/Ada_(n%C3%A9e_B)", "Ada (née B)")
    assert page.text.split("\n") == [
        "name: Ada",
        "born: 1815-12-10",
        "Ada wrote on the engine, 5 km from London town.",
        "Work",
        "1843 | Notes |",
    ]


def test_many_articles_keep_their_order_across_processes(tmp_path):
    (tmp_path / "wiki.xml").write_bytes(dump(*(wiki_page(f"T{n}", f"[[{n}]]") for n in range(300))))
    assert [page.text for page in read_pages(tmp_path / "wiki.xml")] == list(map(str, range(300)))


def test_a_real_dump(public_data):
    pages = {page.title: page.text for page in read_pages(public_data / "wiki/enwiki_sample.xml.bz2")}
    assert len(pages) == 106 and "born in Ulm" in pages["Albert Einstein"]
    assert sum(text.count(mark) for text in pages.values() for mark in ("[[", "<ref", "{{cite")) < 20


def test_a_folder_of_every_kind_says_what_it_left_out(tmp_path, capsys):
    (tmp_path / "sub").mkdir()
    parquet.write_table(
        pyarrow.table({"Title": ["Tea"], "TEXT": ["Green."], "url": [None]}), tmp_path / "a.parquet"
    )
    write_rows(tmp_path / "b.jsonl", {"id": 1, "contents": '"Cup"\nIt holds.'})
    files = {
        "notes.TXT": "Café.\r\n\r\nMore.".encode("utf-16"),
        "sub/a b.html.gz": gzip.compress(b"<html><title>Pot</title><body><p>It pours.</p></body></html>"),
        "sub/report.pdf": pdf("Tea grows."),
        **{"empty.md": b"", "about.json": b'{"name": "docs"}', "logo.png": b"x", ".hidden.txt": b"x"},
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert list(read_pages(tmp_path)) == [
        Page("local://Tea", "Tea", "Green."),
        Page("local://Cup", "Cup", "It holds."),
        Page("local://notes.TXT", "notes", "Café.\nMore."),
        Page("local://sub/a%20b.html.gz", "Pot", "It pours."),
        Page("local://sub/report.pdf", "A report", "Tea grows."),
    ]
    notes = capsys.readouterr().err
    assert all(name in notes for name in ("1 .png", "about.json", "empty.md"))
    before = content_hash(tmp_path, CORPUS_KINDS)
    (tmp_path / "notes.TXT").rename(tmp_path / "other.txt")
    assert content_hash(tmp_path, CORPUS_KINDS) != before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", dump(wiki_page("A", "a"), "<page>"), r"a\.xml:4: not valid XML"),
        ("a.xml", b"<urlset/>", "not a MediaWiki dump"),
        ("a.xml", b"", r"a\.xml:1"),
        ("a.xml.bz2", bz2.compress(dump())[:-9], "cannot read"),
        ("a.parquet", b"PAR1", "cannot read as Parquet"),
        ("a.docx", b"", "expected one of"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LongtrailError, match=message):
        list(read_pages(tmp_path / name))


def test_a_bad_parquet_row_is_named(tmp_path):
    parquet.write_table(pyarrow.table({"text": ["a"] * 600 + [None]}), tmp_path / "a.parquet")
    with pytest.raises(LongtrailError, match=r"a\.parquet: row 601"):
        list(read_pages(tmp_path / "a.parquet"))
