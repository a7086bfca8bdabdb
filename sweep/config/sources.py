"""Where config files come from: the built-in groups and the user's own folder."""

import io
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweep.base.errors import BadInput
from sweep.base.text import read_text
from sweep.records.defaults import BUILT_IN

# Hydra's own file source looks this far into a file for a header such as `# @package`.
_HEADER_CHARACTERS = 512


def parse_yaml(text: str, path: Path | str) -> Any:
    try:
        return OmegaConf.load(io.StringIO(text))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        reason = " ".join(str(error).replace('"<file>"', "the file").split())
        raise BadInput(f"{path} is not a valid config: {reason}") from None


def read_yaml(path: Path | str) -> dict[str, Any]:
    text, script = _without_script(read_text(path))
    data: Any = OmegaConf.to_container(parse_yaml(text, path))
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold keys and values, not a list.")
    return data | script


def _without_script(text: str) -> tuple[str, dict[str, Any]]:
    """Take the `script` part out. OmegaConf would read its words `1e-4` and `${HOME}` as more."""
    try:
        data = yaml.load(text, yaml.BaseLoader)  # every value stays text
    except yaml.YAMLError:  # OmegaConf reports it
        return text, {}
    if not (isinstance(data, dict) and isinstance(data.get("script"), dict)):
        return text, {}
    rest = yaml.safe_load(text)
    words = {key: data["script"][key] for key in ("command", "values") if key in data["script"]}
    script = rest.pop("script") | words
    return yaml.safe_dump(rest, sort_keys=False), {"script": script}


class _AnyEncodingSource(FileConfigSource):
    """Reads configs in any encoding, where Hydra's own source reads only plain UTF-8."""

    @staticmethod
    def scheme() -> str:
        return "stepsweep"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path)
        return ConfigResult(
            config=parse_yaml(text, path),
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header=self._get_header_dict(text[:_HEADER_CHARACTERS]),
        )


def make_loader(config_dirs: tuple[str, ...]) -> ConfigLoaderImpl:
    """A loader of our own. Hydra's global one may belong to the app that imported us."""
    setup_globals()
    if version.VersionBase.instance().getbase() is version._UNSPECIFIED_:
        version.setbase("1.3")
    search_path = create_config_search_path("pkg://sweep.conf")
    SourcesRegistry.instance().register(_AnyEncodingSource)
    for folder in config_dirs:
        if not Path(folder).is_dir():
            raise BadInput(f"--config-dir {folder} is not a folder; check the path.")
        address = f"stepsweep://{Path(folder).resolve()}"
        search_path.prepend("user", address, SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def shadowed_files(config_dirs: tuple[str, ...]) -> list[str]:
    """A warning for each of the user's group files that a built-in one hides."""
    warnings = []
    for ours in sorted(BUILT_IN.glob("*/*.yaml")):
        for folder in config_dirs:
            theirs = Path(folder) / ours.relative_to(BUILT_IN)
            if theirs.exists() and not theirs.samefile(ours):
                warnings.append(
                    f"{theirs} is ignored, because a built-in option has the same name; rename it."
                )
    return warnings
