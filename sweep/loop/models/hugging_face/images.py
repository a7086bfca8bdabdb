"""What images a Hugging Face classifier takes."""

import contextlib
from typing import Any

from sweep.base.errors import optional_import
from sweep.catalog.groups import ImageData
from sweep.catalog.models import HfModel
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.images import ImageInput
from sweep.loop.models.hugging_face.config import config_file


def image_input(named: HfModel, config: Any, spec: TrialSpec) -> ImageInput:
    """As the user, the model's image processor or its config say, and else as in ImageNet."""
    usual, vision = ImageInput(), getattr(config, "vision_config", config)
    # A transformer's positions are made for one size. Convolutions take any.
    is_transformer = hasattr(vision, "image_size") and hasattr(vision, "num_attention_heads")
    has_size = is_transformer or "image_size" in named.config
    needs_processor = isinstance(spec.data, ImageData) or not has_size  # it may be on the Hub
    stored = _processor(named) if needs_processor else {}
    size = getattr(vision, "image_size", usual.sides)
    if not has_size:
        size = _processed_size(stored) or size
    return ImageInput(
        channels=getattr(vision, "num_channels", usual.channels),
        sides=(size, size) if isinstance(size, int) else tuple(size),
        classes=config.num_labels,
        mean=stored.get("image_mean", usual.mean),
        std=stored.get("image_std", usual.std),
    )


def _processor(named: HfModel) -> dict[str, Any]:
    if named.name:
        path = config_file(named)
        reader = optional_import("transformers", "hf").ImageProcessingMixin
        with contextlib.suppress(OSError):  # it has no image processor
            return dict(reader.get_image_processor_dict(path.parent if path else named.name)[0])
    return {}


def _processed_size(processor: dict[str, Any]) -> Any:
    """One side, both, or None. Older processors store a plain number."""
    cropped = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = cropped or processor.get("size")
    if not isinstance(size, dict):
        return size
    return (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")
