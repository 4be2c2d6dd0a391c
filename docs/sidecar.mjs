// Starts Wisp, follows one Run's events, and quits. It lies beside wisp.py and vendor/.
//   node sidecar.mjs PROJECT "PROMPT"
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { resolve } from "node:path";
import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import { fileURLToPath } from "node:url";

const [project = ".", prompt = "What is in this folder?"] = process.argv.slice(2);
const token = randomBytes(32).toString("hex");
const launcher = fileURLToPath(new URL("wisp.py", import.meta.url));

// Wisp stops when its stdin closes, and the system closes it however this process ends.
const wisp = spawn(process.env.PYTHON || "python3", ["-I", "-S", launcher, "serve", "--sidecar"], {
  env: { ...process.env, WISP_AGENT_TOKEN: token },
  stdio: ["pipe", "pipe", "inherit"],
});
const exited = once(wisp, "exit");
const { url } = await Promise.race([
  once(createInterface(wisp.stdout), "line").then(([line]) => JSON.parse(line)),
  exited,
]);
if (!url) process.exit(wisp.exitCode ?? 1); // it has said why on stderr

async function request(path, body) {
  const response = await fetch(url + path, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${token}` },
    body: JSON.stringify(body),
  });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

async function* events(runId) {
  const { body } = await request(`/v1/runs/${runId}/events`);
  let name;
  for await (const line of createInterface(Readable.fromWeb(body))) {
    if (line.startsWith("event: ")) name = line.slice(7);
    if (line.startsWith("data: ")) yield [name, JSON.parse(line.slice(6))];
  }
}

try {
  const session = await (await request("/v1/sessions", { projectRoot: resolve(project) })).json();
  const run = await (await request(`/v1/sessions/${session.id}/runs`, { input: prompt, wait: false })).json();
  for await (const [name, data] of events(run.runId)) {
    // A model's text is not to be trusted: keep control characters from a terminal, and markup from a page.
    if (name === "text.delta") process.stdout.write(data.text.replace(/[^\P{Cc}\n\t]/gu, ""));
    if (name === "text.reset") console.log("\n[starting over]");
    if (name === "tool_call") console.log(`[${data.name}: ${data.ok ? "ok" : "not done"}]`);
    if (name === "run.completed") console.log();
    if (name === "run.failed") throw new Error(data.failure.message);
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  wisp.stdin.end();
  await exited;
}
