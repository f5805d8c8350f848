import re

import pytest

from docs import reference
from longtrail.core.errors import LongtrailError
from longtrail.core.recipes import BUILT_IN, load_config


def test_overlays_win_over_the_recipe_and_overrides_over_both(tmp_path):
    overlay = tmp_path / "overlay.yaml"
    overlay.write_text("\ufeffseed: 5\r\nsft:\r\n  epochs: 7\r\n  learning_rate: 1e-5\r\n")
    config = load_config(["smoke", "seed=9", str(overlay)])
    assert (config.seed, config.sft.epochs, config.sft.learning_rate) == (9, 7, 1e-5)
    assert config.sft.batch_size == load_config(["smoke"]).sft.batch_size


def test_overrides_keep_text_as_typed():
    config = load_config(
        [
            "smoke",
            "out=007",
            "agent.system_prompt=Rule: be brief # really",
            "agent.tools=[search]",
            "grpo.max_steps=null",
        ]
    )
    assert config.out.name == "007"
    assert config.agent.system_prompt == "Rule: be brief # really"
    assert (config.agent.tools, config.grpo.max_steps) == (("search",), None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.max_step=3", "grpo.max_step: unknown key. The nearest is grpo.max_steps"),
        ("gpro.batch_size=3", "gpro.batch_size: unknown key. The nearest is grpo.batch_size"),
        ("grpo.group_size=1", "grpo.group_size: "),
        ("sft.learning_rate=nan", "sft.learning_rate: "),
        ("policy.backend=tgi", "policy.backend: "),
        ("reward.judge.url=http://127.0.0.1/v1", "reward.judge.model: Field required"),
        ("policy.url=http://127.0.0.1:1", "policy.backend=vllm"),
        ("policy.host=0.0.0.0", "policy.host must be one address"),
        ("policy={backend: vllm, url: ['http://a', 'http://a/']}", "names a server twice"),
        ("filter={min_pass: 0.3, max_pass: 0.4}", "filter.min_pass"),
        ("out=${nowhere}", "out: "),
        ("agent.tools=[search", "agent.tools: "),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(LongtrailError, match=re.escape(message)):
        load_config(["smoke", override])


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(LongtrailError, match=r"reward\.judge\.url") as error:
        load_config(["smoke", "reward.judge.model=m", "reward.judge.url=http://me:hunter2@127.0.0.1/v1"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("text", ["seed: 1\nsft: [\n", "seed: 1\nseed: 2\n"])
def test_broken_yaml_names_the_file_and_line(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(LongtrailError, match=r"(?s)mine\.yaml.*line [23]"):
        load_config(["smoke", str(tmp_path / "mine.yaml")])


def test_an_unknown_recipe_lists_the_built_in_ones():
    with pytest.raises(LongtrailError, match="qwen3-14b, research, smoke"):
        load_config(["smok"])
    with pytest.raises(LongtrailError, match="ablations/key-steps, ablations/objective"):
        load_config(["ablations/keysteps"])


@pytest.mark.parametrize(
    "name", [path.stem for path in BUILT_IN.glob("*.yaml") if "ablation" not in path.stem]
)
def test_built_in_recipes_and_overlays_are_valid(name):
    assert load_config(["qwen3-14b", name], required=None).out.name.startswith((name, "qwen3-14b"))


def test_the_14b_recipe_names_every_key_that_it_needs_but_none_of_a_stage_that_is_off():
    others = r"grpo\.data, reward\.judge\.model, reward\.judge\.url, search\.engine"
    with pytest.raises(LongtrailError, match=rf"needs your own {others}, sft\.data\."):
        load_config(["qwen3-14b"])
    own = ["grpo.data=q.jsonl", "search.engine=local", "reward.judge={url: 'http://127.0.0.1/v1', model: m}"]
    config = load_config(["qwen3-14b", *own, "sft.enabled=false"])
    assert config.sft.data is None and not config.synth.enabled


def test_the_manual_is_current_and_gives_every_setting_a_meaning():
    # Generating the page fails at a setting with no docstring.
    assert reference.PAGE.read_text("utf-8") == reference.page(), "run `make docs`"
