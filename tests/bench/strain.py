"""Wisp alone, under age, long use, many connections and large inputs. Usage: strain.py WORK_DIR [PHASE...]"""

import argparse
import hashlib
import json
import os
import resource
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter as now

import harness
import mock_model
from aging import age, backlog, backup, ledger, parked
from harness import Http, milliseconds, report, server, status_field, timed_run, usage
from record import record
from tools import tools

MB = 10**6
ROOMY = {"WISP_CONTEXT_WINDOW_TOKENS": str(10**8), "WISP_MAX_TOOL_RESULT_CHARS": str(10**8)}


def endurance(start, _):
    def client(_):
        http = Http(peer.port, peer.headers)
        for _ in range(125):
            path = f"/v1/sessions/{peer.session(http)}/runs"
            for turn in range(5):
                outcome = http.post(path, {"input": "!read data", "idempotencyKey": f"{path}{turn}"})
                assert outcome["toolCalls"][0]["ok"] and outcome["output"]["text"] == mock_model.TEXT

    with start() as (peer, pid, _), ThreadPoolExecutor(8) as pool:
        (peer.state / "project/data").write_text("a line of data\n" * 20)
        for runs in range(5000, 50_001, 5000):
            list(pool.map(client, range(8)))
            children = sum(
                len(task.read_text().split()) for task in Path(f"/proc/{pid}/task").glob("*/children")
            )
            descriptors, threads = len(os.listdir(f"/proc/{pid}/fd")), status_field(pid, "Threads")
            report(
                phase="endurance",
                runs=runs,
                rss_mib=usage(pid)[1],
                descriptors=descriptors,
                threads=threads,
                children=children,
            )


def hold(peer, session):
    """Send a Run's request, and return the connection that waits for its outcome."""
    http = Http(peer.port)
    http.conn.request("POST", f"/v1/sessions/{session}/runs", b'{"input": "Say hello."}', peer.headers)
    return http.conn


def load(start, _):
    with start() as (peer, pid, _), ThreadPoolExecutor(1) as pool:
        http, health = Http(peer.port, peer.headers), []
        sessions = [peer.session(http) for _ in range(1000)]
        os.kill(pid, signal.SIGSTOP)  # so that all arrive in the same instant
        held = [hold(peer, session) for session in sessions]
        os.kill(pid, signal.SIGCONT)
        answers = pool.submit(lambda: [json.load(each.getresponse())["output"]["text"] for each in held])
        while not answers.done():
            health.append(milliseconds(partial(http.call, "GET", "/v1/health")))
            time.sleep(0.002)
        health.sort()
        completed, p99 = answers.result().count(mock_model.TEXT), health[int(0.99 * len(health))]
        report(
            phase="load",
            held=1000,
            completed=completed,
            probes=len(health),
            health_p99_ms=p99,
            health_max_ms=health[-1],
        )
    with start(wrapper=["prlimit", "--nofile=64"]) as (peer, _, _), ExitStack() as flood:
        for _ in range(200):
            flood.enter_context(socket.create_connection(("127.0.0.1", int(peer.port))))
        report(
            phase="load",
            descriptors=64,
            connections=200,
            next_run_ms=timed_run(peer, Http(peer.port, peer.headers)),
        )


def size(start, _):
    def measure(kind, length):
        with start(**ROOMY) as (peer, pid, _):
            (peer.state / "project/data").write_text("word " * 8000)  # 40 KB, which fits one read
            text = {
                "message": "word " * (length // 5),
                "results": f"!read data*{length // 40_000}",
                "answer": f"!say {length}",
            }[kind]
            http, before = Http(peer.port, peer.headers), status_field(pid, "VmHWM")
            took = milliseconds(partial(peer.run, http, session := peer.session(http), text))
            peak = (status_field(pid, "VmHWM") - before) / 1024
            stored = http.call("GET", f"/v1/sessions/{session}/history?limit=500")["messages"]
            assert sum(len(message["text"]) for message in stored) >= 0.99 * length
            return took, peak

    for kind in ("message", "results", "answer"):
        for length in (MB, 10 * MB):
            times, peaks = zip(*(measure(kind, length) for _ in range(3)), strict=True)
            report(phase="size", kind=kind, mb=length // MB, ms=median(times), more_peak_mib=median(peaks))


def stalls(start, _):
    """The longest that health waits while one Run does something large, and that Run's peak of memory."""

    def file(data):
        return [{"type": "file", "file": {"filename": "a", "file_data": data}}]

    for name, given in {
        "300 reads of 115 KB": "!read data*300",
        "100,000 calls": "!read missing*100000",
        "30 MB from a third party": [
            {"type": "text", "text": "<a> [b]: " * 3_300_000, "author": "third_party"}
        ],
        "30 MB data: URL": file("data:," + "%FF" * 10 * MB),
        "30 MB base64 with spaces": file("/ " * 15 * MB),
    }.items():
        with start(**ROOMY) as (peer, pid, _), ThreadPoolExecutor(1) as pool:
            (peer.state / "project/data").write_text("if a[0] < b: print('<p>')\n" * 4400)
            http, probe, health = Http(peer.port, peer.headers), Http(peer.port), []
            path, body = f"/v1/sessions/{peer.session(http)}/runs", json.dumps({"input": given}).encode()
            outcome = pool.submit(http.call, "POST", path, body)
            while not outcome.done():
                health.append(milliseconds(partial(probe.call, "GET", "/v1/health")))
                time.sleep(0.002)
            status, peak = outcome.result()["status"], status_field(pid, "VmHWM") / 1024
            report(phase="stalls", input=name, status=status, health_max_ms=max(health), peak_mib=peak)


def limits(start, _):
    """Each is refused by a Runtime that may map only 256 MiB of data."""
    with start(wrapper=["prlimit", f"--data={256 * 2**20}"], **ROOMY) as (peer, pid, _):
        http = Http(peer.port, peer.headers)
        path = f"/v1/sessions/{peer.session(http)}/runs"
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {peer.token}\r\n".encode()

        def sized(body):
            return [head, b"Content-Length: %d\r\n\r\n" % len(body), body]

        for name, pieces in {
            "head": [head, *[b"X: " + b"x" * MB + b"\r\n"] * 1000],
            "declared body": [head, b"Content-Length: 1000000000\r\n\r\n"],
            "chunked body": [
                head,
                b"Transfer-Encoding: chunked\r\n\r\n",
                *[b"%x\r\n%s\r\n" % (MB, b"x" * MB)] * 1000,
            ],
            "depth": sized(b"[" * 30 * MB),
            "blocks": sized(b'{"input": [' + b"{}," * 10 * MB + b"{}]}"),
        }.items():
            began = now()
            with socket.create_connection(("127.0.0.1", int(peer.port))) as caller:
                for piece in pieces:
                    caller.sendall(piece)
                    with suppress(BlockingIOError):
                        if caller.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                            break
                report(phase="limits", limit=name, status=int(caller.recv(12)[9:]), ms=1000 * (now() - began))
        with open(peer.state / "project/huge", "wb") as file:
            file.truncate(2**33)
        for name, text in (("file", "!read huge"), ("answer", f"!say {40 * MB}")):
            began, outcome = now(), http.post(path, {"input": text})
            result = outcome["failure"]["message"] if "failure" in outcome else outcome["toolCalls"][0]["ok"]
            report(phase="limits", limit=name, result=result, ms=1000 * (now() - began))
        report(phase="limits", peak_mib=status_field(pid, "VmHWM") / 1024, next_run_ms=timed_run(peer, http))


def files(start, _):
    """The largest file that is allowed goes in and comes out again."""
    with start() as (peer, pid, _):
        http, piece, digest = Http(peer.port, peer.headers), os.urandom(2**20), hashlib.sha256()
        path, before = f"/v1/sessions/{peer.session(http)}/files/large", status_field(pid, "VmHWM")
        began = now()
        stored = http.call("PUT", path, [piece] * 256, {"Content-Length": str(256 * 2**20)})
        uploaded = now()
        http.conn.request("GET", path, headers=peer.headers)
        reply = http.conn.getresponse()
        while data := reply.read(2**20):
            digest.update(data)
        assert (stored["bytes"], stored["etag"]) == (256 * 2**20, f'"{digest.hexdigest()}"')
        report(
            phase="files",
            put_ms=1000 * (uploaded - began),
            get_ms=1000 * (now() - uploaded),
            before_mib=before / 1024,
            peak_mib=status_field(pid, "VmHWM") / 1024,
        )


def project(start, _):
    """The comparison's Project is empty, since the peers have none. This is what a real one adds."""
    with start() as (peer, _, _):
        http, roots = Http(peer.port, peer.headers), (peer.state / "project", peer.state / "furnished")
        for number in range(10):
            (skill := roots[1] / f".agents/skills/skill-{number}").mkdir(parents=True)
            (skill / "SKILL.md").write_text("---\ndescription: A procedure\n---\n" + "A step.\n" * 200)
        (roots[1] / "AGENTS.md").write_text("Be brief.\n" * 100)

        def run(root):
            return timed_run(peer, http, http.post("/v1/sessions", {"projectRoot": str(root)})["id"])

        empty, furnished = map(median, zip(*[map(run, roots) for _ in range(100)], strict=True))
        report(phase="project", empty_ms=empty, furnished_ms=furnished)


def cli(start, _):
    with start() as (peer, _, _):
        run = partial(subprocess.run, env={"HOME": str(peer.state)}, check=True, capture_output=True)
        commands = (
            [peer.root / "bin/wisp", "status"],
            [peer.root / "bin/python", "-c", "import http.client, json, argparse"],
        )
        times = [[milliseconds(partial(run, command)) for command in commands] for _ in range(40)]
        status, bare = map(median, zip(*times, strict=True))
        report(phase="cli", status_ms=status, bare_ms=bare, ratio=status / bare)


def main():
    every = (age, backup, parked, ledger, backlog, endurance, load, size, stalls, limits, files, project, cli)
    every += (record, tools)
    phases = {phase.__name__: phase for phase in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("phases", nargs="*", help=f"of {', '.join(phases)}; by default all")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with harness.model() as port:
        for name in args.phases or phases:
            phases[name](partial(server, "wisp-two-requests", args.work, port), args.work)


if __name__ == "__main__":
    main()
