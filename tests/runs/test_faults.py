"""A scripted day is stopped at each of its syncs, in each of five ways. Every commit is one such sync.

FAULT_POINTS=all tries every point, and FAULT_POINTS=3,14 those two. FAULT_POINTS=undo tries those of the
step with that name. Otherwise FAULT_SEED picks a sample.
"""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

import pytest

from tests.conftest import assert_no_crash
from tests.support.counterparts import need
from tests.support.day import Day, Failed
from tests.support.disk import ERROR, OK, THEN_FULL, Disk
from tests.support.hub import Hub
from tests.support.proxy import Proxy
from tests.support.receiver import Receiver
from tests.support.runtime import environment

POINTS = os.environ.get("FAULT_POINTS")
SEED = int(os.environ.get("FAULT_SEED", "1"))
SAMPLE = 2  # points for each day and way


@pytest.fixture(scope="module", params=[1, None], ids=["format_1", "first_day"])
def day(request, tmp_path_factory):
    """A Day that has been lived once. `points` has each sync's path, and the Moment just before it."""
    proxy = Proxy()
    with Receiver() as receiver, Day(tmp_path_factory.mktemp("day"), proxy, receiver, request.param) as day:

        def record(path):
            time.sleep(0.01)  # for an answer that does not wait for this sync to reach its caller
            day.points.append((path, day.now()))
            return OK

        day.go_to(day.dawn)
        day.points, day.disk.on_sync = [], record
        for step in day.steps:
            day.take(step)
        day.points.append((None, day.now()))
        yield day
    proxy.close()
    assert not proxy.refusals


def cut_power(day, moment, rng=None):
    day.go_to(moment._replace(image=moment.image.after_power_cut(rng)))


def power_cut(day, point):
    """All that was not synced is lost."""
    cut_power(day, day.points[point][1])


def torn_power_cut(day, point):
    """Some of it is."""
    cut_power(day, day.points[point][1], random.Random(f"{SEED} {point}"))


def kill(day, point):
    """The next Runtime reads what the killed one had yet to sync, and tells callers. Then the power goes."""
    path, moment = day.points[point]
    day.go_to(moment)
    day.restart()
    if path and path.is_dir():  # the loss of a name shows once more has been stored under it
        day.finish()
    cut_power(day, day.now())


def full_disk(day, point):
    """Writes fail from this sync on, until a step fails and the Runtime is killed."""
    with suppress(Failed):
        live_with_fault(day, point, THEN_FULL)
        for step in day.remaining():
            day.take(step)
    day.wisp.kill()
    day.go_to(day.now())


def failed_sync(day, point):
    """This sync alone fails. The caller repeats its step, with no restart, and then the power goes."""
    try:
        live_with_fault(day, point, ERROR)
    except Failed:
        day.take(day.remaining()[0])
    if day.wisp.process.poll() is None:
        day.check_nothing_is_lost()
    # A file tool that has put its file in place reports success, even if the folder then cannot be synced.
    path, moment = day.points[point]
    if path.is_relative_to(day.project) and path.is_dir() and "use_tools" not in moment.world.done:
        for folder in (path, *path.parents[: len(path.relative_to(day.project).parts)]):
            day.disk.sync(folder)
    cut_power(day, day.now())


def live_with_fault(day, point, fault):
    """From the start to the end of the step that the fault falls in."""
    synced = []

    def on_sync(path):
        synced.append(path)
        day.is_full = fault == THEN_FULL and len(synced) > point
        return fault if len(synced) == point + 1 else OK

    day.go_to(day.dawn)
    day.disk.on_sync = on_sync
    try:
        for step in day.steps:
            if len(synced) <= point:
                day.take(step)
    finally:
        assert len(synced) > point, "this day has fewer syncs than the recorded one"


@pytest.mark.timeout(3600 if POINTS else 120)
@pytest.mark.parametrize("way", [power_cut, torn_power_cut, kill, full_disk, failed_sync])
def test_every_promise_holds_wherever_the_day_is_stopped(day, way):
    points = range(len(day.points) - (way in (full_disk, failed_sync)))  # the last comes after every sync
    if not POINTS:
        points = random.Random(f"{SEED} {way.__name__}").sample(points, SAMPLE)
        points += [len(day.points) - 1] * (way is power_cut)  # which most missing syncs fail
    elif POINTS != "all":
        steps = [step.__name__ for step in day.steps] + [None]
        named = {*POINTS.split(",")}
        points = [each for each in points if named & {str(each), steps[len(day.points[each][1].world.done)]}]
    for point in points:
        path, moment = day.points[point]
        try:
            day.wisp.clear_log()
            day.disk.on_sync = lambda _: OK
            way(day, point)
            day.disk.on_sync = lambda _: OK
            day.restart()
            day.finish()
            assert_no_crash(day.wisp.log)
        except Exception as error:
            error.add_note(f"FAULT_POINTS={point}: the sync of {path}, after {moment.world.done[-1:]}")
            raise
    print(f"{len(points)} points")


def test_a_power_cut_leaves_all_of_a_downloaded_model_or_none(tmp_path):
    need(find_spec("huggingface_hub"), "install the extra `local`")
    parts = {f"m-Q8_0-0000{part}-of-00002.gguf": b"GGUF part %d" % part for part in (1, 2)}
    (models := tmp_path / "cache/wisp/models").mkdir(parents=True)
    with Hub() as hub, Disk(models, tmp_path) as disk:
        hub.repos["someone/m"] = parts
        settings = {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1", "XDG_CACHE_HOME": tmp_path / "cache"}
        subprocess.run(
            [sys.executable, "-m", "wisp.proxy.local.weights"],
            input=json.dumps({"name": "someone/m:Q8_0"}).encode(),
            env=environment(**disk.env, **settings),
            check=True,
        )
        disk.sync(models)  # the worst case: the rename has reached the disk, and nothing else unless synced
        disk.restore(disk.image().after_power_cut())
    assert {file.name: file.read_bytes() for file in models.glob("*/*")} == parts
