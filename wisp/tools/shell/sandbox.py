"""Finding a working bubblewrap, and building its command line. The functions here block."""

import os
import shutil
import socket
import subprocess
import threading
from contextlib import closing
from pathlib import Path

from wisp.config import Config
from wisp.failures import ToolError, WispError
from wisp.system.paths import NO_SHELL, SYSTEM_BIN, real_path
from wisp.tools.shell import git, layout, scratch
from wisp.tools.shell.mounts import Access, Mounts
from wisp.tools.tool import Workspace

# Files that Wisp makes for the sandbox.
GIT_CONFIG = "/.sandbox/gitconfig"
GIT_EXCLUDES = "/.sandbox/gitignore"
BIN = "/.sandbox/bin"

_ISOLATION_OPTIONS = (
    *("--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
    # In a user namespace of its own, a command could undo the mounts that protect a path.
    "--disable-userns",
    *("--proc", "/proc", "--dev", "/dev"),
    *("--size", str(scratch.MAX_BYTES), "--tmpfs", "/dev/shm"),
)
# /proc is read-only because root can write the kernel's settings there even without capabilities.
_READ_ONLY_OPTIONS = ("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/")

_INSTALL_ADVICE = (
    "Install bubblewrap, which needs Linux: `apt install bubblewrap` or `dnf install bubblewrap`. "
    "It must know --disable-userns and --bind-fd, as 0.10 and later do."
)
_UPGRADE_ADVICE = (
    "It is too old, as the one in Ubuntu 22.04 and RHEL 9 is: build bubblewrap 0.10 or later, and install it "
    "in /usr/local/bin."
)
_NAMESPACE_ADVICE = (
    "It needs user namespaces. On Ubuntu 24.04 and later AppArmor restricts them: load the profile "
    "bwrap-userns-restrict, as docs/shell.md shows. Elsewhere check `sysctl user.max_user_namespaces`, a "
    "service's RestrictNamespaces, and a container's seccomp and AppArmor profiles."
)


def probe(config: Config) -> str:
    """The path of a bwrap that has just built a sandbox. A WispError says why there is none."""
    if NO_SHELL:
        raise WispError(NO_SHELL)
    for path in config.bash_read_paths:
        if layout.undoes_sandbox(real_path(path)):
            problem = f"bashReadPaths holds {path}, which would undo the sandbox"
            raise WispError(f"{problem}: name smaller folders.")
    folders = (folder for folder in os.get_exec_path() if os.path.normpath(folder) in SYSTEM_BIN)
    bwrap = shutil.which("bwrap", path=os.pathsep.join(folders))
    if not bwrap:
        raise WispError(f"There is no bwrap on PATH in a system folder, such as /usr/bin. {_INSTALL_ADVICE}")
    try:
        with closing(Mounts()) as mounts:
            trial = subprocess.run(
                [*_command(bwrap, config.bash_network, mounts.arguments()), "bash", "-c", ""],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={"PATH": os.pathsep.join(SYSTEM_BIN)},
                cwd="/",
                pass_fds=mounts.descriptors,
                timeout=5,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise WispError(f"{bwrap} could not be run ({type(error).__name__}). {_INSTALL_ADVICE}") from None
    if trial.returncode:
        stderr = " ".join(trial.stderr.decode(errors="replace").split())[:300]
        advice = _UPGRADE_ADVICE if "Unknown option" in stderr else _NAMESPACE_ADVICE
        raise WispError(f"{bwrap} could not build a sandbox ({stderr or trial.returncode}). {advice}")
    return bwrap


class Sandbox:
    """One command's sandbox. A cancel may abandon `prepare`, so `close` waits for it, or forestalls it."""

    def __init__(self, bwrap: str, config: Config) -> None:
        self.mounts = Mounts()
        self._bwrap = bwrap
        self._config = config
        self._lock = threading.Lock()
        self._closed = False

    def prepare(self, workspace: Workspace) -> list[str]:
        """The argv prefix that confines a command to a Project."""
        with self._lock:
            if self._closed:
                raise ToolError("The command was cancelled.")
            return _confine(workspace, self._bwrap, self._config, self.mounts)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.mounts.close()


def _confine(workspace: Workspace, bwrap: str, config: Config, mounts: Mounts) -> list[str]:
    project, settings = workspace.project, workspace.settings
    root = project.folder.root
    if any(Path(path).resolve().is_relative_to(root) for path in SYSTEM_BIN):
        raise ToolError("The shell cannot be confined to a Project that contains the system's programs.")
    layout.add_project(mounts, project.folder.for_batch(), settings, workspace.sighting)
    workspace.masked = mounts.secrets
    outside = [skill for skill in project.skills if os.path.isabs(skill.folder) and skill.has_files(root)]
    layout.add_extras(mounts, config, settings, outside)
    if not settings.bash_network:
        mounts.add_file("/etc/hosts", f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n")
    _add_git(mounts, Path(root), settings.bash_repository)
    return _command(bwrap, settings.bash_network, [*mounts.arguments(workspace.scratch), "--chdir", root])


def _add_git(mounts: Mounts, root: Path, repository: str | None) -> None:
    subfolders = _add_work_tree(mounts, root, Path(repository)) if repository else {}
    masks = {tree.top: names for tree, names in git.by_work_tree(mounts.masks).items()}
    if mounts.secrets:  # for a repository that the command makes
        masks.setdefault(root, mounts.secrets)
    config = git.identity(str(root))
    if masks or subfolders:
        config += f"[core]\nexcludesFile = {GIT_EXCLUDES}\n" if masks else ""
        mounts.add_file(GIT_EXCLUDES, git.excludes(masks))
        mounts.add_file(f"{BIN}/git", git.wrapper(masks, subfolders, GIT_EXCLUDES))
    mounts.add_file(GIT_CONFIG, config)


def _add_work_tree(mounts: Mounts, root: Path, repository: Path) -> dict[Path, str]:
    """If the Project is a subfolder, gives its path by the top of its work tree."""
    tree = git.find_work_tree(root)
    git_dir = real_path(tree.git_dir) if tree and tree.is_genuine() else None
    # The other work trees cannot be seen, so `git worktree prune` and `git gc` would take them for deleted.
    mounts.protect([str(other) for other in repository.glob("worktrees/*") if other != git_dir], Access.READ)
    if tree and git_dir and git_dir.is_relative_to(repository) and tree.top != root:
        mounts.add_file(tree.top / ".git", f"gitdir: {git_dir}\n")
        return {tree.top: str(root.relative_to(tree.top))}
    return {}


def _command(bwrap: str, network: bool, options: list[str]) -> list[str]:
    return [
        bwrap,
        *_ISOLATION_OPTIONS,
        *(["--share-net"] if network else []),
        *options,
        *_READ_ONLY_OPTIONS,
        "--",
    ]
