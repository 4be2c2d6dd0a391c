import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.folders import plant
from tests.support.runtime import eventually
from wisp.project import protected


def test_callers_that_ask_during_the_first_walk_do_not_each_make_one(tmp_path, monkeypatch):
    plant(tmp_path, {"deep/down/.git/config": ""})
    search, lock, asked, walks = protected._GitSearch(str(tmp_path)), threading.Lock(), [], []

    class CountingLock:
        def __enter__(self):
            asked.append(None)
            lock.acquire()

        def __exit__(self, *error):
            lock.release()

    def slow_walk(max_folders, walk=search._walk):
        walks.append(max_folders)
        eventually(lambda: len(asked) == 8)
        return walk(max_folders)

    monkeypatch.setattr(protected, "MAX_FOLDERS_SEARCHED_FOR_GIT", 1)
    search._lock, search._walk = CountingLock(), slow_walk
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(search.entries)
        eventually(lambda: walks)
        answers = [first, *(pool.submit(search.entries) for _ in range(7))]
    assert [answer.result() for answer in answers] == [{"deep/down/.git"}] * 8
    assert walks == [None, 1]
