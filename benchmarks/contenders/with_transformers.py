"""Hugging Face's transformers, on PyTorch."""

import numpy as np
import torch
import transformers

from benchmarks.workloads import EMBEDDER, PRETRAINED, Workload


class Pretrained:
    def __init__(self, workload: Workload) -> None:
        dtype = getattr(torch, workload.stored_as)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=dtype)

    def generate(self, prompt: np.ndarray, n_tokens: int) -> np.ndarray:
        ids = torch.from_numpy(prompt).long()
        options = {"max_new_tokens": n_tokens, "do_sample": False, "eos_token_id": None}
        all_ids = self._model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return all_ids[:, prompt.shape[1] :].numpy()

    @torch.inference_mode()
    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self._model(torch.from_numpy(ids).long()).logits.float().numpy()


class Embedder:
    def __init__(self) -> None:
        self._model = transformers.AutoModel.from_pretrained(EMBEDDER, add_pooling_layer=False)

    @torch.inference_mode()
    def embed(self, ids: np.ndarray) -> np.ndarray:
        tokens = torch.from_numpy(ids).long()
        mask = tokens != 0
        vectors = self._model(tokens, attention_mask=mask).last_hidden_state
        mean = (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return torch.nn.functional.normalize(mean).numpy()
