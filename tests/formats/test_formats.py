"""What each version stored still opens whole. A failure here needs a migration, never a new sample."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import redis
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from typer.testing import CliRunner

from longtrail.cli.main import app
from longtrail.core.errors import LongtrailError
from longtrail.core.interface import Interface
from longtrail.core.llm import Llm
from longtrail.core.metrics import read_metrics
from longtrail.core.processes import free_port
from longtrail.core.recipes import load_config
from longtrail.core.wandb_run import WandbRun
from longtrail.data.demonstrations import demonstration_record, read_demonstrations
from longtrail.data.questions import question_record, read_questions
from longtrail.data.trajectories import to_trajectory, trajectory_record
from longtrail.evaluate.results import read_rates, read_summary
from longtrail.pipeline.cold_start import Sft
from longtrail.pipeline.dependencies import recipe_stages
from longtrail.pipeline.development import best_record
from longtrail.pipeline.order import run_stages
from longtrail.pipeline.run import Run
from longtrail.rewards.judge import Judge
from longtrail.search.providers import Serper
from longtrail.study.jobs import Jobs
from longtrail.study.settings import load_study
from longtrail.study.study import Study
from longtrail.study.trials import Trials
from longtrail.synth.graph import Graph
from longtrail.synth.graph_index import LAYOUT
from longtrail.synth.scripted import ScriptedTeacher
from longtrail.train.learner import Learner
from tests.formats.write import ANSWER, FACT, NOTE, PAGE, PAID_CHAT, QUERY, WRITTEN_AT
from tests.search.test_cache import redis_server
from tests.support import plain_logprobs, plain_model, rows

VERSIONS = sorted(path for path in Path(__file__).parent.glob("[0-9]*") if path.is_dir())
RESULTS = [{"url": PAGE["link"], "title": PAGE["title"], "published": "2024-03-10", "snippet": FACT}]


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    """A copy whose settings name its own place, as if it had been written there."""
    folder = shutil.copytree(request.param, tmp_path / "stored")
    for path in [*folder.rglob("*.yaml"), *folder.rglob("*.json")]:
        if (old := bytes(WRITTEN_AT)) in (content := path.read_bytes()):
            path.write_bytes(content.replace(old, bytes(folder)))
    return folder


@pytest.fixture(autouse=True)
def nothing_is_made_or_bought_again(monkeypatch):
    def refuse(owner, *arguments, **options):
        raise AssertionError(f"{type(owner).__name__} was asked for what is stored")

    async def skip_trial(*arguments):
        pass

    for owner, name in ((Llm, "chat"), (Serper, "request"), (ScriptedTeacher, "generate"), (Jobs, "run")):
        monkeypatch.setattr(owner, name, refuse)
    monkeypatch.setattr(Judge, "check", skip_trial)
    monkeypatch.setenv("SERPER_API_KEY", "unused")


@pytest.fixture
def restored(monkeypatch):
    """The learner's state just after it resumes."""
    state, load_state = {}, Learner.load_state

    def load_and_note(learner, folder, steps):
        load_state(learner, folder, steps)
        for key in learner._state_keys():
            state[key] = learner.strategy.gather(*key.split("/")).cpu().clone()

    monkeypatch.setattr(Learner, "load_state", load_and_note)
    return state


def config_of(out, *overrides):
    return load_config([str(out / "config.yaml"), *overrides])


def go_on(out, *overrides, stages=None):
    config = config_of(out, *overrides)
    run_stages(config, stages or recipe_stages(config))


def search(out, *overrides, query=QUERY):
    with Run(config_of(out, *overrides)) as run:
        return run.wait(run.search.search, query)


def printed_by(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def plain_json(path):
    return json.loads(path.read_text())


def assert_keeps(now, before, place="record"):
    """A later version may add keys, but lose none."""
    if isinstance(before, dict):
        for key in before.keys() - {"format_version"}:
            assert key in now, f"{place}.{key} is lost"
            assert_keeps(now[key], before[key], f"{place}.{key}")
    elif isinstance(before, list):
        assert len(now) == len(before), place
        for number, pair in enumerate(zip(now, before, strict=True)):
            assert_keeps(*pair, f"{place}[{number}]")
    else:
        assert now == before, place


def test_settings_keep_their_values(stored):
    paths = [*stored.glob("*/config.yaml"), stored / "study/best.yaml"]
    assert len(paths) >= 4
    for path in paths:
        assert_keeps(load_config([str(path)]).model_dump(mode="json"), yaml.safe_load(path.read_text()))


def test_a_finished_run_has_nothing_left_to_do(stored, capsys):
    out = stored / "run"
    summary, metrics = plain_json(out / "summary.json"), rows(out / "metrics.jsonl")
    rates = plain_json(out / "eval/rates.json")["sets"]
    assert_keeps(read_summary(out)["held-out"], summary["eval"])
    assert_keeps(read_rates(out), rates)
    go_on(out)
    said = capsys.readouterr().err
    assert all(f"{stage}: already done" in said for stage in ("teach", "sft", "filter", "grpo"))
    assert "filter: 3 kept" in said and "eval grpo" not in said
    assert_keeps(read_metrics(out), metrics)
    assert_keeps(plain_json(out / "summary.json"), summary)
    assert_keeps(plain_json(out / "eval/rates.json")["sets"], rates)
    with pytest.raises(LongtrailError, match=r"sft\.learning_rate: 0\.003, now 0\.5"):
        go_on(out, "sft.learning_rate=0.5")


def test_grpo_trains_on_from_its_checkpoint(stored, restored):
    out = stored / "run"
    first, metrics = out / "grpo/checkpoints/step-000001", rows(out / "metrics.jsonl", stage="grpo")
    state, trained = (
        load_file(first / "state-00001.safetensors"),
        plain_json(first / "checkpoint.json")["trained"],
    )
    assert (best := best_record(config_of(out)))["step"] == 1
    go_on(out, "grpo.max_steps=2", stages=["grpo"])
    torch.testing.assert_close(restored, state, rtol=0, atol=0)
    record = plain_json(out / "grpo/checkpoints/step-000002/checkpoint.json")
    assert record["examples"] == len(set(record["trained"])) == 2 and record["trained"][:1] == trained
    *earlier, last = rows(out / "metrics.jsonl", stage="grpo")
    assert earlier == metrics and last["step"] == 2
    assert best_record(config_of(out))["questions"] == best["questions"]


def test_a_lora_checkpoint_resumes_and_its_adapter_loads(stored, restored):
    out, ids = stored / "lora", range(3, 20)
    state = load_file(out / "sft/checkpoints/step-000002/state-00001.safetensors")
    model = plain_model(stored / "run/synth/tiny-random")
    before = plain_logprobs(model, ids, 1)
    adapted = PeftModel.from_pretrained(model, out / "sft/adapter", torch_device="cpu")
    assert not torch.allclose(plain_logprobs(adapted, ids, 1), before)
    go_on(out, "sft.max_steps=3", stages=["sft"])
    torch.testing.assert_close(restored, state, rtol=0, atol=0)
    assert plain_json(out / "sft/checkpoints/step-000003/checkpoint.json")["examples"] == 6


def test_evaluation_rolls_out_only_what_is_not_stored(stored, capsys):
    out = stored / "run"
    paths = [out / "eval/grpo/trajectories.jsonl", out / "eval/grpo/ungraded.jsonl"]
    before = [episode for path in paths for episode in rows(path)]
    go_on(out, "eval.questions=3", stages=["eval"])
    assert "2 of 3 episodes are stored" in capsys.readouterr().err
    for episode in before:
        (now,) = rows(paths[0], rollout=episode["rollout"])
        assert now["segments"] == episode["segments"]
    assert Interface.load(out / "grpo/model") == Interface("Search, then answer.", [], "", ["search"])


def test_episodes_are_graded_again_with_stored_verdicts_and_calibration(stored, capsys):
    out = stored / "research"
    threshold = plain_json(out / "eval/endpoint/calibration.json")["research/threshold"]
    go_on(out, "reward.recall_weight=0.25", "search.frozen=true", stages=["eval"])
    assert "1 of 1 episodes are stored" in capsys.readouterr().err
    figures = read_summary(out)["questions"]["endpoint"]
    # The answer matches no alias, so only the judge can have found it correct.
    assert figures["accuracy"] == 1
    assert figures["research/threshold"] == threshold != config_of(out).research.threshold


def test_rollouts_lose_nothing(stored):
    patterns = ("run/filter/trajectories.jsonl", "run/grpo/trajectories/*", "*/eval/*/*.jsonl")
    records = [record for pattern in patterns for path in stored.glob(pattern) for record in rows(path)]
    assert len(records) >= 10
    for record in records:
        assert_keeps(trajectory_record(to_trajectory(record)), record)
    (dossier,) = (to_trajectory(record).research for record in records if record["research"])
    assert (dossier.best.answer, dossier.best.decision) == (ANSWER, "accept")
    assert dossier.evidence["E1"].text == dossier.best.ledger[0].evidence[0].quote == FACT


def test_questions_and_demonstrations_lose_nothing(stored):
    out = stored / "run"
    for stage in ("teach", "filter", "grpo"):
        path = out / stage / "questions.jsonl"
        assert_keeps(list(map(question_record, read_questions(path))), rows(path))
    generated = read_questions(out / "synth/questions.jsonl", "grpo")
    assert len(generated) == 3 and generated == read_questions(out / "grpo/questions.jsonl")
    path = out / "teach/trajectories.jsonl"
    records = [demonstration_record(own) | question_record(own.question) for own in read_demonstrations(path)]
    assert len(records) == 2
    assert_keeps(records, rows(path))


def test_the_teachers_tries_come_back_from_its_ledger(stored):
    out = stored / "run"
    before = rows(out / "teach/trajectories.jsonl")
    shutil.rmtree(out / "teach")
    go_on(out, stages=["teach"])
    assert_keeps(rows(out / "teach/trajectories.jsonl"), before)


def test_paid_replies_and_their_count_come_back_from_a_ledger(stored):
    with Run(config_of(stored / "research")) as run:
        reply = run.wait(run.endpoint("eval").chat, *PAID_CHAT)
        assert run.endpoint("eval").spent == "7 calls, 7,000 tokens in and 700 out"
    assert QUERY in reply.message["tool_calls"][0]["function"]["arguments"] and reply.tokens == (1000, 100)


def test_searches_are_answered_from_the_cache(stored):
    assert search(stored / "research", "search.frozen=true") == RESULTS
    # Other snippets are cut from the engine's stored reply.
    (result,) = search(stored / "research", "search.cache_days=null", "search.snippet_words=50")
    assert result == RESULTS[0]


@pytest.mark.needs("redis-server")
def test_searches_are_answered_from_redis(stored):
    held = plain_json(stored / "redis.json")
    with redis_server(port := free_port("127.0.0.1")), closing(redis.Redis("127.0.0.1", port)) as server:
        server.mset({key.encode("latin-1"): text.encode("latin-1") for key, text in held["strings"].items()})
        for key, ranks in held["sorted_sets"].items():
            server.zadd(key, {name.encode("latin-1"): rank for name, rank in ranks.items()})
        place = f"search.cache=redis://127.0.0.1:{port}/0"
        assert search(stored / "research", place, "search.frozen=true") == RESULTS
        # A new entry joins the old ones in their order of eviction.
        search(stored / "research", place, "search.cache_days=null", "search.snippet_words=50")
        assert [server.zcard(key) for key in held["sorted_sets"]] == [len(held["strings"]) + 1]


def test_paid_calls_still_count_against_the_cap(stored, monkeypatch):
    monkeypatch.setattr(Serper, "request", lambda provider, *_, **__: provider.before_sending())
    spent = plain_json(stored / "research/paid_calls.json")["calls"]
    with pytest.raises(LongtrailError, match=f"all {spent} are spent"):
        search(stored / "research", f"search.max_paid_calls={spent}", query="something new")
    assert spent > 0


def test_the_index_finds_the_corpus(stored):
    """It may be built again, but must never be misread."""
    page = rows(stored / "run/synth/corpus.jsonl")[0]
    (result,) = search(stored / "run", f"search.cache={stored}/empty.db", query=page["text"])
    assert result == {"url": page["url"], "title": page["title"], "snippet": page["text"]}


def test_the_graph_links_the_corpus(stored):
    if not (folder := next(stored.glob(f"run/index/graph{LAYOUT}-*"), None)):
        pytest.skip("a graph of another layout is built again")
    graph, pages = Graph(folder), rows(stored / "run/synth/corpus.jsonl")
    assert graph.titles() == sorted(page["title"].casefold() for page in pages)
    for page in pages[:5]:
        assert graph.page(page["title"]).text == page["text"]
        others = {other["title"] for other in pages if page["title"] in other["text"]} - {page["title"]}
        assert set(graph.mentioning(page["title"], len(pages))) == others


def test_cached_tokens_spell_the_teachers_trajectories(stored):
    """They may be made again, but must never be misread."""
    with Run(config_of(stored / "run")) as run:
        (phase,), decode = Sft(run).phases(), run.base_chat.decode
    for own, record in zip(phase.trajectories, rows(stored / "run/teach/trajectories.jsonl"), strict=True):
        (ids,), (searching, answering) = own.segments, own.steps
        assert all(message["content"] in decode(ids.tolist()) for message in record["messages"])
        assert record["messages"][-1]["content"] in decode(ids[answering.start : answering.end].tolist())
        assert searching.key and not answering.key


def test_a_resumed_stage_keeps_its_wandb_run(stored, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_DISABLE_WEAVE"):
        # So that what the run sets is undone.
        monkeypatch.setenv(name, "")
    before = plain_json(stored / "run/wandb/grpo.json")["id"]
    assert WandbRun(config_of(stored / "run"), "grpo", [{"step": 1}])._id == before


def test_reports_render(stored):
    printed_by("report", stored / "run", stored / "research", "-o", page := stored / "report.html")
    question = rows(stored / "run/grpo/trajectories/step-000001.jsonl")[0]["question"]["question"]
    for text in (question, FACT, "100.0%", "step 1, 0.0% in development", "Gradient norm"):
        assert text in page.read_text()
    printed_by("report", stored / "study", "-o", page)
    assert NOTE in page.read_text()


def test_a_study_shows_its_tree_and_goes_on(stored):
    out = stored / "study"
    tree, best = plain_json(out / "tree.json"), yaml.safe_load((out / "best.yaml").read_text())
    shown = printed_by("study", "show", out)
    for text in ("careful (merged)", NOTE, "Pruned: Too few", "on held-out data: +100.0 points"):
        assert text in shown
    printed_by("study", "run", out)
    assert_keeps(json.loads(printed_by("study", "show", out, "--json")), tree)
    assert_keeps(yaml.safe_load((out / "best.yaml").read_text()), best)
    trials = Trials(Study(load_study([str(out)])))
    assert [trials.compared("careful", "baseline", [0], held_out).gain for held_out in (False, True)] == [
        1,
        1,
    ]
    printed_by("study", "add", out, "eval.temperature=0.5")
    # The new arm shares the stored questions.
    assert "Stages to run: 1 eval\n" in printed_by("study", "plan", out)
