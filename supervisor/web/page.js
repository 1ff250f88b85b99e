"use strict";
// Text from the engine only ever becomes a text node: nothing here parses a string as HTML.

const TONES = {
  ready: "good", starting: "busy", draining: "busy", stopping: "busy", restarting: "warn", unready: "warn",
  failed: "bad", ok: "good", degraded: "warn", transient: "warn", permanent: "bad", hardware: "bad",
};
const ROLES = ["frontend", "core", "worker", "helper"];
const AFTER_STARTUP = ["serving", "shutdown"];

const byId = (id) => document.getElementById(id);
const joined = (parts, separator = " · ") => parts.filter(Boolean).join(separator);
const labelled = (label, value) => (value == null ? null : `${label} ${value}`);
const words = (phase) => phase.replaceAll("_", " ");
const badge = (text, tone) => element("span", `badge ${TONES[tone] ?? ""}`, text);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function duration(seconds) {
  if (seconds < 10) return `${seconds.toFixed(1)}s`;
  const whole = Math.round(seconds);
  if (whole < 120) return `${whole}s`;
  if (whole < 7200) return joined([`${Math.floor(whole / 60)}m`, whole % 60 && `${whole % 60}s`], " ");
  return whole < 172800 ? `${(whole / 3600).toFixed(1)}h` : `${(whole / 86400).toFixed(1)}d`;
}

function amount({ done, total, unit }) {
  if (unit !== "bytes") return `${joined([String(done), total], " of ")} ${unit}`;
  const [name, scale] = (total || done) < 2 ** 30 ? ["MiB", 2 ** 20] : ["GiB", 2 ** 30];
  return `${joined([(done / scale).toFixed(1), total && (total / scale).toFixed(1)], " of ")} ${name}`;
}

// Leaves alone what has not changed, so that selections and tooltips last.
function show(id, ...nodes) {
  const parent = byId(id);
  nodes.forEach((node, index) => {
    const old = parent.children[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastElementChild.remove();
}

// The timeline

// Spans nest; a process is in the one that began last. What came after start-up would squeeze the rest.
function segmentsOf(process) {
  const served = Math.min(...process.phases.filter((s) => AFTER_STARTUP.includes(s.name)).map((s) => s.start));
  const spans = process.phases
    .filter((span) => span.start < served)
    .map((span) => ({ ...span, end: Math.min(span.start + span.seconds, served) }))
    .sort((a, b) => a.start - b.start || b.end - a.end);
  const edges = [...new Set(spans.flatMap((span) => [span.start, span.end]))].sort((a, b) => a - b);
  const segments = [];
  edges.slice(1).forEach((end, index) => {
    const start = edges[index];
    const span = spans.findLast((candidate) => candidate.start <= start && end <= candidate.end);
    const last = segments.at(-1);
    if (!span) return;
    const open = span.open && process.alive && span.end === end;
    if (last?.name === span.name && last.end === start) Object.assign(last, { end, open });
    else segments.push({ name: span.name, start, end, open });
  });
  return segments;
}

function laneOf(process) {
  const segments = segmentsOf(process);
  const totals = new Map();
  for (const { name, start, end } of segments) totals.set(name, (totals.get(name) ?? 0) + end - start);
  return { process, segments, totals };
}

// The worker that the others wait for. They make up its delay inside their next collective, so totals
// would blame them: it is the first phase with a clear gap that tells.
function findStraggler(lanes) {
  const workers = lanes.filter((lane) => lane.process.role === "worker");
  const phases = new Set(workers.flatMap((lane) => lane.segments).sort((a, b) => a.start - b.start).map((s) => s.name));
  for (const phase of phases) {
    const ends = workers
      .filter((lane) => lane.totals.has(phase))
      .map((lane) => ({ lane, took: lane.totals.get(phase), end: lane.segments.findLast((s) => s.name === phase).end }))
      .sort((a, b) => a.end - b.end);
    if (ends.length < 2) continue;
    const last = ends.at(-1);
    const typical = ends[Math.floor((ends.length - 1) / 2)];
    const behind = last.end - typical.end;
    if (behind >= Math.max(2, typical.took / 4)) return { lane: last.lane, phase, behind };
  }
  return null;
}

function drawLane(lane, length, straggling) {
  const { process, segments } = lane;
  const track = element("div", "track");
  for (const { name, start, end, open } of segments) {
    const took = duration(end - start);
    const span = element("div", open ? "span open" : "span", element("span", "name", words(name)), element("span", "took", ` ${took}`));
    span.dataset.phase = name;
    span.title = `${words(name)}: ${took}, from ${duration(start)}`;
    span.style.left = `${(100 * start) / length}%`;
    span.style.width = `${(100 * (end - start)) / length}%`;
    track.append(span);
  }
  const place = joined([
    process.rank == null ? process.role : `rank ${process.rank}`,
    process.dp_rank ? `replica ${process.dp_rank}` : null,
    process.node ? `node ${process.node}` : null,
    `pid ${process.pid}`,
  ]);
  const who = element("div", "who", element("strong", "", process.name), element("small", "", place));
  const now = element("div", "now", process.alive ? words(process.phase ?? "") : badge("exited"));
  if (process.alive && process.progress) {
    now.append(element("small", "", amount(process.progress)));
    const { done, total } = process.progress;
    if (total) now.append(Object.assign(element("progress"), { max: total, value: done }));
  }
  return element("div", straggling ? "lane straggler" : "lane", who, track, now);
}

function drawAxis(length) {
  const steps = [0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600];
  const step = steps.find((candidate) => length / candidate <= 7) ?? length / 6;
  const axis = element("div", "axis");
  for (let at = 0; at < length * 0.88; at += step) {
    const tick = element("span", "", duration(at).replace(".0s", "s"));
    tick.style.left = `${(100 * at) / length}%`;
    axis.append(tick);
  }
  return element("div", "lane", element("div"), axis, element("div"));
}

function drawTimeline(processes) {
  const lanes = processes
    .filter((process) => process.role !== "helper" || process.phases.length)
    .sort((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role) || a.dp_rank - b.dp_rank || a.rank - b.rank)
    .map(laneOf);
  const segments = lanes.flatMap((lane) => lane.segments).sort((a, b) => a.start - b.start);
  const length = segments.reduce((latest, segment) => Math.max(latest, segment.end), 0.1);
  const straggler = findStraggler(lanes);
  const rows = lanes.map((lane) => drawLane(lane, length, lane === straggler?.lane));
  show("timeline", ...rows, ...(segments.length ? [drawAxis(length)] : []));

  const longest = new Map(segments.map(({ name }) => [name, 0]));
  for (const lane of lanes) {
    for (const [name, seconds] of lane.totals) longest.set(name, Math.max(longest.get(name), seconds));
  }
  show("legend", ...[...longest].map(([name, seconds]) => {
    const item = element("li", "", `${words(name)} `, element("span", "quiet", duration(seconds)));
    item.dataset.phase = name;
    return item;
  }));
  const [slowest] = [...longest].sort((a, b) => b[1] - a[1]);
  show("finding", element("span", "", joined([
    slowest ? `Slowest phase: ${words(slowest[0])}, ${duration(slowest[1])}.` : "No process has reported a phase.",
    straggler && `Straggler: ${straggler.lane.process.name}, ${duration(straggler.behind)} behind in ${words(straggler.phase)}.`,
  ], " ")));
}

// GPUs and incidents

function drawGpu(gpu, processes) {
  const users = processes.filter((process) => process.gpu === gpu.uuid).map((process) => process.name);
  const title = joined([labelled("GPU", gpu.index) ?? "GPU", gpu.node && `node ${gpu.node}`]);
  const card = element("div", `gpu ${TONES[gpu.health] ?? ""}`, element("strong", "", `${title} `),
    badge(gpu.health, gpu.health), element("div", "", joined([gpu.name, ...users])));
  if (gpu.memory_total && gpu.memory_free != null) {
    const done = gpu.memory_total - gpu.memory_free;
    card.append(Object.assign(element("progress"), { max: gpu.memory_total, value: done }),
      element("small", "", `${amount({ done, total: gpu.memory_total, unit: "bytes" })} in use`));
  }
  if (gpu.problem) card.append(element("div", "", gpu.problem));
  card.append(element("small", "", gpu.uuid));
  return card;
}

function drawIncident(verdict, open) {
  const { culprit, teardown, sender } = verdict;
  const names = (processes) => processes.map(({ name, pid }) => `${name} (pid ${pid})`).join(", ");
  const folded = (text) => text && element("details", "", element("summary", "", "Show"), element("pre", "", text));
  const rows = {
    Culprit: culprit && joined([culprit.name, labelled("rank", culprit.rank), labelled("pid", culprit.pid),
      culprit.host, culprit.gpu, culprit.signal, labelled("exit status", culprit.exit_code)]),
    Sender: sender && joined([sender.name, `pid ${sender.pid}`]),
    Error: verdict.error && element("pre", "", joined([verdict.error, verdict.where], "\n  ")),
    Try: verdict.remedy,
    Evidence: verdict.evidence.map(({ source, text }) => `${source}: ${text}`).join("\n"),
    "Knock-on": names(verdict.casualties),
    "Start-up": joined(verdict.startup.map(({ name, seconds, progress }) =>
      `${words(name)} ${duration(seconds)}${progress ? ` (${amount(progress)})` : ""}`)),
    "Clean-up": teardown && joined([
      teardown.survivors.length ? `STILL RUNNING: ${names(teardown.survivors)}` : "No process left",
      `took ${duration(teardown.seconds)}`, labelled("SIGKILL ended", names(teardown.killed) || null),
      labelled("release not confirmed by rank", teardown.unreleased.join(", ") || null), ...teardown.notes]),
    Next: verdict.next,
    Verdict: joined([verdict.kind, `confidence: ${verdict.confidence}`, labelled("run", verdict.run), labelled("attempt", verdict.attempt)]),
    Traceback: folded(verdict.traceback),
    Stacks: folded(verdict.stacks),
  };
  const terms = Object.entries(rows).flatMap(([term, value]) => value ? [element("dt", "", term), element("dd", "", value)] : []);
  const headline = element("summary", "", badge(verdict.cause, verdict.kind), element("strong", "", verdict.summary),
    element("span", "quiet when", joined([verdict.confidence === "likely" && "likely", verdict.time])));
  return Object.assign(element("details", "incident", headline, element("dl", "", ...terms)), { open });
}

// Keeping up to date

let token = sessionStorage.getItem("token");
let incidentsAsOf = null;
let answeredAt = null;

class Refused extends Error {}

async function load(path) {
  // A header takes bytes, and the server compares UTF-8.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(5000) });
  if (response.status === 403) throw new Refused();
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

function drawState(state, facts) {
  byId("state").className = `badge ${TONES[state] ?? ""}`;
  if (byId("state").textContent !== state) byId("state").textContent = state;
  show("facts", element("span", "", joined(facts)));
  document.title = `${state} · supervise`;
}

async function draw() {
  const status = await load("status");
  const waiting = status.state !== "ready" && status.seconds_since_progress >= 5;
  drawState(status.state, [
    status.engine, status.phase && words(status.phase), `launched ${duration(status.seconds)} ago`,
    waiting && `no progress for ${duration(status.seconds_since_progress)}`, `restarts: ${status.restarts}`,
  ]);
  show("notices", ...[
    status.reason && element("p", `notice ${TONES[status.state]}`, status.reason),
    ...status.warnings.map((warning) => element("p", "notice warn", warning)),
  ].filter(Boolean));
  drawTimeline(status.processes);
  const gpus = status.gpus.map((gpu) => drawGpu(gpu, status.processes));
  show("gpus", ...(gpus.length ? gpus : [element("span", "quiet", "No GPU is being watched.")]));

  const asOf = JSON.stringify([status.run, status.attempt, status.state, status.last_incident]);
  if (asOf === incidentsAsOf) return;
  const verdicts = await load("incidents");
  const newest = verdicts.findIndex((verdict) => verdict.kind !== "none");
  const incidents = verdicts.map((verdict, index) => drawIncident(verdict, index === newest));
  show("incidents", ...(incidents.length ? incidents : [element("span", "quiet", "None so far.")]));
  incidentsAsOf = asOf;
}

async function refresh() {
  const main = document.querySelector("main");
  const failure = await draw().then(() => null, (error) => error);
  const refused = failure instanceof Refused;
  if (!failure) answeredAt = new Date();
  else drawState(refused ? "locked" : "no answer", []);
  byId("sign-in").hidden = !refused;
  byId("refused").hidden = !(refused && token);
  byId("offline").hidden = !failure || refused;
  byId("offline").textContent = joined([`The supervisor does not answer (${failure?.message}).`,
    answeredAt && `This is how things stood at ${answeredAt.toLocaleTimeString()}.`,
    "If it has ended, supervise explain gives its verdict."], " ");
  main.hidden = refused || !answeredAt;
  main.classList.toggle("stale", Boolean(failure));
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  byId("token").value = "";
  sessionStorage.setItem("token", token);
  refresh();
});

(async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, 1000);
})();
