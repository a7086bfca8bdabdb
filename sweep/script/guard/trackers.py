"""Turn experiment trackers off, or keep them local.

`network.py` would keep most of their writes in, but they would fail on its answers. And the
uploader of Weights & Biases is no Python program.
"""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from sweep.script.patching import after_import, patch_after_import

_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
}
_TRACKIO_REMOTES = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
# These name something on the user's server.
_UNSET = (
    *(f"TRACKIO_{name.upper()}" for name in (*_TRACKIO_REMOTES, "registry_bucket_id")),
    *("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"),
)
# A script's own arguments would override the variables, so these override its arguments.
_FORCED: dict[tuple[str, str], dict[str, Any]] = {
    ("wandb", "init"): {"mode": "disabled"},
    ("swanlab", "init"): {"mode": "disabled"},
    ("neptune", "Run.__init__"): {"mode": "debug"},
    ("comet_ml", "start"): {"online": False},
    ("comet_ml", "Experiment.__init__"): {"disabled": True},
    ("trackio", "init"): dict.fromkeys(_TRACKIO_REMOTES),
    ("lightning.pytorch", "Trainer.__init__"): {"model_registry": None},
    ("pytorch_lightning", "Trainer.__init__"): {"model_registry": None},
}
_SKIPPED = {
    "wandb": ("login", "sweep"),
    "swanlab": ("login",),
    "mlflow": ("set_tracking_uri", "set_registry_uri"),
}


def turn_off_trackers(scratch: Path) -> None:
    mlflow = f"sqlite:///{scratch}/mlflow.db"
    os.environ.update(_OFF, MLFLOW_TRACKING_URI=mlflow, MLFLOW_REGISTRY_URI=mlflow)
    os.environ["TRACKIO_DIR"] = str(scratch / "trackio")
    for name in _UNSET:
        os.environ.pop(name, None)
    local = {("mlflow", "MlflowClient.__init__"): {"tracking_uri": mlflow, "registry_uri": mlflow}}
    for (module, name), forced in (_FORCED | local).items():
        patch_after_import(module, name, functools.partial(_force, forced))
    for module, names in _SKIPPED.items():
        for name in names:
            patch_after_import(module, name, lambda *_, **__: None)
    after_import("litlogger.experiment", _replace_experiment)


def _force(
    forced: dict[str, Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Versions of a tracker differ in the arguments that they take."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.arguments |= {key: forced[key] for key in forced if key in bound.signature.parameters}
    return original(*bound.args, **bound.kwargs)


def _replace_experiment(module: ModuleType) -> None:
    """Lightning's own tracker has no switch."""
    from unittest import mock

    module.Experiment = mock.MagicMock()  # type: ignore[attr-defined]
    module.Experiment.return_value.configure_mock(name="trial", version="0", url="")
