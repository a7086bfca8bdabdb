"""Read a Hugging Face config, apply the user's changes, and find its task."""

from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sweep.base.errors import BadInput, nearest, optional_import
from sweep.base.text import read_text
from sweep.catalog.models import HfModel

ATTENTION_KEYS = ("attn_implementation", "_attn_implementation")


def config_file(model: HfModel) -> Path | None:
    """The model's config on this machine, or None if `model.name` is not a local path."""
    if not model.name:
        return None
    path = Path(model.name).expanduser()
    if path.is_dir():
        path = path / "config.json"
    return path if path.is_file() else None


def load_config(model: HfModel) -> Any:
    transformers = optional_import("transformers", "hf")
    packages = (model.imports,) if isinstance(model.imports, str) else model.imports
    for package in packages:
        try:
            import_module(package)
        except ModuleNotFoundError as error:
            raise BadInput(f"model.imports: {error}; install it, or check its name.") from None
    changes = dict(model.config)
    model_type = changes.pop("model_type", None)
    attention = [changes.pop(key) for key in ATTENTION_KEYS if key in changes]
    if model.name:
        config = _read(model, transformers)
        if model_type not in (None, config.model_type):
            raise BadInput(f"model.config.model_type={model_type}, but {model.name} is another.")
        values = config.to_diff_dict()
    elif model_type in transformers.CONFIG_MAPPING:
        config, values = transformers.CONFIG_MAPPING[model_type](), {}
    else:
        advice = nearest(str(model_type), transformers.CONFIG_MAPPING.keys())
        raise BadInput(f"model.config.model_type={model_type} is not known. {advice}")
    config = _changed(config, values, changes) if changes else config
    if attention:  # transformers keeps it apart from a config's values
        config._attn_implementation = attention[-1]
    return config


def _read(model: HfModel, transformers: Any) -> Any:
    def read(source: object) -> Any:
        return transformers.AutoConfig.from_pretrained(
            str(source), trust_remote_code=model.trust_remote_code
        )

    path = config_file(model)
    try:
        if path is None:
            return read(model.name)
        text = read_text(path)
        if text.encode() == path.read_bytes():
            return read(path.parent if path.name == "config.json" else path)
        with TemporaryDirectory() as folder:  # transformers reads plain UTF-8 only
            Path(folder, "config.json").write_text(text, encoding="utf-8")
            return read(folder)
    except Exception as error:  # each config class validates in its own way
        reason = " ".join(str(error).strip().splitlines()[: 1 if isinstance(error, OSError) else 2])
        if "trust_remote_code" in str(error):
            reason = "it runs code of its own. If you trust it, add model.trust_remote_code=true."
        raise BadInput(f"Cannot load model.name={model.name}: {reason}") from None


def _changed(config: Any, values: dict[str, Any], changes: dict[str, Any]) -> Any:
    """Build the config anew, so that what follows from a changed value is worked out again."""
    # A network of convolutions takes any size of image, so its config may name none.
    implied = ["num_labels", "image_size"] if hasattr(config, "num_channels") else ["num_labels"]
    for key, value in changes.items():
        if not hasattr(config, key) and key not in implied:
            advice = nearest(key, [*config.to_dict(), *config.attribute_map])
            raise BadInput(f"model.config.{key} is not in a {config.model_type} config. {advice}")
        name = config.attribute_map.get(key, key)
        old = values.get(name)
        if isinstance(old, dict) and isinstance(value, dict):
            values[name] = old | value
        else:
            values[name] = value
    if "num_labels" in changes:
        values = {
            key: value for key, value in values.items() if key not in ("id2label", "label2id")
        }
    if "num_hidden_layers" in changes and "layer_types" not in changes:
        values.pop("layer_types", None)
    try:
        changed = type(config).from_dict(values)
    except Exception as error:  # each config class validates in its own way
        raise BadInput(f"model.config is not valid: {' '.join(str(error).split())}") from None
    changed.name_or_path = config.name_or_path
    return changed
