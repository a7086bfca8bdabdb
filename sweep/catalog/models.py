"""Where a model can come from. Each source is declared here once, and nowhere else.

A source of kind NAME has a config in `conf/model/`, and a `build` in `sweep/loop/models/NAME.py`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from sweep.base.checking import ByKind, Count, Flag, Rule, kinds_in
from sweep.catalog.groups import Group

Task = Literal[
    "auto",
    "causal-lm",
    "masked-lm",
    "seq2seq-lm",
    "sequence-classification",
    "token-classification",
    "image-classification",
    "speech-recognition",
    "audio-classification",
]
_FACTORY = re.compile(r".+:[\w.]+|\w+(\.\w+)+(?<!\.py)")
# The second is imported for the code that all of transformers' models share.
_TRANSFORMERS = [
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
]
_SLOW_TO_IMPORT = {
    "transformers": _TRANSFORMERS,
    "timm": ["timm"],
    "diffusers": ["diffusers.models.modeling_utils", "diffusers.loaders.peft"],
}


@dataclass(frozen=True, kw_only=True)
class ModelSource(Group):
    parameters: Count | None = None

    # The user's code may do anything, so it is not run before the trials, and has their timeout.
    runs_user_code: ClassVar[bool] = False
    # Whether the model's own call computes the loss. If not, the loss is timed as a phase.
    computes_loss: ClassVar[bool] = False

    def problems(self, seq_len: int | None) -> Iterator[str]:
        """Messages for the settings that contradict each other."""
        yield from ()

    def missing_files(self) -> Iterator[str]:
        """Messages for the files that it names and that are not on this machine."""
        yield from ()

    def possible_files(self) -> list[str]:
        """What may be a local file. If one changes, old and new figures cannot be mixed."""
        return []

    def libraries(self) -> list[str]:
        """Modules that every worker would import, and that are known to survive a fork."""
        return []

    def about_weights(self) -> tuple[str, str | None]:
        """What `train` says of the weights that it starts from, and a warning if it has one."""
        return "The weights are random.", None

    def leaner(self) -> list[dict[str, Any]]:
        """Overrides that train or store less of the model, mildest first."""
        return []


@dataclass(frozen=True, kw_only=True)
class GptModel(ModelSource):
    kind: Literal["gpt"]
    layers: Count
    width: Count
    heads: Count
    vocab_size: Count
    context: Count
    seq_len: Count

    computes_loss = True

    def problems(self, seq_len: int | None) -> Iterator[str]:
        if self.width % self.heads:
            yield f"model.width={self.width} must be a multiple of model.heads={self.heads}."
        if (length := seq_len or self.seq_len) > self.context:
            yield f"seq_len={length} is beyond the model's context; use at most {self.context}."


@dataclass(frozen=True, kw_only=True)
class HfModel(ModelSource):
    kind: Literal["hf"]
    name: str | None
    config: dict[str, Any]
    task: Task
    pretrained: Flag
    trust_remote_code: Flag
    imports: tuple[str, ...] | str
    lora: dict[str, Any]
    quantize: Literal["nf4"] | None
    seq_len: Count

    computes_loss = True

    def problems(self, seq_len: int | None) -> Iterator[str]:
        if not (self.name or self.config.get("model_type")):
            yield "model=hf needs model.name: a Hub name, a folder or a config.json."
        if self.pretrained and not self.name:
            yield "model.pretrained=true needs model.name, which says whose weights to load."
        if self.lora and self.adapter:
            yield f"{self.name} is an adapter with settings of its own; leave model.lora out."
        if self.quantize and not self.has_adapter:
            yield "model.quantize freezes the weights, so it needs an adapter; add model.lora.r=16."

    @property
    def adapter(self) -> Path | None:
        """The folder that `name` stands for, if it holds one of peft's adapters."""
        folder = Path(self.name or "").expanduser()
        return folder if self.name and (folder / "adapter_config.json").is_file() else None

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora or self.adapter)

    def about_weights(self) -> tuple[str, str | None]:
        note = _loaded_or_random(self.name, self.pretrained)
        if self.pretrained or not self.has_adapter:
            return note, None
        return note, (
            "The adapter trains on random weights, so it will be of no use. To fine-tune, "
            f"{'add' if self.name else 'give model.name and'} model.pretrained=true."
        )

    def leaner(self) -> list[dict[str, Any]]:
        lora = {"model.lora.r": 16, "model.lora.target_modules": "all-linear"}
        if self.has_adapter:
            return [] if self.quantize else [{"model.quantize": "nf4"}]
        return [lora, lora | {"model.quantize": "nf4"}]

    def missing_files(self) -> Iterator[str]:
        name = self.name or ""
        is_path = name.startswith(("/", ".", "~")) or name.endswith(".json")
        if is_path and not Path(name).expanduser().exists():
            yield f"model.name: {name} does not exist"

    def possible_files(self) -> list[str]:
        inside = ("config.json", "adapter_config.json", "adapter_model.safetensors")
        return [self.name, *(f"{self.name}/{name}" for name in inside)] if self.name else []

    def libraries(self) -> list[str]:
        return _TRANSFORMERS


@dataclass(frozen=True, kw_only=True)
class TimmModel(ModelSource):
    kind: Literal["timm"]
    name: str
    args: dict[str, Any]
    image_size: Count | None
    pretrained: Flag

    def libraries(self) -> list[str]:
        return ["timm"]

    def about_weights(self) -> tuple[str, str | None]:
        return _loaded_or_random(self.name, self.pretrained), None


@dataclass(frozen=True, kw_only=True)
class CustomModel(ModelSource):
    kind: Literal["custom"]
    factory: Annotated[
        str, Rule(lambda s: bool(_FACTORY.fullmatch(s)), "FILE.py:NAME, module:NAME or module.NAME")
    ]
    args: dict[str, Any] = field(default_factory=dict)

    runs_user_code = True

    @property
    def source(self) -> str:
        """The file or the module that holds the factory."""
        return self.factory.rpartition(":" if ":" in self.factory else ".")[0]

    def missing_files(self) -> Iterator[str]:
        if self.source.endswith(".py") and not Path(self.source).expanduser().is_file():
            yield f"model.factory: {self.source} is not a file"

    def possible_files(self) -> list[str]:
        return [self.source]

    def about_weights(self) -> tuple[str, str | None]:
        return f"The weights are as {self.factory} makes them.", None

    def libraries(self) -> list[str]:
        path = Path(self.source)
        code = path.read_text(errors="replace") if path.is_file() else ""
        if "torchao" in code.lower():  # the fork server would hide it from transformers
            return []
        imported = re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE)
        return [module for name in imported for module in _SLOW_TO_IMPORT.get(name, [])]


def _loaded_or_random(name: str | None, pretrained: bool) -> str:
    if pretrained:
        return f"The weights are loaded from {name}."
    return "The weights are random" + ("; model.pretrained=true would load them." if name else ".")


Model = Annotated[GptModel | HfModel | TimmModel | CustomModel, ByKind()]
KINDS = kinds_in(Model)
