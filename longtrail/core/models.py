"""Find and load Hugging Face models."""

from pathlib import Path
from typing import Any, Literal

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from longtrail.core.errors import LongtrailError
from longtrail.core.records import Json

# In these families only attention mixes tokens, and the logits are the output head's plain product.
_PLAIN_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


def find_model(name: str, part: Literal["config", "tokenizer", "weights"] = "weights") -> Path:
    """The folder of the policy's model, with `part` and what comes before it."""
    needed, patterns = ["config.json"], ["config.json"]
    if part != "config":
        needed, patterns = [*needed, "tokenizer*"], ["*.json", "*.txt", "*.jinja", "*.model"]
    if part == "weights":
        needed, patterns = [*needed, "*.safetensors"], [*patterns, "*.safetensors"]
    folder = model_folder("model", name, patterns, ["*/*"])
    for pattern in needed:
        if not any(folder.glob(pattern)):
            raise LongtrailError(f"model: {name!r} has no {pattern}")
    return folder


def model_folder(key: str, name: str, patterns: list[str], ignored: list[str]) -> Path:
    """Of a local or Hub model, downloaded if need be."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve()
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=ignored)).resolve()
    except (OSError, HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise LongtrailError(f"{key}: {name!r} is neither a folder nor on the Hub ({reason})") from error


def load_tokenizer(folder: Path) -> Any:
    return _from_pretrained(AutoTokenizer, folder)


def load_model_config(folder: Path | str, text_only: bool = True) -> Any:
    config = _from_pretrained(AutoConfig, folder)
    return config.get_text_config() if text_only else config


def map_model(folder: Path, kind: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """On the CPU in its stored precision, the weights stay mapped from disk until they are used."""
    model, report = _from_pretrained(kind, folder, output_loading_info=True, use_safetensors=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise LongtrailError(f"model: {folder} lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval()


def context_overrides(config: Any, tokens: int) -> Json:
    """The changes to a model's config that stretch its context to `tokens` with YaRN, if it needs any."""
    limit = getattr(config, "max_position_embeddings", tokens)
    if tokens <= limit:
        return {}
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "default" or not is_plain_transformer(config):
        raise LongtrailError(f"eval.context_tokens: {tokens} is more than the model's context of {limit}")
    if (config.model_type, limit) == ("qwen3", 40960):
        # Its config leaves room for a reply. Its card takes the length that it was trained on as the base.
        limit = 32768
    yarn = {"rope_type": "yarn", "factor": tokens / limit, "original_max_position_embeddings": limit}
    return {"max_position_embeddings": tokens, "rope_parameters": rope | yarn}


def is_plain_transformer(config: Any) -> bool:
    """Whether our attention functions alone can keep sequences apart."""
    return config.model_type in _PLAIN_FAMILIES and not getattr(config, "sliding_window", None)


def _from_pretrained(loader: Any, folder: Path | str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(folder, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise LongtrailError(f"model: cannot load {folder}: {error}") from error
