"""Asks the owner's own pip and npm where they fetch from.

The agent can write the Project, so no program or setting from it has a say: not an activated `.venv`, nor an
`.npmrc`. What the programs answer may hold a login, which is dropped as it is read.
"""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from wisp.records.hosts import Host
from wisp.system.paths import has_link_in, is_in, real_path

_SECONDS = 20
_MAX_FILE_HOSTS = 3
_PIP_SECTIONS = ("global", "install", ":env:")  # each overrides those before it


class Registries:
    """`own` are the folders that the agent can write."""

    def __init__(self, own: list[Path]) -> None:
        self.hosts: dict[str, str] = {}  # and the program that fetches from each
        self.variables: dict[str, str] = {}  # that make the shell's pip and npm do the same
        self.certificates: list[str] = []  # files of the authorities that they trust
        self.notes: list[str] = []
        self._own = own
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not any(self._is_agents(part) for part in value.split(os.pathsep) if os.path.isabs(part))
        }
        folders = [path for path in os.get_exec_path() if os.path.isabs(path) and not self._is_agents(path)]
        self._env |= {"PATH": os.pathsep.join(folders), "COLUMNS": "10000"}  # or pip's help would wrap a URL

    def ask_pip(self) -> None:
        pip = self._find("pip") or self._find("pip3")
        listed = self._ask(pip, "config", "list")
        settings = {
            name: value.replace("\\n", " ")
            for section in _PIP_SECTIONS
            for name, value in re.findall(rf"(?m)^{section}\.([\w-]+)='(.*)'$", listed)
        }
        if "index-url" not in settings:
            default = re.search(r"--index-url.*?\(default (\S+)\)", self._ask(pip, "install", "--help"), re.S)
            settings["index-url"] = default[1] if default else ""
        if not self._add("pip", "PIP_INDEX_URL", settings["index-url"]):
            self.notes.append("No pip outside the Project named an index, so none was added.")
            return
        self._add("pip", "PIP_EXTRA_INDEX_URL", settings.get("extra-index-url", ""))
        if trusted := [name for name in settings.get("trusted-host", "").split() if "@" not in name]:
            self.variables["PIP_TRUSTED_HOST"] = " ".join(trusted)
        self._add_certificates("PIP_CERT", settings.get("cert") or self._env.get("REQUESTS_CA_BUNDLE"))
        self._add_file_hosts(pip)

    def _add_file_hosts(self, pip: str | None) -> None:
        """An index may keep its files on another host, which its page for any package shows."""
        options = ("-vv", "--no-input", "--retries=0", "--timeout=5", "--disable-pip-version-check")
        links = re.findall(r"Found link (https?://\S+)", self._ask(pip, "index", "versions", "pip", *options))
        hosts = dict.fromkeys(filter(None, map(_host_of, links)))
        for host in [*hosts][:_MAX_FILE_HOSTS]:
            self.hosts.setdefault(host, "pip's files")

    def ask_npm(self) -> None:
        settings = {}
        with suppress(ValueError):
            settings = json.loads(self._ask(self._find("npm"), "config", "list", "--json"))
        for name, url in settings.items():
            if re.fullmatch(r"(@[a-z0-9._-]+:)?registry", name):
                self._add("npm", f"npm_config_{name}", str(url))
        if "npm_config_registry" not in self.variables:
            self.notes.append("No npm outside the Project named a registry, so none was added.")
            return
        authorities = settings.get("cafile") or self._env.get("NODE_EXTRA_CA_CERTS")
        self._add_certificates("NODE_EXTRA_CA_CERTS", authorities)

    def _add(self, program: str, variable: str, urls: str) -> bool:
        bare = []
        for url in urls.split():
            if host := _host_of(url):
                parts = urlsplit(url)
                bare.append(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
                self.hosts.setdefault(host, program)
                if "@" in parts.netloc:
                    self.notes.append(f"Your {program} logs in to {host}. The shell is not given that login.")
        if bare:
            self.variables[variable] = " ".join(bare)
        return bool(bare)

    def _add_certificates(self, variable: str, path: str | None) -> None:
        if not path or not os.path.isabs(path := os.path.expanduser(path)) or self._is_agents(path):
            return
        with suppress(OSError):
            if b"PRIVATE KEY" not in Path(path).read_bytes():
                self.variables[variable] = path
                self.certificates.append(path)

    def _find(self, name: str) -> str | None:
        program = shutil.which(name, path=self._env["PATH"])
        return program if program and not self._is_agents(program) else None

    def _ask(self, program: str | None, *arguments: str) -> str:
        """Its output, or nothing if it fails to give any."""
        if program:
            with suppress(OSError, subprocess.TimeoutExpired):
                return subprocess.run(
                    [program, *arguments],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    cwd="/",
                    env=self._env,
                    timeout=_SECONDS,
                ).stdout.decode(errors="replace")
        return ""

    def _is_agents(self, path: str) -> bool:
        return is_in(real_path(path), self._own) or has_link_in(Path(path), self._own)


def _host_of(url: str) -> str | None:
    with suppress(ValueError):
        parts = urlsplit(url)
        # With a bare `/` in a password, the login would be taken for the host and the path.
        is_garbled = ":" in parts.netloc and "@" not in parts.netloc and re.search(r"[^/]@", parts.path)
        if parts.scheme in ("http", "https") and not is_garbled:
            host = Host.parse(parts.netloc.rpartition("@")[2])
            return None if host.is_wildcard else str(host)
    return None
