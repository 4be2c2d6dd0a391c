"""Chooses which files a sandboxed command may read, and which it may write. Everything here blocks."""

import glob
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wisp.config import Config
from wisp.failures import ToolError
from wisp.project import errors, hiding, protected, survey
from wisp.project.folder import Folder
from wisp.project.programs import Programs
from wisp.project.skills import Skill
from wisp.records.rules import ProjectSettings
from wisp.system.paths import has_link_in, is_in, real_path
from wisp.tools.shell import git
from wisp.tools.shell.mounts import HOME, Access, Mounts

_ETC = (
    *("alternatives", "ld.so.cache", "localtime", "timezone", "os-release", "group"),
    *("nsswitch.conf", "protocols", "services", "mime.types", "fonts", "java", "java-*"),
    *("maven/m2.conf", "maven/logging", "maven/toolchains.xml"),  # its settings.xml can hold passwords
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies"),
    *("pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/ca-trust"),
)
_READ_PATH_SIGHTING = survey.Sighting(set(), [""], 20)  # after the first search, only near the top
_ETC_NETWORK = ("resolv.conf", "hosts", "host.conf", "gai.conf")


def add_project(
    mounts: Mounts, folder: Folder, settings: ProjectSettings, sighting: survey.Sighting | None = None
) -> None:
    root = Path(folder.root)
    mounts.own = [root]
    # Fail if these cannot be read. The protected paths in them would be missed, and a command could
    # reach those after a chmod.
    os.scandir(root).close()
    for name in (".git/config", *folder.skill_paths):
        if (root / name).is_relative_to(root):
            _check_reachable(root / name)
    repository = settings.bash_repository
    if repository and os.path.isdir(repository) and not Path(repository).is_relative_to(root):
        if is_in(Path(repository), map(real_path, folder.wisp_paths)):
            raise ToolError("The shell cannot run, because the Project's bashRepository is in Wisp's home.")
        _check_reachable(Path(repository, "config"))
        mounts.own.append(Path(repository))
    mounts.access |= dict.fromkeys(mounts.own, Access.READ if settings.bash_read_only else Access.WRITE)
    mounts.protect(protected.unreadable(folder), Access.NONE)
    hidden = folder.hidden()
    if hiding.is_wisp_home(folder.root):
        mounts.protect([folder.root], Access.NONE)
    found = survey.take(hidden, sighting)
    mounts.secrets = _mask(mounts, root, git.not_committed(root, found.secrets))
    read_only = set(protected.read_only(folder, found.git_entries, repository))
    present = set(filter(os.path.lexists, read_only))
    mounts.protect([*present], Access.READ)
    mounts.guard_absent([*read_only - present])
    if (programs := Programs(folder.root, folder.programs)).imports_from_top:
        mounts.guard_new(programs.modules_at_top, errors.CONNECTORS_CODE)
        # This is repaired first, so that a folder which has only gained an `__init__.py` can stay.
        mounts.guard_new(programs.init_files, errors.CONNECTORS_CODE)
    for name in present:
        cleaned = hiding.git_config_without_credentials(name)
        if cleaned is not None and (name in hidden or not Path(name).is_relative_to(root)):
            mounts.stand_in(Path(name), cleaned)


def add_extras(mounts: Mounts, config: Config, settings: ProjectSettings, skills: Sequence[Skill]) -> None:
    """Parts of /etc, `bashReadPaths` and skills, less the secrets among them. Follows `add_project`."""
    for pattern in (*_ETC, *(_ETC_NETWORK if settings.bash_network else ())):
        for name in glob.glob(f"/etc/{pattern}"):
            mounts.expose(Path(name))
    mounts.add_file("/etc/passwd", _passwd())
    _hide_secrets(mounts, config)
    secrets = [real_path(config.wisp_home), real_path(config.file)]
    folders = [skill.folder for skill in skills if not has_link_in(Path(skill.path), mounts.own)]
    granted = []
    for path in sorted(map(Path, (*settings.bash_read_paths, *folders)), key=real_path):
        real = real_path(path)
        secret = real in secrets or (is_in(real, secrets) and str(real) not in folders)
        # A command could point a symlink in the Project anywhere, and so choose what the next one reads.
        if has_link_in(path, mounts.own) or secret or undoes_sandbox(real) or not os.path.exists(real):
            continue
        granted.append(path)
        if mounts.expose(path):
            private = protected.unreadable(Folder(str(real), ()))
            mounts.protect([name for name in private if Path(name) not in mounts.access], Access.NONE)
            _hide_secrets(mounts, config)
            _mask_in_read_path(mounts, real)
    mounts.link_from_home(granted)


def _mask_in_read_path(mounts: Mounts, real: Path) -> None:
    found = survey.take(Folder(str(real), ()).hidden(), _READ_PATH_SIGHTING)
    paths = (real / path for path in (*found.secrets, *(f"{entry}/config" for entry in found.git_entries)))
    wanted = [
        str(path.relative_to(real))
        for path in paths
        if not (is_in(path, mounts.own) or path in mounts.access)
        and (path.name != "config" or hiding.git_config_without_credentials(str(path)) is not None)
    ]
    _mask(mounts, real, wanted)


def _mask(mounts: Mounts, root: Path, secrets: Sequence[str]) -> list[str]:
    """Gives those that it masked. A repository's config is replaced instead, since git must read it."""
    masked = []
    for secret in secrets:
        real = real_path(root / secret)
        if (cleaned := hiding.git_config_without_credentials(str(real))) is not None:
            mounts.stand_in(real, cleaned)
        # A link to a folder or a program could have been made by a command, to close those to the next.
        elif real == root / secret or (real.is_relative_to(root) and real.is_file()):
            mounts.protect([str(real)], Access.NONE)
            masked.append(secret)
    return masked


def _hide_secrets(mounts: Mounts, config: Config) -> None:
    """Hide the home, and the whole folder of the config, which is saved by renaming."""
    for name in (config.wisp_home, config.file):
        _check_reachable(Path(name))
    mounts.protect([config.wisp_home, str(real_path(config.wisp_home))], Access.NONE)
    mounts.guard_links([config.file])
    for folder in {real_path(Path(config.file).parent), real_path(config.file).parent}:
        if mounts.access_to(folder) not in (Access.READ, Access.WRITE):
            continue
        # The folder of a Project cannot be hidden: git would take its files for deleted.
        if is_in(folder, mounts.own) or folder in mounts.access or not folder.is_dir():
            raise ToolError(
                f"The shell cannot run, because it would see the folder of Wisp's config, {folder}. The "
                "owner must move that file into Wisp's home, or out of the Project and its read paths."
            )
        mounts.protect([str(folder)], Access.NONE)


def _passwd() -> str:
    """With the sandbox's HOME as the user's, since Java and ssh look here and not at the variable."""
    assert sys.platform == "linux"
    text = os.fsdecode(hiding.read_small(str(real_path("/etc/passwd"))))
    return re.sub(rf"(?m)^((?:[^:\n]*:){{2}}{os.getuid()}:(?:[^:\n]*:){{2}})[^:\n]*", rf"\1{HOME}", text)


def undoes_sandbox(real: Path) -> bool:
    return real in (Path("/"), Path("/dev")) or real.is_relative_to("/proc")


def _check_reachable(path: Path) -> None:
    """Raise an OSError if a folder above `path` cannot be entered."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.lstat()
