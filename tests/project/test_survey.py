import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.folders import plant
from tests.support.runtime import eventually
from wisp.project import survey
from wisp.project.folder import Folder


def test_callers_that_ask_during_the_first_walk_do_not_each_make_one(tmp_path, monkeypatch):
    plant(tmp_path, {"deep/down/.git/config": ""})
    search, lock, asked, walks = survey._Search(), threading.Lock(), [], []

    class CountingLock:
        def __enter__(self):
            asked.append(None)
            lock.acquire()

        def __exit__(self, *error):
            lock.release()

    def slow_walk(hidden, starts, max_folders, packages, walk=survey._walk):
        walks.append(max_folders)
        eventually(lambda: len(asked) == 8)
        return walk(hidden, starts, max_folders, packages=packages)

    monkeypatch.setattr(survey, "_walk", slow_walk)
    search._lock = CountingLock()
    question = search.paths, Folder(str(tmp_path), ()).hidden(), survey.Sighting(set(), [""], 1)
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(*question)
        eventually(lambda: walks)
        answers = [first, *(pool.submit(*question) for _ in range(7))]
    assert [answer.result() for answer in answers] == [{"deep/down/.git"}] * 8
    assert walks == [None, 1]
