"""A random Qwen3 small enough to train in seconds, for trying the pipeline with no download."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from trl.chat_template_utils import qwen3_chat_template

TINY_MODEL = "tiny-random"
_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
_FORMAT = (
    '{"name": "search", "arguments": {"query": "x"}}\n<answer>x</answer>\nassistant\nuser\nsystem\n(wiki://1)'
)


def build_tiny_model(folder: Path, texts: Iterable[str], seed: int) -> None:
    """Its byte-level vocabulary is learnt from `texts`. Its control tokens and template are Qwen3's."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    backend.train_from_iterator((f"{text}\n{_FORMAT}" for text in texts), trainer)
    backend.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in _TAGS])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=qwen3_chat_template,
    )
    config = Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    # Not the model's own `save_pretrained`, which imports DeepSpeed wherever that is installed.
    config.save_pretrained(folder)
    save_file(dict(Qwen3ForCausalLM(config).named_parameters()), folder / "model.safetensors")
    tokenizer.save_pretrained(folder)
