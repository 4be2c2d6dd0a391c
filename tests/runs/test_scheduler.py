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


def test_senders_take_turns_and_no_token_holds_every_slot():
    started = []
    scheduler = Scheduler(2, started.append)
    for item in ("a1", "a2", "a3", "a4"):
        scheduler.enter(item, item, sender="a")
    assert started == ["a1"]
    for item in ("b1", "b2", "c1"):
        scheduler.enter(item, item, sender=item[0])
    for item in started:  # which grows meanwhile
        scheduler.leave(item, item)
    assert started == ["a1", "b1", "a2", "b2", "c1", "a3", "a4"]


def test_children_and_their_paused_parent_go_before_later_arrivals():
    started = []
    scheduler = Scheduler(1, started.append)
    scheduler.enter("first", "parent")
    scheduler.enter("second", "later")
    scheduler.enter("third", "latest")
    scheduler.enter("own", "child", parent="parent")
    scheduler.pause("parent")
    scheduler.leave("own", "child")
    scheduler.resume("parent")
    scheduler.leave("second", "later")
    assert started == ["parent", "child", "later", "parent"]
