"""What a tool needs in order to run outside a Runtime."""

from contextlib import nullcontext

from wisp.project.trust import Trust
from wisp.records.rules import ProjectSettings
from wisp.tools.tool import Workspace


class Table:
    def __init__(self):
        self.by_root = {}

    async def put(self, root, document):
        self.by_root[root] = document

    async def delete(self, root):
        del self.by_root[root]


class NoRecord:
    def command(self, read_only):
        return nullcontext()

    def write(self, path):
        return nullcontext()


class NoTaint:
    is_set = False

    def add(self, taint):
        self.is_set = True

    async def add_mid_call(self, taint):
        self.add(taint)

    async def shown(self, path, text):
        pass


def workspace_for(project, settings=None, max_result_chars=100_000):
    """Its `warnings` collects what the tools warn of. Its model has read every file."""
    warnings = []
    settings = settings or ProjectSettings()
    workspace = Workspace(
        project,
        settings,
        max_result_chars,
        Trust(Table()),
        NoRecord(),
        NoTaint(),
        lambda *w: warnings.append(w),
        "owner",
    )
    workspace.warnings = warnings
    workspace.knows = lambda _: True
    return workspace
