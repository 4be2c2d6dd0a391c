"""How a terminal or an editor tells of a call to a built-in tool."""

from typing import NamedTuple


class ToolWords(NamedTuple):
    verb: str
    subject: str  # the argument that says what the call is about
    kind: str  # by the Agent Client Protocol's names


TOOL_WORDS = {
    "fs_read": ToolWords("read", "path", "read"),
    "fs_list": ToolWords("list", "path", "search"),
    "fs_glob": ToolWords("find", "pattern", "search"),
    "fs_grep": ToolWords("search", "pattern", "search"),
    "fs_write": ToolWords("write", "path", "edit"),
    "fs_edit": ToolWords("edit", "path", "edit"),
    "bash_run": ToolWords("run", "command", "execute"),
    "agent_run": ToolWords("hand to a sub-agent:", "task", "other"),
    "skill_load": ToolWords("load the skill", "name", "read"),
}
