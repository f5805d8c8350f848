"""A checkpoint, a model or a cache from a stranger is data."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from longtrail.core.errors import LongtrailError
from longtrail.core.models import load_model_config, load_tokenizer, map_model
from longtrail.core.storage import digest
from longtrail.search.cache import Cache
from longtrail.search.stores import Entry, Record, SqliteStore
from tests.support import learner_for


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.fixture
def planted(tmp_path):
    """Unpickling it leaves a file."""
    yield Planted(tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["state-00001.safetensors", "state.pt"])
def test_a_pickle_in_a_checkpoint_is_not_loaded(tiny, tmp_path, planted, name):
    torch.save(planted, tmp_path / name)
    with pytest.raises(LongtrailError, match="damaged"):
        learner_for(tiny).load_state(tmp_path, 1)


def test_a_model_is_read_only_from_safetensors_and_brings_no_code(tiny, tmp_path, planted, monkeypatch):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(planted, model / "pytorch_model.bin")
    with pytest.raises(LongtrailError, match=r"model\.safetensors"):
        map_model(model)
    # transformers would ask at the terminal.
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (model / "own.py").write_text(f"open({str(planted.marker)!r}, 'w')")
    own = {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own", "AutoTokenizer": ["own.Own", None]}
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own}))
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Own", "auto_map": own}))
    for load in (load_model_config, map_model, load_tokenizer):
        with pytest.raises(LongtrailError, match="custom code"):
            load(model)


async def test_a_cache_entry_that_is_not_json_is_a_miss(tmp_path, planted):
    async def compute():
        return "fresh"

    (store := SqliteStore(tmp_path / "cache.db", 1e9)).write(
        [Record(digest(["judge"]), Entry(pickle.dumps(planted), 1), True)]
    )
    assert await Cache(store).get(["judge"], compute) == "fresh"
