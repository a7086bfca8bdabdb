"""What --help and --info print."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sweep.config.request import Request

_GENERAL = """\
Measure which settings train a model fastest without running out of memory.

  sweep tune memory_cap=22GiB -- python train.py        tune your own script, unchanged
  sweep [overrides] [-- COMMAND]                        measure one configuration
  sweep -m batch_size=4,8,16 compile=true,false         measure a grid
  sweep tune memory_cap=16GiB global_batch_size=512     find the fastest settings that fit
  sweep train RUN/best.yaml [overrides]                 train for real
  sweep report RUN...                                   rebuild a report, or set runs side by side
  sweep compare OLD NEW                                 say what got faster or slower
"""
_TUNE = """\
Find the fastest settings that fit under a memory cap, and confirm them.

  sweep tune memory_cap=22GiB -- python train.py        your own script, unchanged
  sweep tune model=llama-50m global_batch_size=128      a model in the built-in loop
  sweep tune data.workers=0,4,8 precision=bf16,fp8      also choose among these values
  sweep tune global_batch_size='[256,1024]'             let the global batch vary in this range
  sweep tune -m model=gpt2-124m,llama-50m               one study for each

A setting that you give is held. The batch size and the speed settings that you leave out are
searched. The winner is written to best.yaml, which `sweep train` takes.
"""
_TRAIN = """\
Train for real, usually with a study's winner.

  sweep train RUN/best.yaml                             run a tuned script to its end
  sweep train RUN/best.yaml -- python train.py -e 9     the same, with another command
  sweep train RUN/best.yaml train.epochs=3 out=FOLDER   the built-in loop; the same command resumes
"""
ABOUT = {"grid": _GENERAL, "tune": _TUNE, "train": _TRAIN}


def settings(request: "Request", command: str) -> str:
    """The groups, and the commented defaults. A command's own come first."""
    from sweep.catalog.groups import GROUPS
    from sweep.records.defaults import BUILT_IN

    groups = [f"  {group}: {', '.join(request.composer.options(group))}" for group in GROUPS]
    _, *parts = (BUILT_IN / "config.yaml").read_text().strip().split("\n\n")
    if command != "grid":
        other = "train:" if command == "tune" else "tune:"
        parts = [part for part in parts if not part.startswith(other)]
        parts.sort(key=lambda part: not part.startswith(f"{command}:"))
    lines = ["groups (group=option):", *groups, "", "settings (key=value):", ""]
    return "\n".join([*lines, "\n\n".join(parts)])


def sources(request: "Request") -> str:
    places = [f"  {each.provider}: {each.path}" for each in request.composer.loader.get_sources()]
    files = [f"  {name}" for name in request.composer.files(request.first)]
    return "\n".join(["search path:", *places, "", "defaults list:", *files])
