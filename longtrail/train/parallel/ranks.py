"""The learner's processes, and the small messages between them."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_IDLE_TIMEOUT = timedelta(days=20)


@dataclass(frozen=True)
class Ranks:
    """By default, one process on its own."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    _messages: Any = None
    """A CPU group with a long timeout, so that no rank waits for rollouts inside NCCL."""

    @classmethod
    def join(cls, rendezvous: str = "env://") -> Self:
        """From the variables that every launcher sets. It takes no GPU memory yet."""
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, rendezvous, _COLLECTIVE_TIMEOUT, size, rank)
        return cls(rank, size, local_rank, dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT))

    def from_first(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._messages)
        return box[0]

    def from_all(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._messages)
        return values
