"""Pick the launcher from Hydra's `hydra/launcher` and from how this process was started."""

from collections.abc import Sequence
from pathlib import Path

from sweep.base.errors import BadInput
from sweep.catalog.files import named_files
from sweep.catalog.spec import TrialSpec
from sweep.config.request import Request
from sweep.job.choose import job_of
from sweep.job.loop import LoopJob
from sweep.launch.cluster.slurm import Cluster, ClusterLauncher
from sweep.launch.cluster.torchrun import TorchrunLauncher, follow, membership
from sweep.launch.foreground import ForegroundLauncher
from sweep.launch.launcher import Launcher, Listener, modules_to_preload
from sweep.launch.local import LocalLauncher
from sweep.launch.progress import Progress

_ADDRESS_FILE = ".team"  # in the run folder; rank 0 writes there how the other ranks reach it


def cluster_for(request: Request, specs: Sequence[TrialSpec], folder: Path) -> Cluster | None:
    """The cluster that `hydra/launcher` names, or None if the run stays on this machine."""
    node = request.launcher()
    if request.stay_local or node["_target_"].endswith(".BasicLauncher"):
        return None
    if "submitit" not in node["_target_"]:
        raise BadInput(
            "hydra/launcher must be basic, submitit_slurm or submitit_local. Trials already run "
            "in processes of their own; devices=all runs one on each GPU."
        )
    tasks = (node.get("nodes") or 1) * (node.get("tasks_per_node") or 1)
    if job_of(specs[0]).is_command and tasks > 1:
        raise BadInput(
            "A script's job has one task on one node. Leave out hydra.launcher.nodes and "
            "tasks_per_node, and let the command start its ranks, as torchrun does."
        )
    return Cluster(node, folder, named_files(specs))


def choose_launcher(
    request: Request,
    specs: Sequence[TrialSpec],
    folder: Path,
    listener: Listener,
    *,
    kind: str,
) -> Launcher:
    if cluster := cluster_for(request, specs, folder):
        return ClusterLauncher(cluster, listener)
    if kind == "train" and job_of(specs[0]).is_command:
        return ForegroundLauncher()
    preload = modules_to_preload(specs, may_compile=kind == "tune" and not request.gives("compile"))
    if member := membership():
        return TorchrunLauncher(preload, listener, member, folder / _ADDRESS_FILE)
    return LocalLauncher(preload, listener)


def follow_leader(request: Request, command: str) -> bool:
    """Under torchrun or srun, any rank but 0 works for rank 0 here until the run is over.

    Returns True if this process was such a rank, and so has nothing left to do.
    """
    if (member := membership()) is None:
        return False
    request.check_as_rank(member.size, command)
    if member.rank:
        address_file = Path(request.compose(request.first)["out"]).expanduser() / _ADDRESS_FILE
        follow(member, address_file, [LoopJob.driver, "torch._dynamo"], Progress(quiet=True))
    return member.rank > 0
