"""Lets vLLM's NCCL engine run on a CPU, at both ends. Only the communicator is replaced."""

import site

import torch
from vllm.distributed.device_communicators import pynccl


class Communicator:
    """Like NCCL, it moves bare bytes, so the ends must agree on every tensor's order, shape and type."""

    def __init__(self, group, device):
        self.group = group

    def broadcast(self, tensor, src, stream):
        memory = tensor.view(-1).view(torch.uint8)
        sent = self.group.broadcast_obj(memory.numpy() if self.group.rank == src else None, src)
        assert len(sent) == len(memory)
        memory.copy_(torch.from_numpy(sent))

    def destroy(self):
        pass


class WorkerExtension:
    def site_packages(self):
        return site.getsitepackages()[0]


pynccl.PyNcclCommunicator = Communicator
torch.cuda.current_stream = torch.accelerator.current_device_index = lambda: None
