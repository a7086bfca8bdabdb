"""A Hydra loader of our own. Hydra's global one may belong to the app that imported us.

This is the one file that relies on more of Hydra than its documented API.
`tests/commands/test_hydra.py` lists what that is, and fails when Hydra has changed it.
"""

from pathlib import Path
from typing import Any, ClassVar

from hydra import initialize_config_module, version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import OmegaConf

from sweep.base.errors import BadInput
from sweep.base.text import read_text
from sweep.config.sources import parse_yaml

_NOT_THE_USERS = ("main", "hydra", "schema")  # as the search path names its providers


class _AnyEncodingSource(ConfigSource):
    """Reads configs in any encoding, where Hydra's own source reads only plain UTF-8."""

    @staticmethod
    def scheme() -> str:
        return "stepsweep"

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path.removesuffix(".yaml") + ".yaml")

    def load_config(self, config_path: str) -> ConfigResult:
        text = read_text(self._file(config_path))
        return ConfigResult(
            config=parse_yaml(text, self._file(config_path)),
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict(text),
        )

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        found = []
        for entry in Path(self.path, config_path).iterdir():
            kind = ObjectType.GROUP if entry.is_dir() else ObjectType.CONFIG
            if results_filter in (None, kind) and (entry.is_dir() or entry.suffix == ".yaml"):
                found.append(entry.name.removesuffix(".yaml"))
        return sorted(found)


class _UserFolders(SearchPathPlugin):
    """It has folders only while `make_loader` runs, so other Hydra apps see nothing of it."""

    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("user", f"stepsweep://{folder}")


def make_loader(config_dirs: tuple[str, ...]) -> ConfigLoader:
    for folder in config_dirs:
        if not Path(folder).is_dir():
            raise BadInput(f"--config-dir {folder} is not a folder; check the path.")
    for plugin in (_AnyEncodingSource, _UserFolders):
        Plugins.instance().register(plugin)
    shared = GlobalHydra.instance()
    theirs, name, base = shared.hydra, "sweep", "1.3"
    if theirs is not None or HydraConfig.initialized():  # initializing would overwrite these
        name = HydraConfig.get().job.name if HydraConfig.initialized() else name
        base = str(version.getbase())
    shared.clear()
    _UserFolders.folders = [Path(folder).resolve() for folder in config_dirs]
    try:
        initialize_config_module("sweep.conf", job_name=name, version_base=base)
        return shared.config_loader()
    finally:
        shared.hydra, _UserFolders.folders = theirs, []


def composed_files(
    loader: ConfigLoader, primary: str, lines: tuple[str, ...]
) -> list[tuple[str, str, dict[str, Any] | None]]:
    """Each file of a composition, in order: its name, its package, and the user's content.

    The content is None for a file of ours or of Hydra's.
    """
    found = []
    for default in loader.compute_defaults_list(primary, list(lines), RunMode.RUN).defaults:
        name = default.config_path
        source = next((each for each in loader.get_sources() if each.is_config(name)), None)
        content: Any = None
        if source and source.provider not in _NOT_THE_USERS:
            content = OmegaConf.to_container(source.load_config(name).config)
        found.append((name, default.package, content))
    return found
