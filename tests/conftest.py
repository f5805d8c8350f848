import gc
import json
import os
import shutil
import sysconfig
from contextlib import closing
from pathlib import Path

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # The launch scripts expect an active environment.
    "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
}
if "PYTEST_XDIST_WORKER" in os.environ:
    # The models are tiny, and threads that wait for a core only spin.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from anyio.from_thread import start_blocking_portal
from filelock import FileLock
from hypothesis import settings

from longtrail.core.chat import Chat
from longtrail.core.config import AgentConfig
from longtrail.core.models import load_tokenizer
from longtrail.core.search_config import SearchConfig
from longtrail.core.synth_config import SynthConfig
from longtrail.rollout.tools import Toolbox
from longtrail.rollout.vllm_server import find_vllm
from longtrail.search.cache import Cache
from longtrail.search.index import LocalIndex, build_index
from longtrail.search.service import SearchService
from longtrail.search.stores import SqliteStore
from longtrail.synth.encyclopaedia import generate_regions
from longtrail.synth.tiny_model import build_tiny_model
from tests.search.sites import open_site
from tests.support import ROOT, longtrail, save_family
from tests.synth.gazetteer import gazetteer

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=3000, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    # Each stage collects garbage as it ends, which would walk all that the tests have imported.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("ranks") and torch.cuda.device_count() == 1:
        pytest.skip("two ranks need two GPUs, or none: set CUDA_VISIBLE_DEVICES=")
    if item.get_closest_marker("vllm") and not find_vllm():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no vllm command on PATH")
    if (needs := item.get_closest_marker("needs")) and not shutil.which(needs.args[0]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {needs.args[0]} command on PATH")


@pytest.fixture(autouse=True)
def commands_start_their_own_wandb():
    """An earlier test may have left this process's to be inherited."""
    for name in ("WANDB_SERVICE", "WANDB_DATA_DIR"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("LONGTRAIL_PUBLIC_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set LONGTRAIL_PUBLIC_DATA to run on public data")
    return folder


@pytest.fixture(scope="session")
def world():
    """The pages of a small encyclopaedia."""
    return [page for pages in generate_regions(SynthConfig().split(60), seed=0).values() for page in pages]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, world):
    """A small Qwen3 with Qwen3's template, and weights large enough for context to matter."""
    folder = tmp_path_factory.mktemp("tiny")
    build_tiny_model(folder, [f"{page.title} {page.text}" for page in world], seed=0)
    return save_family(tmp_path_factory.mktemp("qwen3"), "qwen3", load_tokenizer(folder))


@pytest.fixture(scope="session")
def family(tmp_path_factory, tiny):
    return lambda name, **options: save_family(
        tmp_path_factory.mktemp(name), name, load_tokenizer(tiny), **options
    )


@pytest.fixture(scope="session")
def chat(tiny):
    return Chat(load_tokenizer(tiny))


@pytest.fixture(scope="session")
def index(tmp_path_factory, world):
    folder = tmp_path_factory.mktemp("index") / "index"
    build_index(world, folder, "world")
    return LocalIndex(folder)


@pytest.fixture
def cache(tmp_path):
    with closing(Cache(SqliteStore(tmp_path / "cache.db", 1e9))) as cache:
        yield cache


@pytest.fixture
def toolbox(index, cache):
    return Toolbox(AgentConfig(), SearchService([index], cache, SearchConfig(results=1)))


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """Its folder, and what it printed. The workers share one run."""
    base = tmp_path_factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smoke"
    with FileLock(out.with_suffix(".lock")):
        if not (printed := out.with_suffix(".txt")).exists():
            printed.write_text(longtrail("run", "smoke", f"out={out}").stdout)
    return out, printed.read_text()


@pytest.fixture
def cold_start(smoke_run, tmp_path):
    """A run folder in which the smoke recipe has finished SFT."""
    for stage in ("synth", "teach", "sft"):
        shutil.copytree(smoke_run[0] / stage, tmp_path / "run" / stage)
    return tmp_path / "run"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("gazetteer") / "pages.jsonl"
    return path, gazetteer(path), (f"corpus={path}", f"search.index={path.parent}/index")


@pytest.fixture
def endpoint():
    """Start a stand-in LLM. `reply` gets a request's body, and gives a message, JSON text or a response."""
    with start_blocking_portal() as portal, pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLM_KEY", "secret-key")
        opened = []

        def start(section, reply):
            def complete(request):
                message = reply(request.body)
                if not isinstance(message, dict | str):
                    return message
                if isinstance(message, str) or "role" not in message:
                    message = {
                        "role": "assistant",
                        "content": message if isinstance(message, str) else json.dumps(message),
                    }
                choice = {"message": message, "finish_reason": message.pop("finish_reason", "stop")}
                return {"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}

            opened.append(portal.wrap_async_context_manager(open_site({"/chat/completions": complete})))
            site = opened[-1].__enter__()
            key = section if "." in section else f"{section}.llm"
            site.settings = [
                f"{key}.{pair}" for pair in (f"url={site.url}", "model=m", "api_key_env=LLM_KEY")
            ]
            return site

        yield start
        for site in opened:
            site.__exit__(None, None, None)
