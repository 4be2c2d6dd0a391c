"""A Project's settings, and the changes to its instructions that wait for the owner's trust."""

import os
import re
from itertools import islice

from wisp.api.handler import Call, Parts
from wisp.concurrency.threads import in_thread
from wisp.failures import invalid
from wisp.http.server import Response, json_response
from wisp.project import protected
from wisp.project.gitignore import IgnoreFile
from wisp.project.roots import resolve_root
from wisp.project.taint import is_present
from wisp.project.unread import unread_instructions
from wisp.records.hosts import Host
from wisp.records.taint import Mark
from wisp.text.jsontext import Json, fix_surrogates

_DEFAULTS: Json = {"bashReadOnly": False, "bashReadPaths": [], "bashPath": [], "memory": False}
_DEFAULTS |= {"bashHosts": [], "bashPackageHosts": [], "bashRegistryEnv": {}, "preset": {}}
_MAX_UNREAD = 50
_MAX_HIDDEN_FILES = 1000


async def get_project(wisp: Parts, call: Call) -> Response:
    return await _view(wisp, await resolve_root(call.query["projectRoot"], must_exist=False))


async def set_project_settings(wisp: Parts, call: Call) -> Response:
    given = dict(call.body())
    root = await resolve_root(given.pop("projectRoot"))
    given = await in_thread(root, _checked_settings, root, given)
    table = wisp.store.project_settings
    async with table.changing:
        await table.put(root, table.by_root.get(root, {}) | given)
    if given.keys() & {"hidden", "revealed"}:
        await wisp.projects.records.erase_hidden(wisp.projects.folder(root))
    return await _view(wisp, root)


def _checked_settings(root: str, given: Json) -> Json:
    """Blocks."""
    for name in given.keys() & {"hidden", "revealed"}:
        given[name] = list(dict.fromkeys(_checked_glob(root, glob) for glob in given[name]))
    for name in ("bashReadPaths", "bashPath"):
        if name in given:
            given[name] = list(dict.fromkeys(_checked(name, path) for path in given[name]))
    for name in ("bashHosts", "bashPackageHosts"):
        if name in given:
            given[name] = list(dict.fromkeys(_checked_host(name, host) for host in given[name]))
    if given.get("bashRepository"):
        # Resolved now, since a link on the way could later be pointed at anything.
        git_dir = os.path.realpath(_checked("bashRepository", given["bashRepository"]))
        given["bashRepository"] = git_dir
        if not (os.path.isfile(f"{git_dir}/HEAD") and os.path.isdir(f"{git_dir}/objects")):
            raise invalid(
                "bashRepository must be a git folder, as `git rev-parse --git-common-dir` gives it."
            )
    return given


def _checked_glob(root: str, glob: str) -> str:
    """A glob that would match nothing is refused, since the owner would take its files for hidden."""
    glob = re.sub(rf"^(?:\.|{re.escape(root)})/", "/", glob)
    is_sound = glob.isprintable() and IgnoreFile("", glob.lstrip("#!").encode()).has_rules
    if not is_sound or {".", "..", "~"} & {*glob.split("/")} or re.search(r"\{.*,.*\}", glob):
        raise invalid(
            "hidden and revealed take globs inside the Project, as lines of a .gitignore are written, such "
            "as *.sqlite or /config/prod.yml. They have no braces."
        )
    return glob


def _checked_host(name: str, host: str) -> str:
    try:
        return str(Host.parse(host))
    except ValueError:
        raise invalid(f"{name} takes HOST[:PORT], such as example.org:8443 or *.example.org.") from None


def _checked(name: str, path: str) -> str:
    if not (os.path.isabs(path) and path.isprintable()) or (name == "bashPath" and os.pathsep in path):
        raise invalid(f"{name} takes absolute paths, without control characters.")
    real = os.path.realpath(path)
    if real in ("/", "/dev", "/proc") or real.startswith("/proc/"):
        raise invalid(f"{name} cannot hold /, /dev or /proc, which would undo the sandbox.")
    return os.path.normpath(path)


async def trust_project(wisp: Parts, call: Call) -> Response:
    body = call.body()
    root = await resolve_root(body["projectRoot"])
    await wisp.projects.trust.accept(wisp.projects.folder(root), body["digest"])
    return await _view(wisp, root)


async def clear_marks(wisp: Parts, call: Call) -> Response:
    body = call.body()
    root, named = await resolve_root(body["projectRoot"], must_exist=False), set(body["paths"])
    marks = wisp.store.marks
    await marks.clear(root, [mark.path for mark in marks.of(root) if _shown(mark) in named])
    return await _view(wisp, root)


def _shown(mark: Mark) -> str:
    return fix_surrogates(mark.path) or "."


async def _view(wisp: Parts, root: str) -> Response:
    project = await wisp.projects.read(root)
    own = wisp.store.project_settings.by_root.get(root, {})
    view = {"projectRoot": root, "bashNetwork": wisp.config.bash_network, **_DEFAULTS, **own}
    view["bashSandbox"] = wisp.config.bash_sandbox
    view["bashRepository"] = own.get("bashRepository") or None
    view["hidden"], view["revealed"] = map(list, project.folder.globs)
    view["hiddenFiles"] = (await in_thread(root, protected.hidden_files, project.folder))[:_MAX_HIDDEN_FILES]
    view["untrusted"] = await wisp.projects.trust.difference(project.folder)
    marked = (_shown(mark) for mark in wisp.store.marks.of(root) if is_present(project.folder, mark))
    view["markedFiles"] = sorted(await in_thread(root, set, marked))
    view["unread"] = await in_thread(root, list, islice(unread_instructions(project), _MAX_UNREAD))
    return json_response(view)
