"""From what the tasks of srun or mpirun say of themselves, to each one's place in the job."""

from collections.abc import Sequence
from dataclasses import dataclass

from ntp.errors import UsageError
from ntp.launcher.site import Launcher

SEPARATE_JOBS = "For a job in each task, put `torchrun --standalone --nproc-per-node N` in it."


@dataclass(frozen=True)
class TaskReport:
    """What each task tells task 0 about its host, settings and GPUs."""

    host: str  # the same for tasks that see each other's processes
    pid: int
    store_host: str  # the address at which it reached task 0
    error: str | None = None  # in its settings
    run_dir: str = ""
    cluster_store: str | None = None
    cluster_node: int | None = None
    gpus: Sequence[str] = ()  # those that it sees, in its own order


def rank_tasks(name: str, reports: Sequence[TaskReport], port: int) -> list[Launcher] | None:
    """By the launcher's rank. None for a sweep, in which each task is a job of its own.

    Workers are numbered through the hosts, however the launcher dealt its ranks out.
    """
    if _is_sweep(name, reports):
        return None
    hosts: dict[str, list[int]] = {}
    for rank, report in enumerate(reports):
        hosts.setdefault(report.host, []).append(rank)
    _check_indices(name, [[reports[rank] for rank in ranks] for ranks in hosts.values()])
    # A host's own name often stands for loopback there, so task 0's takes another's word.
    outside = next((r.store_host for r in reports if r.host != reports[0].host), None)
    gpus = _deal_gpus(reports)
    seated: dict[int, Launcher] = {}
    for node, ranks in enumerate(hosts.values()):
        bound = len({tuple(reports[rank].gpus) for rank in ranks}) > 1
        for local_rank, rank in enumerate(ranks):
            seated[rank] = Launcher(
                name=name,
                rank=len(seated),
                local_rank=local_rank,
                world_size=len(reports),
                local_world_size=len(ranks),
                host=outside if outside and node == 0 else reports[rank].store_host,
                port=port,
                node=node,
                nodes=len(hosts),
                gpu=None if gpus is None else gpus[rank],
                bound=bound,
                siblings=tuple(reports[other].pid for other in ranks if other != rank),
            )
    return [seated[rank] for rank in range(len(reports))]


def _is_sweep(name: str, reports: Sequence[TaskReport]) -> bool:
    sound = [report for report in reports if report.error is None]
    folders = list(dict.fromkeys(report.run_dir for report in sound))
    stores = {report.cluster_store for report in sound}
    one_store = len(stores) == 1 and None not in stores  # its nodes may mount run.dir anywhere
    if len(folders) == len(sound) > 1 and not one_store:
        return True
    for report in reports:
        if report.error is not None:
            raise UsageError(report.error)
    if len(stores) > 1:
        raise UsageError(f"The tasks of {name} differ in cluster.store. Give them all the same.")
    if len(folders) > 1 and not one_store:
        raise UsageError(
            f"The {len(reports)} tasks of {name} have {len(folders)} values of run.dir, such as "
            f"{folders[0]} and {folders[1]}. Give them all the same, for one job, or each its own, "
            "for a job in each task."
        )
    return False


def _check_indices(name: str, hosts: list[list[TaskReport]]) -> None:
    given = [{report.cluster_node for report in reports} for reports in hosts]
    every = set().union(*given)
    each_its_own = len(every) == len(hosts) == sum(map(len, given)) and None not in every
    if every != {None} and not each_its_own:
        raise UsageError(
            f"cluster.node must be the same in the tasks of a node, and differ between nodes. "
            f"Leave it out, and the nodes of this {name} are numbered from 0."
        )


def _deal_gpus(reports: Sequence[TaskReport]) -> list[int] | None:
    """Each task takes the first that it sees and no other has. None if there are too few."""
    taken: set[str] = set()
    indices = [0] * len(reports)
    for rank, report in sorted(enumerate(reports), key=lambda pair: len(pair[1].gpus)):
        free = [index for index, gpu in enumerate(report.gpus) if gpu not in taken]
        if not free:
            return None
        indices[rank] = free[0]
        taken.add(report.gpus[free[0]])
    return indices
