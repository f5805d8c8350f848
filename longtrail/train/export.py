"""The learner's weights in the forms that transformers, peft and vLLM load."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from longtrail.train.parallel.strategy import Strategy
from longtrail.train.shards import write_shards, write_together


def merged_tensors(strategy: Strategy, lora: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights with any adapters added in. peft's merge and unmerge would let bf16 weights drift."""
    model = strategy.rows.model
    for name, _ in list(model.named_parameters()):
        layer, adapted, kind = name.partition(".base_layer.")
        if ".lora_" in name:
            continue
        weight = strategy.weight(name)
        if kind == "weight":
            down, up = (strategy.gather("master", f"{layer}.lora_{x}.default.weight") for x in "AB")
            change = up @ down * (lora.lora_alpha / lora.r)
            transposed = model.get_submodule(layer).fan_in_fan_out
            weight = (change.T if transposed else change).add_(weight).to(weight.dtype)
        yield f"{layer}.{kind}" if adapted else name, weight
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}", buffer


def stored_tensors(strategy: Strategy, lora: Any) -> Iterator[tuple[str, Tensor]]:
    """Named and shaped as in the model's published files, which transformers rearranges as it loads."""
    for name, tensor in merged_tensors(strategy, lora):
        yield from revert_weight_conversion(strategy.rows.model, {name: tensor}).items()


def save_model(strategy: Strategy, lora: Any, folder: Path) -> None:
    ranks, model = strategy.setup.ranks, strategy.rows.model
    files = write_shards(folder, "model", stored_tensors(strategy, lora), ranks)
    if ranks.rank > 0:
        return
    if len(names := set(files.values())) == 1:
        (folder / names.pop()).rename(folder / "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = strategy.setup.dtype, [type(model).__name__]
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def save_adapter(strategy: Strategy, lora: Any, folder: Path) -> None:
    names = [name for name, _ in strategy.rows.model.named_parameters() if ".lora_" in name]
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": strategy.gather("master", name).cpu()
        for name in names
    }
    ranks = strategy.setup.ranks
    write_together(None if ranks.rank else folder / "adapter_model.safetensors", tensors, ranks)
    if ranks.rank == 0:
        lora.save_pretrained(folder)
