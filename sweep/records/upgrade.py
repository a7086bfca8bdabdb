"""Convert what earlier releases stored. No other code knows how their formats differed."""

from typing import Any

_MOVED = {"sweep.fast.muon.MuonWithAdamW": "sweep.speed.muon.MuonWithAdamW"}
_FORMAT_1_MARK = "began in format 1"  # version 0.2.0 added this key to a run that it went on with


def upgraded_optimizer(node: dict[str, Any]) -> dict[str, Any]:
    target = str(node.get("_target_"))
    return node | {"_target_": _MOVED[target]} if target in _MOVED else node


def upgraded_record(fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(note := fields.get("study"), dict) and "way_out" in note:
        note["fallback"] = note.pop("way_out")
    return fields


def upgraded(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """A run.json as today's. It gets `cannot_go_on` if today's trials would do other work."""
    settings = manifest.get("settings", {})
    stored = settings.get("optimizer._target_", "").split(",")
    if _MOVED.keys() & stored:  # the digest covered the old name
        targets = ",".join(_MOVED.get(each, each) for each in stored)
        manifest = manifest | {"settings": settings | {"optimizer._target_": targets}}
        manifest["digest"] = None
    if (version == 1 or _FORMAT_1_MARK in manifest) and (changed := _since_format_1(manifest)):
        reason = (
            f"This run cannot go on, because version 0.1.0 began it, and {changed} since. Its "
            "figures and files stay as they are. Choose another `out`, or finish it with 0.2.0."
        )
        return manifest | {"cannot_go_on": reason}
    return manifest


def _since_format_1(manifest: dict[str, Any]) -> str | None:
    def values(key: str) -> set[str]:
        return set(manifest.get("settings", {}).get(key, "null").split(","))

    has_lora = any(key.startswith("model.lora.") for key in manifest.get("settings", {}))
    is_plain_llama = values("model.config.model_type") == {"llama"} and not has_lora
    holds_out = manifest.get("kind") == "train" and "custom" in values("model.kind")
    if values("data.kind") != {"synthetic"} or holds_out:
        return "the reading of data has changed"
    if "hf" in values("model.kind") and not (is_plain_llama and values("model.name") == {"null"}):
        return "the building of Hugging Face models has changed"
    is_plain = values("precision.compute") == {"fp32"} and "hf" not in values("model.kind")
    return "sharding has changed" if "fsdp" in values("parallel.kind") and not is_plain else None
