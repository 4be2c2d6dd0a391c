import anyio
import jsonschema
import pytest

from tests.support.folders import plant
from tests.support.workspace import workspace_for
from wisp.project.instructions import read_project
from wisp.tools.files.tools import FILE_TOOLS, SKILL_LOAD

TOOLS = {tool.name: tool for tool in (*FILE_TOOLS, SKILL_LOAD)}


@pytest.fixture
def call(tmp_path):
    """Calls a file tool in `tmp_path`, after planting `tree` there."""

    def call(tool, tree=None, /, max_result_chars=100_000, **arguments):
        jsonschema.validate(arguments, TOOLS[tool].parameters)
        workspace = workspace_for(read_project(plant(tmp_path, tree or {})), None, max_result_chars)
        return anyio.run(TOOLS[tool].run, workspace, arguments)

    return call
