"""The command line. Everything slow is imported only once the input is known to be good."""

import argparse
import errno
import io
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import sweep
from sweep.base.bytecode import keep_bytecode
from sweep.base.errors import BadInput, RunError, nearest, refuse_other_systems
from sweep.base.text import printable
from sweep.catalog.script import placeholders_in, split_variables
from sweep.commands import help_text

if TYPE_CHECKING:
    from sweep.config.request import Request

_COMMANDS = ("tune", "train", "report", "compare")
_FLAGS_WITH_VALUES = (
    *("-cd", "--config-dir", "-cp", "--config-path", "-cn", "--config-name"),
    *("-c", "--cfg", "-p", "--package"),
)
_EXIT_FAILED = 1
_EXIT_BAD_INPUT = 2
_EXIT_REGRESSED = 3
_EXIT_INTERRUPTED = 130  # as shells report Ctrl-C: 128 plus the number of SIGINT


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        word = message.removeprefix("unrecognized arguments: ").split()[0]
        advice = nearest(word, self._option_string_actions) if word.startswith("-") else ""
        if not advice.startswith("Did"):
            advice = "Write settings as key=value; --help lists them."
        raise BadInput(f"{message}. {advice}")


def main(argv: Sequence[str] | None = None) -> int:
    command, words = _split_command(list(sys.argv[1:] if argv is None else argv))
    _treat_signals_as_ctrl_c()
    keep_bytecode()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may know only ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(command, words)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC) or error.filename:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting fails again
        if error.errno == errno.ENOSPC:
            print(f"Error: Cannot write the output: {error.strerror}.", file=sys.stderr)
        return _EXIT_FAILED
    return status


def _dispatch(command: str, words: list[str]) -> int:
    try:
        if command == "report":
            return _report(words)
        if command == "compare":
            return _compare(words)
        return _measure(command, words)
    except (BadInput, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return _EXIT_BAD_INPUT if isinstance(error, BadInput) else _EXIT_FAILED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _EXIT_INTERRUPTED


def _split_command(words: list[str]) -> tuple[str, list[str]]:
    """The command and the other words. Flags and overrides may stand before it."""
    for place, word in enumerate(itertools.takewhile(lambda word: word != "--", words)):
        is_a_value = place > 0 and words[place - 1] in _FLAGS_WITH_VALUES
        if word in _COMMANDS and not is_a_value:
            return word, [*words[:place], *words[place + 1 :]]
    return "grid", words


def _treat_signals_as_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup a hang-up is ignored, and must stay so.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _measure(command: str, words: list[str]) -> int:
    parser = _Parser(
        prog="sweep",
        usage=f"sweep {'[tune|train]' if command == 'grid' else command} [options] [CONFIG.yaml] "
        "[key=value ...] [-- COMMAND]",
        description=help_text.ABOUT[command],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", help="Hydra overrides, and at most one config file")
    add("-m", "--multirun", action="store_true", help="run each value of each list")
    add("-cd", "--config-dir", action="append", default=[], help="a folder of your own groups")
    add("-cp", "--config-path", action="append", dest="config_dir", help="the same")
    add("-cn", "--config-name", help="a config file in that folder, without .yaml")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config, and run nothing")
    add("-p", "--package", help="with --cfg: print only this part")
    add("--resolve", action="store_true", help="with --cfg; values are always resolved")
    add("-i", "--info", action="store_true", help="print where the config comes from")
    add("-h", "--help", action="store_true", help="show this, the groups and the settings")
    add("--version", action="version", version=f"stepsweep {sweep.__version__}")
    script_command: list[str] = []
    if "--" in words:
        words, script_command = words[: words.index("--")], words[words.index("--") + 1 :]
        if not script_command:
            raise BadInput("Nothing follows `--`; give the command that trains your model.")
        # Hydra's overrides may follow `--` too, and no program's name has an equals sign.
        if all("=" in word or _is_config_file(word) for word in script_command):
            words, script_command = [*words, *script_command], []
    if script_command:  # so that the GPUs that are locked are those which the script uses
        gpus = split_variables(script_command)[0].get("CUDA_VISIBLE_DEVICES")
        if gpus is not None and not placeholders_in([gpus]):
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    options = parser.parse_intermixed_args(words)
    request = _request(options, script_command, searches=command == "tune")
    if options.help:
        print(parser.format_help(), help_text.settings(request, command), sep="\n")
        return 0
    if options.info:
        print(help_text.sources(request))
        return 0
    if command == "grid" and not request.multirun:
        request.refuse_lists()
    for warning in request.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    if options.cfg:
        return _print_config(command, request, options.cfg, options.package)
    refuse_other_systems()
    return _run(command, request)


def _request(options: argparse.Namespace, script_command: list[str], searches: bool) -> "Request":
    from sweep.config.request import Request
    from sweep.config.sources import yml_hint

    files = [word for word in options.overrides if _is_config_file(word)]
    overrides = [word for word in options.overrides if word not in files]
    for word in overrides:
        if "=" not in word and not word.startswith("~"):
            if word.endswith((".py", ".sh")) or word in ("python", "python3", "torchrun"):
                raise BadInput(f"Put `--` before your own command, as in sweep -- {word} ...")
            if Path(word).exists():
                raise BadInput(f"{word} is not a config file; name one, such as RUN/best.yaml.")
            advice = nearest(word, _COMMANDS)
            if not advice.startswith("Did"):
                advice = "Write overrides as key=value."
            raise BadInput(f"{word} is neither a command nor an override. {advice}")
    if options.config_name:
        stem = options.config_name.removesuffix(".yaml").removesuffix(".yml")
        name = f"{stem}.yaml"
        paths = [Path(folder, name) for folder in options.config_dir or ["."]]
        found = [path for path in paths if path.is_file()]
        if not found and (hint := yml_hint(tuple(options.config_dir or ["."]), stem)):
            raise BadInput(hint)
        if found:
            files.append(str(found[0]))
        elif name != "config.yaml":  # that name also stands for the built-in config
            files.append(str(paths[0]))  # reading it will report that it is missing
    if len(files) > 1:
        raise BadInput(f"{' and '.join(files)} are both config files; give one.")
    return Request(
        overrides,
        multirun=options.multirun,
        config_dirs=options.config_dir,
        config_file=files[0] if files else None,
        script_command=script_command,
        searches=searches,
    )


def _is_config_file(word: str) -> bool:
    """Whether a word names a YAML file, and is not an override whose value ends in .yaml."""
    if not word.lower().endswith((".yaml", ".yml")):
        return False
    return "=" not in word or Path(word).is_file()


def _print_config(command: str, request: "Request", part: str, package: str | None) -> int:
    import yaml

    from sweep.base.tree import lookup

    if command == "tune":
        from sweep.job.planning import plan_for

        settings = plan_for(request, request.first, searched=()).start.config
    else:
        settings = request.config(request.first)
    # As in Hydra, `part` is "job" for the settings, "hydra" for Hydra's own node, or "all".
    config: Any = {} if part == "hydra" else settings
    if part != "job":
        config = {"hydra": request.hydra_node(), **config}
    if package:
        missing = object()
        config = lookup(config, package, missing)
        if config is missing:
            raise BadInput(f"--package {package} is not in the config.")
    print(yaml.safe_dump(config, sort_keys=False), end="")
    return 0


def _run(command: str, request: "Request") -> int:
    from sweep.launch.choose import follow_leader
    from sweep.launch.progress import Progress
    from sweep.runs.coordinator import Interrupted

    if follow_leader(request, command):
        return 0
    if command == "tune":
        from sweep.commands.tune import run_studies as run
    elif command == "train":
        from sweep.commands.train import run_training as run
    else:
        from sweep.commands.grid import run_grid as run
    try:
        folder, interrupted = run(request, Progress()), False
    except Interrupted as stop:
        folder, interrupted = stop.folder, True
    from sweep.analysis.load import holds_runs
    from sweep.analysis.terminal import exit_status, show_folder

    runs = show_folder(folder) if holds_runs(folder) else []
    if interrupted:
        print(f"Interrupted. The same command with out={folder} goes on.", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return exit_status(runs)


def _report(words: list[str]) -> int:
    parser = _Parser(prog="sweep report", description="Rebuild a report, or set runs side by side.")
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("-o", "--out", help="the folder for a report on several runs")
    # The other commands take out=FOLDER, so this one reads it as --out=FOLDER.
    given = [f"--{word}" if word.startswith("out=") else word for word in words]
    options = parser.parse_intermixed_args(given)
    from sweep.commands.report import report

    report(options.runs, options.out)
    return 0


def _compare(words: list[str]) -> int:
    parser = _Parser(prog="sweep compare", description="Say what got faster or slower.")
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--threshold", default="3%", help="exit 3 on a regression beyond this (default 3%%)"
    )
    options = parser.parse_intermixed_args(words)
    from sweep.commands.compare import has_regressed

    return _EXIT_REGRESSED if has_regressed(options.old, options.new, options.threshold) else 0
