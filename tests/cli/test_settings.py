import json
import stat
from subprocess import TimeoutExpired

import pytest

from tests.support.command import finish, launch, refused
from wisp.config_file import editing


@pytest.fixture(autouse=True)
def config_file(user):
    user.cli("init", "--port", "0")
    return user.home / "runtime.json"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model", "123", "123"),
        ("toolCallLimit", "123", 123),
        ("bashNetwork", "True", True),
        ("modelParams", '{"max_tokens": 9}', {"max_tokens": 9}),
        ("loginScopes", '["a"]', ["a"]),
        ("$schema", "schema.json", "schema.json"),
    ],
)
def test_a_value_takes_its_keys_type(user, key, text, value):
    before = user.config
    done = user.cli("config", "set", key, text)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "") and user.config == before | {key: value}
    assert json.loads(user.cli("config", "get", key, "--json").stdout) == value
    assert user.cli("config", "unset", key).returncode == 0 and user.config == before


def test_get_gives_the_default_and_names_a_variable_that_beats_the_file(user):
    done = user.cli("config", "get", "logLevel", env={"WISP_LOG_LEVEL": "debug"})
    assert done.stdout == "info\n" and "WISP_LOG_LEVEL" in done.stderr


def test_a_relative_path_starts_at_the_current_folder(user):
    user.cli("config", "set", "skillPaths", '["more"]')
    assert user.config["skillPaths"] == [str(user.project / "more")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["set", "port", "many"], "whole number"),
        (["set", "prot", "1"], "did you mean port?"),
        (["set", "host", "0.0.0.0"], "loopback"),
        (["set", "localModel", "tiny"], "keep one"),
        (["set", "proxyApi", "messages"], "cannot set system"),
        (["set", "agentToken", "SECRET"], "32 characters"),
        (["set", "skillPaths", '["$HOME"]'], "spell it out"),
        (["get", "agentToken=SECRET"], "no ="),
        (["unset", "agentToken"], "required"),
        (["unset", "prot"], "not a setting"),
    ],
)
def test_a_bad_change_is_refused_and_nothing_is_written(user, words, cause):
    user.configure(proxyUrl="http://127.0.0.1:1", modelParams={"system": "x"})
    before = user.config
    refused(done := user.cli("config", *words), 2, cause)
    assert user.config == before and "SECRET" not in done.stderr


def test_several_faults_are_repaired_one_at_a_time(user):
    before = user.config
    user.configure(port="x", prot=1, host="0.0.0.0", wispHome="$HOME")
    refused(user.cli("config", "set", "port", "y"), 2, "whole number")
    done = user.cli("config", "set", "port", "0")
    assert done.returncode == 0 and "prot is not known" in done.stderr and "loopback" in done.stderr
    assert [user.cli("config", "unset", key).returncode for key in ("prot", "host", "wispHome")] == [0] * 3
    assert user.config == before


def test_a_file_that_is_missing_or_not_json_is_left_alone(user, config_file):
    config_file.write_text("{,")
    refused(user.cli("config", "set", "port", "1"), 78, "line 1")
    config_file.unlink()
    refused(user.cli("config", "set", "port", "1"), 1, "wisp init")


def test_no_secret_is_printed(user):
    user.configure(
        agentToken="SECRET" * 6,
        agentTokn="SECRET",
        loginClientSecret="SECRET",
        proxyUrl="https://ann:SECRET@models.example/v1?key=SECRET",
        proxyHeaders={"Helicone-Auth": "SECRET", "x-team": "a"},
        modelParams={"max_tokens": 9, "fallbacks": [{"api_key": "SECRET"}]},
    )
    shown = user.cli("config", "get").stdout
    assert "SECRET" not in shown + user.cli("config", "get", "proxyUrl").stdout
    assert json.loads(shown)["modelParams"]["max_tokens"] == 9 and "models.example/v1" in shown
    refused(user.cli("config", "get", "agentToken"), 1, "never printed")


def test_a_secret_can_come_from_stdin(user):
    (file := user.folder / "secret").write_text("SECRET\n")
    with file.open() as stdin:
        finish(launch(user, "config", "set", "loginClientSecret", "-", stdin=stdin))
    assert user.config["loginClientSecret"] == "SECRET"


def test_a_linked_config_stays_a_link_and_becomes_private(user, config_file):
    config_file.symlink_to(target := config_file.rename(user.folder / "dotfile.json"))
    target.chmod(0o644)
    user.cli("config", "set", "model", "m")
    assert config_file.is_symlink() and user.config["model"] == "m"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_change_waits_for_another_and_keeps_it(user):
    with editing(str(user.home / "runtime.json")) as values:
        values["model"] = "m"
        second = launch(user, "config", "set", "port", "1")
        with pytest.raises(TimeoutExpired):
            second.wait(1.5)
    assert finish(second).returncode == 0 and (user.config["model"], user.config["port"]) == ("m", 1)


def test_it_says_when_a_restart_is_needed_and_keeps_a_running_runtime_in_reach(user, proxy):
    user.configure(proxyUrl=proxy.url)
    user.cli("up")
    assert user.cli("config", "set", "port", "0").stderr == ""
    assert "wisp restart" in user.cli("config", "set", "logLevel", "debug").stderr
    refused(user.cli("config", "set", "wispHome", "elsewhere"), 1, "wisp stop")


def test_the_home_is_not_moved_by_a_config_that_wisp_home_found(user):
    refused(user.cli("config", "set", "wispHome", "x", env={"WISP_HOME": str(user.home)}), 2, "WISP_HOME")
