"""Save a random Qwen3 with Qwen3's template: python -m benchmarks.small_qwen3 FOLDER [--vocabulary FOLDER]"""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tokenizers import AddedToken
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from transformers.convert_slow_tokenizer import TikTokenConverter
from trl.chat_template_utils import qwen3_chat_template

Vocabulary = Annotated[
    Path | None, typer.Option(help="A folder with qwen.tiktoken and qwen3-added-tokens.json. Else SmolLM2's.")
]
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def save_small_qwen3(folder: Path, vocabulary: Vocabulary = None, layers: int = 6, width: int = 640) -> None:
    if vocabulary:
        tokenizer = _qwen_tokenizer(vocabulary)
    else:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = qwen3_chat_template
    size = -(-len(tokenizer) // 128) * 128
    random_qwen3(size, layers, width, tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def random_qwen3(vocabulary: int, layers: int, width: int, end: int) -> Qwen3ForCausalLM:
    config = Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=width,
        # Qwen3-14B's proportions.
        intermediate_size=width * 17 // 5,
        num_attention_heads=width // 128,
        num_key_value_heads=max(width // 640, 1),
        head_dim=128,
        num_hidden_layers=layers,
        max_position_embeddings=40960,
        eos_token_id=end,
    )
    torch.manual_seed(0)
    return Qwen3ForCausalLM(config)


def _qwen_tokenizer(folder: Path) -> Any:
    backend = TikTokenConverter(str(folder / "qwen.tiktoken"), pattern=_QWEN_SPLIT).converted()
    for _, token in sorted(json.loads((folder / "qwen3-added-tokens.json").read_text()).items()):
        backend.add_tokens([AddedToken(token["content"], special=token["special"], normalized=False)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )


if __name__ == "__main__":
    typer.run(save_small_qwen3)
