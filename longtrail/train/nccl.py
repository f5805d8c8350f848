"""Send weights from GPU to GPU, through the trainer's side of vLLM's own NCCL engine."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self
from urllib.parse import urlsplit

from torch import Tensor

from longtrail.core.errors import OutageError
from longtrail.core.processes import free_port
from longtrail.train.parallel.ranks import Ranks

Tensors = Iterator[tuple[str, Tensor]]
_TIMEOUT_SECONDS = 1800


class _Manifest(list[Any]):
    def __call__(self) -> Self:
        """vLLM 0.32 calls it, and later versions read it."""
        return self


class NcclSender:
    """Each replica has a communicator of its own with the first rank, so a dead one harms no other."""

    def __init__(self, tensors: Callable[[], Tensors], ranks: Ranks) -> None:
        self._tensors, self._ranks = tensors, ranks
        self._engines: dict[str, Any] = {}
        self.metadata = _Manifest()
        self._stream: Tensors = iter(())

    def send(self, url: str, workers: int, address: str) -> None:
        """To the server at `url`, whose `workers` reach the first rank at `address`."""
        from vllm.distributed.weight_transfer.base import ParamMeta

        if not self.metadata:
            self.metadata += [ParamMeta(name, t.dtype, tuple(t.shape)) for name, t in self._tensors()]
        self._stream = self._tensors()
        try:
            if self._ranks.rank == 0:
                if url not in self._engines:
                    self._engines[url] = self._connect(url, workers, address)
                self._engines[url].send_weights()
        except OSError as error:
            raise OutageError(f"vLLM at {url} took no weights over NCCL: {error}") from error
        finally:
            # Each tensor is gathered from all ranks, so all of them go to the end of the stream.
            deque(self._stream, maxlen=0)

    def close(self) -> None:
        for engine in self._engines.values():
            engine.shutdown()

    # With `metadata`, these make the sender what vLLM calls a weight source. 0.32 uses only `__iter__`.
    def implements_iter_full(self) -> bool:
        return True

    def iter_full(self) -> Tensors:
        return self._stream

    __iter__ = iter_full

    def _connect(self, url: str, workers: int, address: str) -> Any:
        from vllm.distributed.weight_transfer import clients, nccl_engine

        # Its client would send the handshake to the cluster's web proxy.
        direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        os.environ["no_proxy"] = f"{direct},{urlsplit(url).hostname}"
        # Unpacked, so that a replica needs room for one tensor, and gathers stay on one CUDA stream.
        info = nccl_engine.NCCLTrainerInitInfo(address, free_port(address), 1 + workers, packed=False, rank=0)
        client = clients.HTTPVLLMWeightSyncClient(url, _TIMEOUT_SECONDS)
        return nccl_engine.NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=self)
