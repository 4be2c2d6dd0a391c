"""Wisp beside other agent servers, against an instant model. Usage: compare.py WORK_DIR PEER...

A Run counts only if its answer is the mock's text. CPU and memory cover the server's whole process tree.
Peers take turns in each round, so that they share the machine's noise, and the table gives the medians.
"""

import argparse
import math
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter as now

import harness
from harness import Http, report, server, timed_run, usage
from peers import PEERS

FIGURES = {
    "Runs a second, 32 clients": ("concurrent", "runs_per_s"),
    "CPU per Run, ms": ("sequential", "cpu_ms_per_run"),
    "Median latency, ms": ("sequential", "p50_ms"),
    "Turn 200 of one Session, ms": ("long", "last_turns_ms"),
    "Cold start to first Run, ms": ("cold", "ms"),
    "Idle memory, MiB": ("cold", "idle_rss_mib"),
    "Installed size, MiB": ("cold", "installed_mib"),
}


def cold(start, model, args):
    rows = []
    for _ in range(args.starts):
        with start() as (peer, pid, wall):
            cpu = usage(pid)[0]
            time.sleep(1)
            rows.append((wall, cpu, usage(pid)[1]))
    size = int(subprocess.check_output(["du", "-sk", peer.root]).split()[0]) / 1024
    medians = dict(zip(("ms", "cpu_ms", "idle_rss_mib"), map(median, zip(*rows, strict=True)), strict=True))
    return {**medians, "installed_mib": size, "packages": peer.packages()}


def sequential(start, model, args):
    with start() as (peer, pid, _):
        http, times = Http(peer.port, peer.headers), []
        for _ in range(10):
            timed_run(peer, http)
        calls, cpu, deadline = model()["calls"], usage(pid)[0], now() + args.seconds
        while now() < deadline or len(times) < 100:
            times.append(timed_run(peer, http))
        cpu, last, n = usage(pid)[0] - cpu, model(), len(times)
    return {
        "runs": n,
        "p50_ms": median(times),
        "p99_ms": sorted(times)[math.ceil(0.99 * n) - 1],
        "cpu_ms_per_run": cpu / n,
        "model_calls_per_run": (last.pop("calls") - calls) / n,
        "model_request": last,
    }


def concurrent(start, model, args):
    def client(_):
        http, done = Http(peer.port, peer.headers), 0
        while now() < began + args.seconds:
            timed_run(peer, http)
            done += 1
        return done

    with start() as (peer, pid, _), ThreadPoolExecutor(args.clients) as pool:
        before, began = usage(pid)[0], now()
        n = sum(pool.map(client, range(args.clients)))
        wall, (cpu, rss) = now() - began, usage(pid)
    return {"runs": n, "runs_per_s": n / wall, "cpu_ms_per_run": (cpu - before) / n, "rss_mib": rss}


def long(start, model, args):
    """One session. The last ten turns alternate with first turns of new sessions, to share their noise."""
    with start() as (peer, pid, _):
        http, first, last = Http(peer.port, peer.headers), [], []
        session, cpu = peer.session(http), usage(pid)[0]
        for _ in range(args.turns - 10):
            timed_run(peer, http, session)
        cpu = (usage(pid)[0] - cpu) / (args.turns - 10)
        for _ in range(10):
            first.append(timed_run(peer, http, peer.session(http)))
            last.append(timed_run(peer, http, session))
    return {
        "first_turn_ms": median(first),
        "last_turns_ms": median(last),
        "mean_cpu_ms_per_turn": cpu,
        "messages_sent": model()["messages"],
    }


def print_table(peers, rows):
    ratio = {"wisp", "agents"} <= set(peers)
    print("| |", " | ".join(peers), "|" + " Wisp's lead over agents |" * ratio)
    print("|---" * (1 + len(peers) + ratio) + "|")
    for title, (phase, key) in FIGURES.items():
        if rows[peers[0], phase]:
            values = {peer: median(row[key] for row in rows[peer, phase]) for peer in peers}
            cells = [f"{value:.0f}" if value >= 100 else f"{value:.1f}" for value in values.values()]
            if ratio:
                lead = values["agents"] / values["wisp"]
                cells.append(f"{1 / lead if key == 'runs_per_s' else lead:.1f}×")
            print(f"| {title} |", " | ".join(cells), "|")


def main():
    phases = {phase.__name__: phase for phase in (cold, sequential, concurrent, long)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("peers", nargs="+", choices=PEERS)
    parser.add_argument("--phases", nargs="+", choices=phases, default=list(phases))
    for option, default in {"rounds": 3, "starts": 5, "seconds": 5, "clients": 32, "turns": 200}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    args, rows = parser.parse_args(), defaultdict(list)
    with harness.model() as port:
        for phase in args.phases * args.rounds:
            for name in args.peers:
                start = partial(server, name, args.work, port)
                row = phases[phase](start, lambda: Http(port).call("GET", "/stats"), args)
                report(peer=name, phase=phase, **row)
                rows[name, phase].append(row)
    print_table(args.peers, rows)


if __name__ == "__main__":
    main()
