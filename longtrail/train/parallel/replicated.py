"""`ddp`, and the single process: every rank holds everything, and gradients are summed once a step.

torch's own DDP would add up a step's rows in bf16.
"""

from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from longtrail.train.model import RowModel
from longtrail.train.optimizer import AdamW, squared_norm
from longtrail.train.parallel.strategy import Setup, Strategy


class Replicated(Strategy):
    def __init__(self, rows: RowModel, setup: Setup) -> None:
        super().__init__(rows, setup)
        self._parameters: dict[str, Tensor] = dict(rows.model.named_parameters())
        self._masters: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                self._masters[name] = parameter.detach().to(setup.device, torch.float32, copy=True)
            parameter.data = self._masters.get(name, parameter.data).to(setup.device, setup.dtype)
        rows.to(setup.device)
        self._gradients = {name: torch.zeros_like(master) for name, master in self._masters.items()}
        for name, total in self._gradients.items():
            self._parameters[name].register_post_accumulate_grad_hook(partial(_move_gradient, total))
        self._adamw = AdamW(self._masters, setup.max_grad_norm, setup.offload)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()
        if last and self.setup.ranks.size > 1:
            for gradient in self._gradients.values():
                dist.all_reduce(gradient)

    def step(self, learning_rate: float) -> float:
        norm: float = squared_norm(self._gradients.values()) ** 0.5
        self._adamw.step(self._masters, self._gradients, norm, learning_rate)
        self._refresh_model()
        return norm

    def weight(self, name: str) -> Tensor:
        return self._parameters[name].detach()

    def gather(self, kind: str, name: str) -> Tensor:
        own = {"master": self._masters, "grad": self._gradients}
        return own[kind][name] if kind in own else self._adamw.moments[f"{kind}/{name}"]

    def restore(self, state: Mapping[str, Tensor], steps: int) -> None:
        for name, master in self._masters.items():
            master.copy_(state[f"master/{name}"])
        for key, moment in self._adamw.moments.items():
            moment.copy_(state[key])
        self._adamw.steps = steps
        self._refresh_model()

    def _refresh_model(self) -> None:
        for name, master in self._masters.items():
            self.weight(name).copy_(master)


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Each row's gradient is added in fp32 as soon as it exists, and freed."""
    if parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
