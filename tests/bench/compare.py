"""Wisp beside other agent servers, against an instant model. Usage: compare.py WORK_DIR wisp PEER...

A Run counts only if its answer is the mock's text. CPU and memory cover the server's whole process tree.

A virtual machine's speed can halve from one second to the next. So the servers take short turns, in many
rounds, and a lead is the median of the ratios within each round.
"""

import argparse
import os
import signal
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter as now

import harness
import mock_model
from harness import Http, report, server, timed_run, usage
from peers import PEERS

FIGURES = {
    "runs_per_s": "Plain Runs a second, 32 clients",
    "cpu_ms": "Plain Run, CPU, ms",
    "latency_ms": "Plain Run, latency, ms",
    "work_cpu_ms": "Working Run, CPU, ms",
    "work_latency_ms": "Working Run, latency, ms",
    "late_turn_ms": "Turn 200 of one Session, ms",
    "start_ms": "Cold start to first Run, ms",
    "idle_mib": "Idle memory, MiB",
    "installed_mib": "Installed size, MiB",
}
CLIENTS, LATE_TURN, WARM_UP = 32, 200, 40


class Resident:
    """A server that lives through all the rounds, and is stopped while the others take their turns."""

    def __init__(self, peer, pid, model_port, seconds):
        self.peer, self.pid, self.model_port, self.seconds = peer, pid, model_port, seconds
        (peer.state / "project/notes.txt").write_text(mock_model.NOTE * mock_model.NOTE_LINES)
        self.session = peer.session(self.connect())

    def warm_up(self, rounds):
        http = self.connect()
        for _ in range(LATE_TURN - rounds // 2 - 1):  # each round adds a turn
            timed_run(self.peer, http, self.session)
        for _ in range(WARM_UP if self.peer.has_tools else 0):
            self.timed_work(http)
        os.killpg(self.pid, signal.SIGSTOP)

    def connect(self):
        return Http(self.peer.port, self.peer.headers)

    @contextmanager
    def awake(self):
        os.killpg(self.pid, signal.SIGCONT)
        time.sleep(0.05)  # for the timers that came due meanwhile
        yield
        os.killpg(self.pid, signal.SIGSTOP)

    def sequential(self):
        http, times = self.connect(), []
        for _ in range(3):
            timed_run(self.peer, http)
        calls, cpu, deadline = self.model_stats()["calls"], usage(self.pid)[0], now() + self.seconds
        while now() < deadline:
            times.append(timed_run(self.peer, http))
        cpu, calls = usage(self.pid)[0] - cpu, self.model_stats()["calls"] - calls
        timed_run(self.peer, http)  # so that the late turn follows a Run, as the others did
        return {
            "cpu_ms": cpu / len(times),
            "latency_ms": median(times),
            "model_calls_per_run": calls / len(times),
            "late_turn_ms": timed_run(self.peer, http, self.session),
            "late_turn_messages": self.model_stats()["messages"],
        }

    def timed_work(self, http):
        began, text = now(), self.peer.work(http, mock_model.WORK)
        if text.split() != "".join(mock_model.WORDS).split():
            raise RuntimeError(f"unexpected answer: {text!r:.60}")
        return 1000 * (now() - began)

    def working(self):
        """Three tool calls, and then an answer in 400 pieces."""
        if not self.peer.has_tools:
            return {}
        self.timed_work(http := self.connect())
        times, cpu, deadline = [], usage(self.pid)[0], now() + self.seconds
        while now() < deadline:
            times.append(self.timed_work(http))
        return {"work_cpu_ms": (usage(self.pid)[0] - cpu) / len(times), "work_latency_ms": median(times)}

    def concurrent(self):
        def client(_):
            http, done = self.connect(), 0
            while now() < began + 2 * self.seconds:
                timed_run(self.peer, http)
                done += 1
            return done

        with ThreadPoolExecutor(CLIENTS) as pool:
            began = now()
            return {"runs_per_s": sum(pool.map(client, range(CLIENTS))) / (now() - began)}

    def model_stats(self):
        return Http(self.model_port).call("GET", "/stats")


def cold(args, port):
    for name in args.peers * args.rounds:
        with server(name, args.work, port) as (peer, pid, took):
            time.sleep(1)
            size = int(subprocess.check_output(["du", "-sk", peer.root]).split()[0]) / 1024
            row = {"start_ms": took, "idle_mib": usage(pid)[1], "installed_mib": size}
        yield name, row | {"packages": peer.packages()}


def warm(args, port, measures=(Resident.sequential, Resident.concurrent)):
    with ExitStack() as servers:
        residents = {}
        for name in args.peers:
            peer, pid, _ = servers.enter_context(server(name, args.work, port))
            residents[name] = Resident(peer, pid, port, args.seconds)
            residents[name].warm_up(args.rounds)
        for measure in measures * args.rounds:
            for name, resident in residents.items():
                with resident.awake():
                    row = measure(resident)
                yield name, row


def working(args, port):
    return warm(args, port, [Resident.working])


def lead(key, ours, theirs):
    """The median ratio, and the middle half of the ratios."""
    if not (ours and theirs):
        return ""
    ratios = [a / b if key == "runs_per_s" else b / a for a, b in zip(ours, theirs, strict=True)]
    low, middle, high = quantiles(ratios)
    return f"{middle:.2f}× ({low:.2f} to {high:.2f})"


def print_table(peers, samples):
    """The figures of each server, and the first one's lead over each of the others."""
    ours, *rivals = peers
    print("| |", " | ".join([*peers, *(f"Lead over {theirs}" for theirs in rivals)]), "|")
    print("|---" * (1 + len(peers) + len(rivals)) + "|")
    for key, title in FIGURES.items():
        if any(values := [samples[peer, key] and median(samples[peer, key]) for peer in peers]):
            cells = [f"{value:.{int(value < 100)}f}" if value else "" for value in values]
            cells += [lead(key, samples[ours, key], samples[theirs, key]) for theirs in rivals]
            print(f"| {title} |", " | ".join(cells), "|")


def main():
    phases = {phase.__name__: phase for phase in (cold, warm, working)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("peers", nargs="+", choices=PEERS)
    parser.add_argument("--phases", nargs="+", choices=phases, default=list(phases))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.7, help="of one client's turn; 32 get twice that")
    args, samples = parser.parse_args(), defaultdict(list)
    if args.rounds < 2:
        parser.error("a lead needs at least 2 rounds")
    with harness.model() as port:
        for phase in args.phases:
            for name, row in phases[phase](args, port):
                report(peer=name, **row)
                for key, value in row.items():
                    samples[name, key].append(value)
    print_table(args.peers, samples)


if __name__ == "__main__":
    main()
