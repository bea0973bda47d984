"""Eager PyTorch, with fused AdamW and `scaled_dot_product_attention`."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import it, and imports are not to be timed.
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import architectures
from benchmarks.architectures import NORM_EPSILON, Batch, Weights
from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, Workload

torch.set_flush_denormal(True)  # As XLA does. Adam's moments for dead units would be slow.


class Block(nn.Module):
    def __init__(self, spec: architectures.GPT) -> None:
        super().__init__()
        self.n_heads = spec.n_heads
        self.attention_norm = nn.LayerNorm(spec.d_model, NORM_EPSILON)
        self.qkv = nn.Linear(spec.d_model, 3 * spec.d_model)
        self.output = nn.Linear(spec.d_model, spec.d_model)
        self.dropout = nn.Dropout(spec.dropout)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(spec.d_model, NORM_EPSILON),
            nn.Linear(spec.d_model, spec.d_ff),
            nn.GELU(),
            nn.Dropout(spec.dropout),
            nn.Linear(spec.d_ff, spec.d_model),
        )

    def forward(self, x: Tensor, cache: Tensor | None, start: int) -> Tensor:
        """A call that continues a cache, `[2, batch, heads, capacity, depth]`, has one position."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.n_heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        if cache is not None:
            end = start + x.shape[1]
            cache[0, :, :, start:end], cache[1, :, :, start:end] = k, v
            k, v = cache[:, :, :, :end]
        attended = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout.p if self.training else 0.0, is_causal=start == 0
        )
        x = x + self.dropout(self.output(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))


class GPT(nn.Module):
    def __init__(self, spec: architectures.GPT) -> None:
        super().__init__()
        self.embedding = nn.Embedding(spec.vocab_size, spec.d_model)
        self.positions = nn.Embedding(spec.length, spec.d_model)
        self.dropout = nn.Dropout(spec.dropout)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.n_layers))
        self.head = nn.Sequential(
            nn.LayerNorm(spec.d_model, NORM_EPSILON), nn.Linear(spec.d_model, spec.vocab_size)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.vectors(functional.pad(tokens[:, :-1], (1, 0))))

    def vectors(self, tokens: Tensor, caches: Tensor | None = None, start: int = 0) -> Tensor:
        positions = self.positions.weight[start : start + tokens.shape[1]]
        x = self.dropout(self.embedding(tokens)) + positions
        for i, block in enumerate(self.blocks):
            x = block(x, None if caches is None else caches[i], start)
        return x


def _mlp(spec: architectures.MLP) -> nn.Module:
    hidden = nn.Linear(spec.n_features, spec.d_hidden)
    return nn.Sequential(hidden, nn.ReLU(), nn.Linear(spec.d_hidden, spec.n_classes))


class ConvNet(nn.Module):
    """Keeps the channels last in memory, as the batches have them and as oneDNN likes them."""

    def __init__(self, spec: architectures.ConvNet) -> None:
        super().__init__()
        stages = [
            (nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
            for channels in itertools.pairwise(spec.channels)
        ]
        self.stages = nn.Sequential(*itertools.chain(*stages)).to(memory_format=torch.channels_last)
        self.head = _mlp(architectures.MLP(spec.d_flat, spec.d_hidden, spec.n_classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1))


class LSTM(nn.Module):
    def __init__(self, spec: architectures.LSTM) -> None:
        super().__init__()
        self.embedding = nn.Embedding(spec.vocab_size, spec.d_model)
        self.cells = nn.LSTM(spec.d_model, spec.d_model, spec.n_layers, batch_first=True)
        self.head = nn.Linear(spec.d_model, spec.vocab_size)
        for _, _, _, second_bias in self.cells.all_weights:  # The other libraries have only one.
            second_bias.requires_grad_(False).zero_()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.cells(self.embedding(functional.pad(tokens[:, :-1], (1, 0))))[0])


_MODELS = {
    architectures.MLP: _mlp,
    architectures.ConvNet: ConvNet,
    architectures.LSTM: LSTM,
    architectures.GPT: GPT,
}


class Training:
    def __init__(self, workload: Workload, batches: Iterator[Batch]) -> None:
        torch.manual_seed(0)
        self._device = "cuda" if workload.device == "gpu" else "cpu"
        self._is_narrow = workload.precision == "bfloat16"
        self._model = _MODELS[type(workload.model)](workload.model).to(self._device)
        self._batches = batches
        self._optimizer = torch.optim.AdamW(
            self._model.parameters(),
            LEARNING_RATE,
            eps=ADAM_EPSILON,
            weight_decay=workload.weight_decay,
            fused=True,
        )

    def load(self, weights: Weights) -> None:
        _load(self._model, weights)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self._model(inputs).flatten(0, -2), labels.flatten().long())

    def run(self, n_steps: int) -> float:
        for batch in itertools.islice(self._batches, n_steps):
            arrays = [torch.from_numpy(x).to(self._device, non_blocking=True) for x in batch]
            with torch.autocast(self._device, torch.bfloat16) if self._is_narrow else nullcontext():
                loss = self.loss(*arrays)
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return loss.item()


class Decoder:
    def __init__(self, spec: architectures.GPT, weights: Weights) -> None:
        self._spec, self._model = spec, GPT(spec).eval()
        _load(self._model, weights)

    @torch.inference_mode()
    def generate(self, prompt: np.ndarray, n_tokens: int) -> np.ndarray:
        """Takes the prompt in one pass, after the start id 0; the cache is made once."""
        spec, tokens = self._spec, functional.pad(torch.from_numpy(prompt), (1, 0))
        shape = (
            len(tokens),
            spec.n_heads,
            tokens.shape[1] + n_tokens,
            spec.d_model // spec.n_heads,
        )
        caches, start, generated = torch.empty(spec.n_layers, 2, *shape), 0, []
        for _ in range(n_tokens):
            vectors = self._model.vectors(tokens, caches, start)
            start += tokens.shape[1]
            tokens = self._model.head(vectors[:, -1:]).argmax(-1)
            generated.append(tokens)
        return torch.cat(generated, dim=1).numpy()


@torch.no_grad()
def _load(model: nn.Module, weights: Weights) -> None:
    arrays = (torch.from_numpy(array) for array in weights)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            n_joined = 3 if name.endswith("qkv") else 1
            parts = [(next(arrays).T, next(arrays)) for _ in range(n_joined)]
            for param, pieces in zip(layer.parameters(), zip(*parts, strict=True), strict=True):
                param.copy_(torch.cat(pieces))
        elif isinstance(layer, nn.Conv2d):
            layer.weight.copy_(next(arrays).permute(3, 2, 0, 1))
            layer.bias.copy_(next(arrays))
        elif isinstance(layer, nn.LSTM):
            for from_input, from_state, bias, _ in layer.all_weights:
                w, b = (_in_torchs_order_of_gates(next(arrays)) for _ in range(2))
                for param, array in zip((from_input, from_state), w.chunk(2), strict=True):
                    param.copy_(array.T)
                bias.copy_(b)
        else:
            for param in layer.parameters(recurse=False):
                param.copy_(next(arrays))


def _in_torchs_order_of_gates(array: Tensor) -> Tensor:
    input_gate, candidate, forget_gate, output_gate = array.chunk(4, dim=-1)
    return torch.cat([input_gate, forget_gate, candidate, output_gate], dim=-1)
