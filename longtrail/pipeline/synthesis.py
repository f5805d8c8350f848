"""The synth stage: questions from the corpus, or from the generated encyclopaedia."""

from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import chain, product

from anyio.from_thread import BlockingPortal, start_blocking_portal

from longtrail.core.config import Config
from longtrail.core.errors import BudgetError, LongtrailError, OutageError
from longtrail.core.records import Json, Question
from longtrail.core.storage import built, write_jsonl
from longtrail.core.synth_config import Shape
from longtrail.core.terminal import in_words, progress, say
from longtrail.core.waiting import wait_on
from longtrail.data.corpus import CORPUS_KINDS, LINK_KINDS, link_tables, read_link_table, read_linked_pages
from longtrail.data.files import RECORD_KINDS, TABLE_KINDS, content_hash
from longtrail.data.questions import question_record, read_questions
from longtrail.pipeline.dependencies import stage_settings
from longtrail.pipeline.folder import StageFolder, ledger_path
from longtrail.pipeline.indexes import index_folder, index_root, open_cache
from longtrail.search.index import LocalIndex
from longtrail.search.service import SearchService
from longtrail.synth.clues import Clues
from longtrail.synth.duplicates import Seen
from longtrail.synth.encyclopaedia import generate_regions
from longtrail.synth.facts import Writer
from longtrail.synth.graph import Graph
from longtrail.synth.graph_index import LAYOUT, build_graph
from longtrail.synth.questions import Synthesis, split_roots
from longtrail.synth.rules.writer import Rules


class Synth:
    def __init__(self, config: Config) -> None:
        self._config, self.path = config, config.out / "synth"
        self._own = config.corpus if config.synthesises_from_corpus else None
        if config.synthesises_from_corpus and not config.corpus:
            raise LongtrailError("corpus: set it, since synth.source=corpus")
        self.corpus = self._own or self.path / "corpus.jsonl"
        self._held_out = [*config.synth.exclude, *(config.eval.data if self._own else ())]

    def execute(self) -> None:
        stage = StageFolder(self.path, self._inputs())
        with built("out", self.path):
            stage.check_unchanged()
            if not stage.result:
                stage.finish(self._produce())

    def _inputs(self) -> Json:
        files = [content_hash(path, RECORD_KINDS + TABLE_KINDS) for path in self._held_out]
        inputs = stage_settings(self._config, "synth")
        return inputs | {"corpus": self._own and self._fingerprint(), "synth.exclude": files}

    def _fingerprint(self) -> str:
        tables = (content_hash(table, LINK_KINDS) for table in link_tables(self.corpus))
        return "-".join([content_hash(self.corpus, CORPUS_KINDS), *tables])

    def _produce(self) -> Json:
        config, counts = self._config, self._config.synth.split(self._config.synth.count)
        excluded = Seen(
            question for path in self._held_out for question in read_questions(path, None, config.columns)
        )
        regions = {} if self._own else self._write_encyclopaedia(counts)
        index, graph = LocalIndex(index_folder(config, [self.corpus])), self._graph()
        roots = regions or split_roots(graph.titles(), config.synth, config.seed)
        with start_blocking_portal() as portal, closing(open_cache(config)) as cache, ExitStack() as services:
            search = SearchService([index], cache, config.search.model_copy(update={"frozen": False}))
            services.callback(portal.call, search.close)
            synthesis = Synthesis(
                Clues(graph, self._writer(graph, portal, services)), index, search, config.seed, excluded
            )
            try:
                with progress("synth", config.synth.count) as bar:
                    for split, shape in product(counts, self._shapes()):
                        wait_on(portal, synthesis.fill, split, counts[split], roots[split], shape, bar)
            except (BudgetError, OutageError) as error:
                made = self._write(synthesis)
                raise LongtrailError(f"{error}\n{made} questions so far are in {self.path}") from error
        return self._report(synthesis, config.synth.count)

    def _shapes(self) -> list[Shape]:
        """Each makes up for what those before it left missing."""
        synth = self._config.synth
        shape = synth.shape(from_corpus=bool(self._own))
        chosen = synth.difficulty or synth.nodes or not self._own
        return [shape] if chosen else [shape, replace(shape, min_nodes=2, max_nodes=2)]

    def _write_encyclopaedia(self, counts: dict[str, int]) -> dict[str, list[str]]:
        if self._config.corpus:
            say("synth: it uses the encyclopaedia. For questions from your corpus, set synth.source=corpus")
        regions = generate_regions(counts, self._config.seed)
        write_jsonl(self.corpus, (asdict(page) for pages in regions.values() for page in pages))
        return {split: [page.title for page in pages] for split, pages in regions.items()}

    def _graph(self) -> Graph:
        folder = index_root(self._config) / f"graph{LAYOUT}-{self._fingerprint()}"
        if not folder.exists():
            with built("search.index", folder):
                if not folder.exists():
                    links = chain.from_iterable(map(read_link_table, link_tables(self.corpus)))
                    build_graph(read_linked_pages(self.corpus), links, folder)
        return Graph(folder)

    def _writer(self, graph: Graph, portal: BlockingPortal, services: ExitStack) -> Writer:
        if not self._config.synth.llm:
            return Rules(graph)
        # The client takes most of a second to import.
        from longtrail.core.ledger import Ledger, PaidLlm
        from longtrail.synth.llm_writer import LlmWriter

        ledger = Ledger(ledger_path(self._config, "synth"))
        services.callback(ledger.close)
        llm = PaidLlm("synth.llm", self._config.synth.llm, ledger)
        services.callback(portal.call, llm.close)
        return LlmWriter(graph, llm)

    def _write(self, synthesis: Synthesis) -> int:
        records = [_record(q, split) for split, questions in synthesis.questions.items() for q in questions]
        write_jsonl(self.path / "questions.jsonl", records)
        for split in synthesis.questions:
            write_jsonl(
                self.path / f"{split}.jsonl", (record for record in records if record["split"] == split)
            )
        return len(records)

    def _report(self, synthesis: Synthesis, wanted: int) -> Json:
        made = {split: len(questions) for split, questions in synthesis.questions.items()}
        reasons = in_words(dict(synthesis.rejected.most_common())) or "no page has a fact to ask about"
        if not (count := self._write(synthesis)):
            raise LongtrailError(
                f"corpus: it gives no question ({reasons}). The rules need English pages that name each "
                "other. Set synth.llm, fewer synth.nodes, or synth.difficulty=easy"
            )
        say(f"synth: {count} questions ({in_words(made)}). {synthesis.clues.writer.spent}")
        if self._own:
            sizes = ", ".join(f"{number} of {size}" for size, number in sorted(synthesis.sizes.items()))
            say(f"synth: their trees have these numbers of entities: {sizes}")
            say(f"synth: {synthesis.rejected.total()} attempts were dropped: {reasons}")
        if count < wanted:
            say(f"synth.count: the corpus gives no more at this difficulty, so {wanted - count} are missing")
        return made | {"rejected": dict(synthesis.rejected)}


def _record(question: Question, split: str) -> Json:
    return question_record(question) | {"root": asdict(question.entities[0]), "split": split}
