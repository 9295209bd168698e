"""A stand-in for a CUDA graph, for machines with no GPU.

Like a real one, it fixes each operation's numbers and tensors, changes nothing while it captures,
and runs none of the model's Python when it replays.
"""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvx


class RecordedGraph(TorchDispatchMode):
    @staticmethod
    def suits(device, cache_device):
        return True

    def __init__(self, device):
        super().__init__()
        self._launches, self._overwritten = [], []

    def capture(self, run):
        launch = kvx.Cache._launch

        def record(*arguments):
            self._launches.append(lambda: launch(*arguments))

        with mock.patch.object(kvx.Cache, "_launch", record), self:
            output = run()
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)
        return output

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            self._overwritten.append((args[0], args[0].clone()))
        result = op(*args, **kwargs)

        def launch():
            for kept, fresh in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if torch.is_tensor(kept) and kept.data_ptr() != fresh.data_ptr():
                    kept.copy_(fresh)

        self._launches.append(launch)
        return result

    def replay(self):
        for launch in self._launches:
            launch()
