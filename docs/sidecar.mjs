// A chat in the terminal, on a copy of Wisp of its own. It lies beside wisp.py and vendor/.
//   node sidecar.mjs PROJECT
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import { fileURLToPath } from "node:url";

// Starting Wisp. It stops when its stdin closes, and the system closes that however this process ends.

const token = randomBytes(32).toString("hex");
const launcher = fileURLToPath(new URL("wisp.py", import.meta.url));
const wisp = spawn(process.env.PYTHON || "python3", ["-I", "-S", launcher, "serve", "--sidecar"], {
  env: {
    WISP_HOME: join(homedir(), ".wisp-example"),
    WISP_LOG_LEVEL: "error",
    ...process.env,
    WISP_AGENT_TOKEN: token,
    WISP_CONFIRMATION_MODES: JSON.stringify(["policy", "interactive"]),
  },
  stdio: ["pipe", "pipe", "inherit"],
});
wisp.on("exit", (code) => process.exit(code ?? 1)); // if it fails, it says why on stderr
const [announcement] = await once(createInterface(wisp.stdout), "line");
const { url } = JSON.parse(announcement);

// Talking to it.

async function request(method, path, body) {
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(url + path, { method, headers, body: JSON.stringify(body) });
  if (response.ok) return response;
  const { error, code } = await response.json();
  throw Object.assign(new Error(error), { code });
}

async function api(method, path, body) {
  return (await request(method, path, body)).json();
}

async function list(path, name) {
  const items = [];
  for (let query = ""; ; ) {
    const page = await api("GET", path + query);
    items.push(...page[name]);
    if (!page.nextCursor) return items;
    query = `?cursor=${encodeURIComponent(page.nextCursor)}`;
  }
}

async function* events(runId) {
  const { body } = await request("GET", `/v1/runs/${runId}/events?include=content,reasoning`);
  let name;
  for await (const line of createInterface(Readable.fromWeb(body))) {
    if (line.startsWith("event: ")) name = line.slice(7);
    if (line.startsWith("data: ")) yield [name, JSON.parse(line.slice(6))];
  }
}

// The terminal.

const keyboard = createInterface({ input: process.stdin, output: process.stdout, historySize: 0, prompt: "" });
let takeAnswer = null; // set while a question is open
let openLine = null; // the label of the text that the cursor stands behind

// Text from a model or a file could move the cursor or hide words, so such characters are spelled out.
function visible(text) {
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, (found) => `<U+${found.codePointAt(0).toString(16)}>`);
}

// Every row starts with its label, so that no text can pass for a question of the app's.
function stream(label, text) {
  if (openLine !== label) {
    endLine();
    process.stdout.write(`${label}| `);
  }
  openLine = label;
  process.stdout.write(visible(text).replaceAll("\n", `\n${label}| `));
}

function endLine() {
  if (openLine !== null) process.stdout.write("\n");
  openLine = null;
}

function show(label, text) {
  stream(label, text.trimEnd());
  endLine();
}

function showError(error) {
  show("error", error.message);
}

async function ask(prompt, { secret = false } = {}) {
  endLine();
  if (keyboard.closed) await once(wisp, "exit"); // the user has quit, and Wisp is draining
  keyboard.setPrompt(prompt);
  keyboard.prompt();
  if (secret) keyboard.output = null;
  const answer = await new Promise((resolve) => (takeAnswer = resolve));
  if (secret) process.stdout.write("\n");
  keyboard.output = process.stdout;
  keyboard.setPrompt("");
  takeAnswer = null;
  return answer.trim();
}

// Choosing a model. Wisp tries each choice before it stores it, and keeps the key.

async function setModel(choice) {
  try {
    await api("PUT", "/v1/model", choice);
  } catch (error) {
    if (error.code !== "login_required" && error.code !== "login_refused") throw error;
    showError(error);
    const apiKey = await ask("API key: ", { secret: true });
    if (apiKey) return setModel({ ...choice, apiKey });
    throw new Error("No key was given.");
  }
}

async function chooseModel() {
  const providers = await list("/v1/providers", "providers");
  show("providers", providers.map((each) => each.name).join(", "));
  const where = await ask("Provider, or a URL: ");
  await setModel(where.includes("://") ? { proxyUrl: where } : { provider: where });
  const models = await list("/v1/models", "models");
  show("models", models.map((each) => each.id).join(", "));
  await setModel({ model: await ask("Model: ") });
}

// The app's own functions. A question for the user is just one more of them.

const functions = {
  local_time: {
    description: "The date and time now, in an IANA time zone or else on the user's computer.",
    inputSchema: { type: "object", properties: { timeZone: { type: "string" } } },
    run: ({ timeZone }) => new Date().toLocaleString("en-GB", { timeZone, timeZoneName: "short" }),
  },
  ask_user: {
    description: "Ask the user a question, and wait for the answer.",
    inputSchema: { type: "object", properties: { question: { type: "string" } }, required: ["question"] },
    run: ({ question }) => {
      show("question", question);
      return ask("Your answer: ");
    },
  },
};
const tools = Object.entries(functions).map(([name, { description, inputSchema }]) => {
  return { name, description, inputSchema, trusted: true, readOnly: true };
});

// A parked Run. With `wait: false`, what follows an answer comes in the events and not in the response.

async function carryOut(runId, call) {
  const path = `/v1/runs/${runId}/calls/${call.id}`;
  await request("POST", `${path}/claim`);
  let answer;
  try {
    answer = { result: await functions[call.name].run(call.args) };
  } catch (error) {
    answer = { error: error.message };
  }
  await api("POST", path, { ...answer, wait: false });
}

async function confirm(runId, { id, toolName, args, preview, taintedBy }) {
  const hasWholeDiff = preview?.diff && !preview.truncated;
  show(toolName, hasWholeDiff ? preview.diff : JSON.stringify(args, null, 2));
  if (taintedBy) show("warning", "The model has read a stranger's text.");
  const decision = (await ask("Allow it? [y/N] ")) === "y" ? "approve" : "deny";
  await api("POST", `/v1/runs/${runId}/confirmations/${id}`, { decision, wait: false });
}

async function follow(runId) {
  for await (const [name, data] of events(runId)) {
    if (name === "reasoning.delta") stream("thinks", data.text);
    if (name === "text.delta") stream("wisp", data.text);
    if (name === "text.reset") show("note", "That answer broke off.");
    if (name === "tool_call.started") show("calls", `${data.name} ${JSON.stringify(data.arguments ?? {})}`);
    if (name === "tool_call.output") stream("prints", data.text);
    if (name === "tool_call" && !data.ok) show("failed", data.result ?? data.name);
    if (name === "call.required") await carryOut(runId, data);
    if (name === "confirmation.required") await confirm(runId, data);
    if (name === "run.steered") show("note", "Your message was taken in.");
    if (name === "run.joined") return; // its answer was that of the Run which it steered
    if (name === "run.failed") show("error", data.failure.message);
  }
}

// The conversation.

let session;
const unfollowed = []; // for each message, a promise of its Run, or of nothing if it was refused

function send(input) {
  const message = { input, tools, confirmationMode: "interactive", whenBusy: "steer", wait: false };
  unfollowed.push(api("POST", `/v1/sessions/${session.id}/runs`, message).catch(showError));
}

// A message that came too late to steer gets a Run of its own, so each one is followed in its turn.
async function followAll() {
  while (unfollowed.length) {
    const run = await unfollowed[0];
    if (run) await follow(run.runId).catch(showError);
    endLine();
    unfollowed.shift();
  }
}

// History is never rewritten, so the conversation goes on in a fork from before the message.
async function editMessage() {
  const history = await list(`/v1/sessions/${session.id}/history`, "messages");
  const openings = history.filter((message) => message.role === "user" && !message.steering);
  openings.forEach((message, index) => show(`${index + 1}`, message.text));
  const chosen = openings[Number(await ask("Which message? ")) - 1];
  if (!chosen) throw new Error("There is no such message.");
  const input = await ask("In its place: ");
  if (!input) return;
  const forkOf = { sessionId: session.id, beforeRunId: chosen.runId };
  session = await api("POST", "/v1/sessions", { forkOf });
  send(input);
}

process.stdin.prependListener("keypress", endLine); // so that typing starts on a row of its own
keyboard.on("line", (line) => {
  if (takeAnswer) takeAnswer(line);
  else if (unfollowed.length && line.trim()) send(line);
});
keyboard.on("close", () => wisp.stdin.end());

try {
  session = await api("POST", "/v1/sessions", { projectRoot: resolve(process.argv[2] ?? ".") });
} catch (error) {
  showError(error);
  process.exit(1);
}
const { model, localModel } = await api("GET", "/v1/model");
if (!model && !localModel) await chooseModel().catch(showError);
show("note", "Type while it works to steer it. /edit changes a message, /model the model, and Ctrl-D quits.");
while (true) {
  const line = await ask("> ");
  if (line === "/model") await chooseModel().catch(showError);
  else if (line === "/edit") await editMessage().catch(showError);
  else if (line) send(line);
  await followAll();
}
