"""The files in which sentence-transformers says how an encoder's vectors become one per text."""

from pathlib import Path
from typing import Any, NoReturn

from stackwise.interop.folders import read_json
from stackwise.layers.attention.token_pooling import Pooling
from stackwise.storage import is_file

_POOLING_FOLDER = "1_Pooling"
# Each mode's name, its flag in older files, and its method. Flagged modes are joined in this order.
_MODES: tuple[tuple[str, str, Pooling], ...] = (
    ("cls", "pooling_mode_cls_token", "first"),
    ("max", "pooling_mode_max_tokens", "max"),
    ("mean", "pooling_mode_mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", "sum_over_root"),
    ("weightedmean", "pooling_mode_weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "pooling_mode_lasttoken", "last"),
)


def settings_in(path: Path) -> Any:
    """Returns the content of a JSON file that a folder need not have, or `{}`."""
    return read_json(path) if is_file(path) else {}


class SentenceFiles:
    """What a folder's `modules.json` and its companions say. A folder need not have them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules = list(settings_in(folder / "modules.json"))
        self._settings = settings_in(folder / "sentence_bert_config.json")
        self._tokenizer = settings_in(folder / "tokenizer_config.json")

    @property
    def embeds(self) -> bool:
        """Whether modules follow the encoder."""
        return len(self._modules) > 1

    @property
    def max_length(self) -> int | None:
        """The number of tokens to which sentence-transformers cuts texts, if the files limit it."""
        of_tokenizer = self._tokenizer.get("model_max_length") if self._modules else None
        limit = self._settings.get("max_seq_length") or of_tokenizer
        return int(limit) if limit else None

    def head_options(self) -> dict[str, Any]:
        """Returns `pooling` and `normalize` for the model. Without modules, it is the mean."""
        if not self.embeds:
            return {"pooling": ["mean"], "normalize": False}
        kinds = [_kind_of(module) for module in self._modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            self._refuse(f"has the modules {kinds}, and not Transformer, Pooling and Normalize")
        paths = [module["path"] for module in self._modules[:2]]
        if paths != ["", _POOLING_FOLDER]:
            self._refuse(f"keeps its modules in {paths}, and not in {['', _POOLING_FOLDER]}")
        if self._settings.get("do_lower_case") and not self._tokenizer.get("do_lower_case"):
            self._refuse(
                "sets do_lower_case in sentence_bert_config.json, but not in its tokenizer"
            )
        overall = settings_in(self._folder / "config_sentence_transformers.json")
        if overall.get("truncate_dim"):
            self._refuse("sets truncate_dim")
        if (overall.get("prompts") or {}).get(overall.get("default_prompt_name")):
            self._refuse("sets default_prompt_name, which puts a prompt before each text")
        return {"pooling": self._pooling(), "normalize": "Normalize" in kinds}

    def _pooling(self) -> list[Pooling]:
        settings = read_json(self._folder / _POOLING_FOLDER / "config.json")
        flagged = [name for name, flag, _ in _MODES if settings.get(flag)]
        named = settings.get("pooling_mode") or flagged or "mean"
        names = [named] if isinstance(named, str) else named
        methods = {name: method for name, _, method in _MODES}
        if not set(names) <= set(methods):
            self._refuse(f"has the pooling_mode {named!r}, and not one of {list(methods)}")
        return [methods[name] for name in names]

    def _refuse(self, problem: str) -> NoReturn:
        raise NotImplementedError(
            f"{self._folder} {problem}, so its embeddings cannot be reproduced. head='none' works, "
            "and gives a vector for each token."
        )


def _kind_of(module: dict[str, str]) -> str:
    """Returns a stock module's class, whose package differs between versions; or the whole name."""
    name = module["type"]
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
