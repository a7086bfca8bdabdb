"""Keep a trial from starting a run at a tracker, and from uploading to the Hugging Face Hub."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from sweep.worker.drivers.script.guard.libraries import patch
from sweep.worker.drivers.script.patching import after_import

_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
}
# A script's own arguments would override the variables, so these override its arguments.
_FORCED: dict[tuple[str, str], dict[str, Any]] = {
    ("wandb", "init"): {"mode": "disabled"},
    ("swanlab", "init"): {"mode": "disabled"},
    ("neptune", "init_run"): {"mode": "debug"},
    ("comet_ml", "start"): {"online": False},
    ("comet_ml", "Experiment.__init__"): {"disabled": True},
    ("trackio", "init"): {"space_id": None},
}
_SKIPPED = {
    "wandb": ("login",),
    "mlflow": ("set_tracking_uri", "set_registry_uri"),
}
_UPLOADS = (
    *("create_commit", "upload_file", "upload_folder", "upload_large_folder", "create_branch"),
    *("create_tag", "delete_file", "delete_folder", "delete_repo", "preupload_lfs_files"),
)


def turn_off_trackers(scratch: Path) -> None:
    local_mlflow = f"sqlite:///{scratch}/mlflow.db"
    os.environ.update(_OFF, MLFLOW_TRACKING_URI=local_mlflow)
    for (module, name), forced in _FORCED.items():
        after_import(module, functools.partial(patch, name, functools.partial(_force, forced)))
    for module, names in _SKIPPED.items():
        for name in names:
            after_import(module, functools.partial(patch, name, _skip))

    def make_client(original: Callable[..., None], client: Any, *_: Any, **__: Any) -> None:
        original(client, local_mlflow)

    after_import("mlflow", functools.partial(patch, "MlflowClient.__init__", make_client))
    after_import("huggingface_hub.hf_api", _stop_uploads)


def _force(
    forced: dict[str, Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return original(*args, **kwargs | forced)


def _skip(*_: Any, **__: Any) -> None:
    return None


def _stop_uploads(hub: ModuleType) -> None:
    def create_repo(_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("repo_id") or next(each for each in args if isinstance(each, str))
        return hub.RepoUrl(f"{hub.constants.ENDPOINT}/{name}")

    for owner in ("HfApi.", ""):  # the module's functions are bound to an instance already
        patch(f"{owner}create_repo", create_repo, hub)
        for name in _UPLOADS:
            patch(owner + name, _skip, hub)
