"""`python -m tests.formats.write tests/formats/VERSION` writes a sample of each stored format.

Add a folder when a format changes, and never write an old one again: it stands for what users have.
The tests expect the constants below in every folder. Outside services are stand-ins, and get no request.
"""

import json
import shutil
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import redis
import torch
from safetensors.torch import save_file
from transformers import Qwen3Config, Qwen3ForCausalLM

from longtrail.cli.main import app
from longtrail.core.llm import Llm, Reply
from longtrail.core.processes import free_port
from longtrail.core.recipes import load_config
from longtrail.core.records import Question
from longtrail.core.wandb_run import WandbRun
from longtrail.pipeline.run import Run
from longtrail.rollout.research.audit import INSTRUCTIONS
from longtrail.search.providers import Serper
from longtrail.study.jobs import Jobs
from longtrail.synth import tiny_model
from tests.search.test_cache import redis_server
from tests.support import rows, run_smoke, write_rows

WRITTEN_AT = Path("/tmp/longtrail-sample")
"""Configs hold absolute paths. These name no machine, and the tests replace them in their copies."""
QUESTION = Question("notes", "Who wrote the Notes?", ("Ada Lovelace",))
QUERY, ANSWER, FACT = "author of the Notes", "Ada King", "Ada King wrote the Notes in 1843."
PAGE = {"link": "https://example.org/notes", "title": "Notes", "snippet": FACT, "date": "Mar 10, 2024"}
PAID_CHAT = [{"role": "user", "content": QUESTION.text}], [], 7
"""Messages, tools and seed. Unlike an episode's, they do not change when a prompt is reworded."""
NOTE = "Worth another seed."

_MODEL = f"model={WRITTEN_AT}/run/synth/tiny-random"
_SMALL = ("precision=fp32", "search.results=1", "synth.count=10", "synth.max_hops=1", "checkpoint.keep=1")
_TRAINING = (
    *("synth.sft_share=0.2", "synth.eval_share=0.5", "agent.turn_tokens=4", "agent.max_turns=1"),
    *("sft.batch_size=2", "sft.max_steps=2", "filter.tries=1", "reward.function=tests.support:parity"),
    *("grpo.batch_size=1", "grpo.group_size=4", "grpo.max_steps=1", "grpo.max_staleness=0"),
    *("eval.every=1", f"eval.dev_data={WRITTEN_AT}/dev.jsonl", "eval.models=grpo"),
)
_ENDPOINT = ("eval.models=endpoint", "policy.llm.url=http://llm.invalid/v1", "agent.context_tokens=8000")
_RESEARCH = (
    *("policy.llm.model=researcher", "eval.judge.url=http://llm.invalid/v1", "eval.judge.model=judge"),
    *("research.enabled=true", "agent.describe_tools=false", "research.context_updates=false"),
    *("search.engine=serper", "search.serper.url=http://search.invalid", "search.crawler.enabled=false"),
    *(f"eval.data={WRITTEN_AT}/questions.jsonl", f"research.dev_data={WRITTEN_AT}/dev.jsonl"),
)
_STUDY = (
    *("policy.llm.model=guesser", "sft.enabled=false", "grpo.enabled=false", "wandb.mode=disabled"),
    *("synth.count=16", "synth.sft_share=0", "synth.eval_share=1", "eval.questions=8", "study.held_out=rest"),
    *("study.arms.no-recall=null", "study.arms.careful=[agent.system_prompt=Be careful.]"),
)
_KEPT = (
    *("*.jsonl", "redis.json", "run/**/*", "research/**/*"),
    *("lora/config.yaml", "lora/sft/stage.json", "lora/sft/adapter/*", "lora/sft/checkpoints/*/*"),
    *("study/*.yaml", "study/tree.json", "study/**/scores/*", "study/stages/*/*/synth/stage.json"),
)
# These weights are large, and their formats are those of GRPO's last model and checkpoint.
_LEFT_OUT = ("*.lock", "best/model/*", "run/sft/checkpoints/*/*")


def write_samples(folder):
    if folder.exists() or WRITTEN_AT.exists():
        sys.exit(f"Neither {folder} nor {WRITTEN_AT} may exist")
    WRITTEN_AT.mkdir()
    try:
        write_rows(WRITTEN_AT / "dev.jsonl", {"question": "Whose are the Notes?", "answer": "Ada Lovelace"})
        write_rows(WRITTEN_AT / "questions.jsonl", {"question": QUESTION.text, "answers": QUESTION.answers})
        with (
            patch.object(Llm, "chat", _chat),
            patch.object(Serper, "request", _search),
            patch.dict("os.environ", SERPER_API_KEY="unused"),
        ):
            _write_run(WRITTEN_AT / "run")
            _write_lora(WRITTEN_AT / "lora")
            _write_research(WRITTEN_AT / "research")
            _write_redis(WRITTEN_AT / "redis.json")
            _write_study(WRITTEN_AT / "study")
        for path in {path for pattern in _KEPT for path in WRITTEN_AT.glob(pattern)}:
            if path.is_file() and not any(map(path.match, _LEFT_OUT)):
                (target := folder / path.relative_to(WRITTEN_AT)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
    finally:
        shutil.rmtree(WRITTEN_AT)


def _write_run(out):
    _write_micro_model(out / "synth" / "tiny-random")
    run_smoke(out, *_SMALL, *_TRAINING, "eval.questions=2")
    # The episode that is no longer asked for goes to ungraded.jsonl.
    run_smoke(out, *_SMALL, *_TRAINING, "eval.questions=1")
    # Not entered, so it writes its id and no logs.
    WandbRun(load_config([str(out / "config.yaml")]), "grpo", [])


def _write_micro_model(folder):
    """Where a run looks for `tiny-random`, which at its own size would take megabytes."""
    trainer = tiny_model.trainers.BpeTrainer
    with patch.object(tiny_model.trainers, "BpeTrainer", lambda **own: trainer(**own | {"vocab_size": 266})):
        tiny_model.build_tiny_model(folder, [INSTRUCTIONS], seed=0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
    shape |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (config := Qwen3Config.from_pretrained(folder, **shape)).save_pretrained(folder)
    model = Qwen3ForCausalLM(config).to(torch.bfloat16)
    save_file(dict(model.named_parameters()), folder / "model.safetensors")


def _write_lora(out):
    data = f"sft.data={WRITTEN_AT}/run/teach/trajectories.jsonl"
    run_smoke(out, *_SMALL, _MODEL, data, "learner.lora_rank=1", "sft.max_steps=2", stages=["sft"])


def _write_research(out):
    run_smoke(out, _MODEL, *_ENDPOINT, *_RESEARCH, stages=["eval"])
    with Run(load_config([str(out / "config.yaml")])) as run:
        run.wait(run.endpoint("eval").chat, *PAID_CHAT)


def _write_redis(path):
    """Bytes are kept as Latin-1."""
    with redis_server(port := free_port("127.0.0.1")), closing(redis.Redis("127.0.0.1", port)) as server:
        settings = f"out={WRITTEN_AT}/unkept", f"search.cache=redis://127.0.0.1:{port}/0"
        with Run(load_config([f"{WRITTEN_AT}/research/config.yaml", *settings])) as run:
            run.wait(run.search.search, QUERY)
        strings, sorted_sets = {}, {}
        for key in server.scan_iter():
            if server.type(key) == b"string":
                strings[key.decode("latin-1")] = server.get(key).decode("latin-1")
            else:
                members = server.zrange(key, 0, -1, withscores=True)
                sorted_sets[key.decode("latin-1")] = {name.decode("latin-1"): rank for name, rank in members}
    path.write_text(json.dumps({"strings": strings, "sorted_sets": sorted_sets}, indent=2) + "\n")


def _write_study(out):
    def command(*words):
        app(list(map(str, words)), standalone_mode=False)

    def run_here(jobs, job, prepare):
        """A process of its own would not have the stand-ins."""
        prepare()
        command(*job.command[3:])

    with patch.object(Jobs, "run", run_here):
        for node in ("baseline", "careful"):
            settings = f"out={out}", _MODEL, *_SMALL, *_ENDPOINT, *_STUDY
            command("study", "run", "smoke-ablation", *settings, "--node", node)
    command("study", "note", out, "careful", NOTE)
    command("study", "add", out, "agent.max_turns=2", "--name", "brief", "-m", "Two turns are enough")
    command("study", "prune", out, "brief", "Too few")


async def _search(provider, method, url, read, **request):
    await provider.before_sending()
    return read({"organic": [PAGE]})


async def _chat(llm, messages, tools, seed=None):
    reply = {"judge": _judge, "researcher": _researcher, "guesser": _guesser}[llm._config.model](messages)
    return Reply({"role": "assistant"} | reply, tokens=(1000, 100))


def _judge(messages):
    return {"content": json.dumps({"correct": "Lima" not in messages[-1]["content"]})}


def _researcher(messages):
    if INSTRUCTIONS in messages[-1]["content"]:
        rulings = [{"id": name, "status": "supported"} for name in ("C1", "ANSWER")]
        return {"content": json.dumps({"constraints": rulings})}
    name, arguments = "search", {"query": QUERY}
    if messages[-1]["role"] == "tool":
        cited = {"evidence": [{"id": "E1", "quote": FACT}]}
        constraint = {"id": "C1", "statement": "She wrote the Notes", "status": "supported"} | cited
        name = "finish"
        arguments = {"answer": ANSWER, "claims": [{"claim": FACT} | cited], "constraints": [constraint]}
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"tool_calls": [call]}


def _guesser(messages):
    """Right only when told to be careful."""
    (path,) = WRITTEN_AT.glob("study/stages/*/*/synth/questions.jsonl")
    (question,) = rows(path, question=messages[-1]["content"])
    answer = question["answers"][0] if "careful" in messages[0]["content"] else "Nobody"
    return {"content": f"<answer>{answer}</answer>"}


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
