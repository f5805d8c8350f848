"""Tensors as a folder of safetensors files, which the ranks write side by side."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from longtrail.core.errors import LongtrailError
from longtrail.core.storage import sync
from longtrail.train.parallel.ranks import Ranks

_FILE_BYTES = 2**29


def write_shards(
    folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], ranks: Ranks
) -> dict[str, str]:
    """Every rank sees every tensor go by, and holds one file's worth at most. Returns each name's file."""
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    loads, first_file = [0] * ranks.size, 1

    def flush() -> None:
        write_together(folder / files[next(iter(held))] if held else None, held, ranks)
        held.clear()

    for name, tensor in tensors:
        if min(loads) and min(loads) + tensor.nbytes > _FILE_BYTES:
            flush()
            loads, first_file = [0] * ranks.size, first_file + ranks.size
        writer = loads.index(min(loads))
        loads[writer] += tensor.nbytes
        files[name] = f"{stem}-{first_file + writer:05d}.safetensors"
        if writer == ranks.rank:
            held[name] = tensor.cpu().contiguous()
    flush()
    return files


def write_together(path: Path | None, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    """Each rank that has a `path` writes it. If one cannot, all of them raise."""
    failure = ""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, {"format": "pt"})
            sync(path)
    except (OSError, SafetensorError) as error:
        failure = f"cannot write {path}: {error}"
    # However slow the disk, no rank waits for it inside NCCL.
    if failure := max(ranks.from_all(failure)):
        raise LongtrailError(failure)


def map_shards(folder: Path) -> dict[str, Tensor]:
    """Nothing is read from disk until it is used."""
    tensors: dict[str, Tensor] = {}
    for path in folder.glob("*.safetensors"):
        try:
            tensors |= load_file(path)
        except SafetensorError as error:
            raise LongtrailError(f"{path}: damaged: {error}") from error
    return tensors
