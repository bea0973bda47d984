"""PyTorch, with the model and its loss under `torch.compile`."""

import torch

from benchmarks.contenders import with_torch


class Training(with_torch.Training):
    loss = torch.compile(with_torch.Training.loss)
