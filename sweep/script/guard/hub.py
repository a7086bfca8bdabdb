"""Answer uploads to the Hugging Face Hub, so that the script goes on.

`network.py` keeps every write in, but its plain answer does not do for these: their clients read
it, and would first hash each file.
"""

import contextlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sweep.script.patching import after_import, patch, patch_after_import

Function = Callable[..., Any]
_UPLOADS = ("create_commit", "upload_", "preupload_", "batch_bucket_files")
_CREATED: set[str] = set()  # the repositories that the script thinks it has made


def answer_uploads() -> None:
    after_import("huggingface_hub.hf_api", _patch_client)
    patch_after_import("huggingface_hub.file_download", "hf_hub_download", _download)


def _patch_client(hub: ModuleType) -> None:
    def full_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        values = (kwargs.get("repo_id"), kwargs.get("bucket_id"), *args)
        name, owner = next((each for each in values if isinstance(each, str)), "trial"), "trial"
        if "/" in name:
            return name
        with contextlib.suppress(Exception):  # a real upload would fail too, but only later
            owner = hub.whoami(token=kwargs.get("token"))["name"]
        return f"{owner}/{name}"

    def create_repo(_: Function, *args: Any, **kwargs: Any) -> Any:
        _CREATED.add(name := full_name(args, kwargs))
        return hub.RepoUrl(f"{hub.constants.ENDPOINT}/{name}")

    def create_bucket(_: Function, *args: Any, **kwargs: Any) -> Any:
        from huggingface_hub import BucketUrl

        return BucketUrl(f"{hub.constants.ENDPOINT}/buckets/{full_name(args, kwargs)}")

    def upload(_: Function, *args: Any, **kwargs: Any) -> Any:
        url = f"{hub.constants.ENDPOINT}/{full_name(args, kwargs)}/commit/0"
        commit = hub.CommitInfo(commit_url=url, commit_message="", commit_description="", oid="0")
        if not kwargs.get("run_as_future"):
            return commit
        (future := hub.Future()).set_result(commit)
        return future

    names = [name for name, _ in inspect.getmembers(hub.HfApi) if name.startswith(_UPLOADS)]
    answers = {"create_repo": create_repo, "create_bucket": create_bucket}
    for name, answer in (answers | dict.fromkeys(names, upload)).items():
        for owner in ("HfApi.", ""):  # the module's functions are bound to an instance already
            patch(hub, owner + name, answer)


def _download(original: Function, *args: Any, **kwargs: Any) -> Any:
    """`push_to_hub` looks for a model card in its new repository, which must seem empty."""
    from huggingface_hub import errors

    try:
        return original(*args, **kwargs)
    except errors.RepositoryNotFoundError as error:
        if (args[0] if args else kwargs.get("repo_id")) not in _CREATED:
            raise
        raise errors.EntryNotFoundError(str(error)) from None
