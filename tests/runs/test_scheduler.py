import random

from wisp.runs.scheduler import Scheduler


def test_the_earliest_arrival_that_is_first_in_its_lane_gets_each_free_slot():
    rng, started, present, running = random.Random(0), [], {}, set()
    scheduler = Scheduler(3, started.append)
    for item in range(5000):
        if present and rng.random() < len(present) / 20:
            running.discard(leaving := rng.choice(list(present)))
            scheduler.leave(present.pop(leaving), leaving)
        else:
            present[item] = rng.choice("abcdef")
            scheduler.enter(present[item], item)
        firsts = {min(each for each in present if present[each] == lane) for lane in present.values()}
        assert started == sorted(firsts - running)[: 3 - len(running)]
        running.update(started)
        started.clear()
        assert scheduler.running == running
