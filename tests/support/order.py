"""Notes the order in which each worker issues its collectives, for a job on gloo.

Every collective is taken to wait for all its members, and for all that its worker issued before.
If the workers' orders have no cycle even so, NCCL cannot deadlock on them.
"""

import graphlib
import itertools
from pathlib import Path

from ntp.comm.group import Group


def install():
    issue = Group._issue

    def noted(group, *arguments):
        pending, worker = issue(group, *arguments), group.members[group.rank]
        if group.size > 1:
            with open(f"issued-{worker}-{id(group._halt)}", "a") as file:
                file.write(f"{group.name}/{group.issued}@{group._halt.generation}\n")
        return pending

    Group._issue = noted


def assert_one_order(pattern="issued-*"):
    graph, files = graphlib.TopologicalSorter(), list(Path().glob(pattern))
    assert files
    for path in files:
        for earlier, later in itertools.pairwise(path.read_text().split()):
            graph.add(later, earlier)
    graph.prepare()
