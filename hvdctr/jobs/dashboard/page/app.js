// All that comes from a job is put into the page as text, never as markup.
"use strict";

const POLL_MS = 2000;
const RANK_COLOURS = 6;
const ABOUT = { log: "the last 1,000 lines", top: "over the last second", stacks: "equal ones grouped, the odd first" };
const byId = (id) => document.getElementById(id);
const drawn = new Map();
let jobs = [];
let tab = "log";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Redrawing what has not changed would drop the reader's selection.
function redraw(id, data, children) {
  const key = JSON.stringify(data);
  if (drawn.get(id) === key) return;
  drawn.set(id, key);
  byId(id).replaceChildren(...children());
}

function say(id, text) {
  byId(id).hidden = !text;
  redraw(id, text, () => [text || ""]);
}

async function ask(path) {
  const answer = await fetch(`api/${path}`);
  const body = await answer.json();
  if (!answer.ok) throw new Error(body.error);
  return body;
}

function span(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, n]) => seconds >= 2 * n) || ["s", 1];
  return `${Math.floor(Math.max(seconds, 0) / length)} ${unit}`;
}

const badge = (status) => element("span", `badge ${status.toLowerCase().replace(/\W/g, "")}`, status);
const chosen = () => jobs.find((job) => `#${job.name}` === location.hash) || jobs[0];
const rankList = (ranks) => (ranks.length > 4 && ranks.at(-1) - ranks[0] === ranks.length - 1
  ? `${ranks[0]}–${ranks.at(-1)}` : ranks.join(", "));

function drawList(current) {
  const rows = jobs.map((job) => [job.name, job.status, `${job.backend} · ${span(Date.now() / 1000 - job.created)} ago`]);
  byId("summary").textContent = `${jobs.filter((job) => job.status === "running").length} of ${jobs.length} running`;
  redraw("jobs", [rows, current?.name], () => rows.map(([name, status, more]) => {
    const link = element("a", name === current.name ? "current" : "", element("b", "", name), badge(status),
      element("small", "", more));
    link.href = `#${name}`;
    return link;
  }));
}

function drawJob(job) {
  document.title = `${job.name} · hvdctr`;
  say("name", job.name);
  say("trouble", job.error || job.reason);
  redraw("status", job.status, () => [badge(job.status)]);
  byId("tensorboard").hidden = !job.tensorboard?.startsWith("http://");
  if (!byId("tensorboard").hidden) byId("tensorboard").href = job.tensorboard;
  const facts = Object.entries({
    "Command": job.command.join(" "),
    "Runs on": [job.backend, job.scheduler_id].filter(Boolean).join(" "),
    "Image": job.image,
    "Digest": job.digest?.slice(0, 26),
    "Commit": job.commit?.slice(0, 12),
    "Created": new Date(job.created * 1000).toLocaleString(),
    "Took": job.ended && span(job.ended - job.created),
    "Exit status": job.exit_status?.toString(),
  }).filter(([, value]) => value);
  redraw("facts", facts, () => facts.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
  redraw("instances", job.instances, () => job.instances.map((each) => element("tr", "",
    ...[each.name, each.node || "–", rankList(each.ranks) || "–", badge(each.status)].map((cell) => element("td", "", cell)))));
  const ranks = job.instances.flatMap((each) => each.ranks).sort((a, b) => a - b);
  redraw("rank", [job.name, ranks], () => [new Option("All ranks", ""), ...ranks.map((n) => new Option(`Rank ${n}`, n))]);
}

async function drawAttempts(job) {
  const { attempts } = await ask(`jobs/${job.name}/attempts`);
  if (job.name !== chosen()?.name) return;
  byId("restarts").hidden = attempts.length < 2 && !(job.status === "running" && attempts[0]?.cause);
  const rows = attempts.map((each) => [
    each.number, new Date(each.started * 1000).toLocaleString(), each.ended ? span(each.ended - each.started) : "–",
    each.hosts.length > 4 ? `${each.hosts.length} hosts` : each.hosts.join(", "),
    each.lost_seconds >= 10 ? span(each.lost_seconds) : `${each.lost_seconds.toFixed(1)} s`,
    each.cause || badge(each.ended ? "succeeded" : job.status),
  ]);
  redraw("attempts", [attempts, job.status], () => rows.map((cells) => element("tr", "",
    ...cells.map((cell) => element("td", "", cell)))));
}

function logLine(raw) {
  const line = raw.replace(/\r$/, "").split("\r").at(-1).replace(/\x1b\[[0-9;?]*[A-Za-z]|\x08/g, "");
  const tag = /^\[(\d+)\] /.exec(line);
  if (!tag) return element("div", line.startsWith("error:") ? "error" : "own", `${line}\n`);
  return element("div", "", element("span", `rank${tag[1] % RANK_COLOURS}`, tag[0]), `${line.slice(tag[0].length)}\n`);
}

async function drawLog(job) {
  const rank = byId("rank").value;
  const { text } = await ask(`jobs/${job.name}/log?rank=${rank}`);
  if (job.name !== chosen()?.name || rank !== byId("rank").value) return;
  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  redraw("log", text, () => text.replace(/\n$/, "").split("\n").map(logLine));
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function size(bytes) {
  const [unit, scale] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, n]) => bytes >= n) || ["B", 1];
  return `${(bytes / scale).toFixed(bytes < 10 * scale && scale > 1 ? 1 : 0)} ${unit}`;
}

function usageRow(each) {
  const shown = (value, text) => (value === null ? "–" : text(value));
  const percent = (value) => `${Math.round(value)}%`;
  const cells = [
    each.rank, each.host, percent(each.cpu_percent), size(each.memory_bytes),
    shown(each.gpu_percent, percent), shown(each.gpu_memory_bytes, size),
    `${size(each.host_received_bytes_per_second)}/s`, `${size(each.host_sent_bytes_per_second)}/s`,
    shown(each.waiting_share, (share) => percent(100 * share)), span(each.seconds_since_progress),
    each.straggler ? element("span", "badge straggler", each.state === "stopped" ? "stopped" : "straggler") : "",
    shown(each.place, (place) => `${place.file.split("/").at(-1)}:${place.line} ${place.function}`),
  ];
  return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
}

async function drawInside(job) {
  const asked = tab;
  const answer = await ask(`jobs/${job.name}/${asked}`);
  if (job.name !== chosen()?.name || asked !== tab) return;
  say("hang", answer.hang?.split("\n")[0]);
  if (asked === "top") redraw("usage", answer.ranks, () => answer.ranks.map(usageRow));
  else redraw("stacks", answer.text, () => [answer.text]);
}

// A job is looked into only while one of those tabs is open.
function drawTabs(job) {
  if (job.status !== "running") tab = "log";
  for (const button of byId("tabs").children) {
    button.hidden = button.value !== "log" && job.status !== "running";
    button.setAttribute("aria-selected", button.value === tab);
    byId(button.value).hidden = button.value !== tab;
  }
  byId("rank").hidden = tab !== "log";
  byId("about").textContent = ABOUT[tab];
  if (tab === "log" || drawn.get("shown") !== job.name) {
    say("hang", "");
    for (const id of ["usage", "stacks"]) redraw(id, null, () => []);
  }
  drawn.set("shown", job.name);
}

async function refresh() {
  try {
    ({ jobs } = await ask("jobs"));
    const job = chosen();
    drawList(job);
    byId("job").hidden = !job;
    byId("empty").hidden = Boolean(job);
    if (job) {
      drawJob(job);
      drawTabs(job);
      await Promise.all([drawAttempts(job), tab === "log" ? drawLog(job) : drawInside(job)]);
    }
    say("notice", "");
  } catch (error) {
    say("notice", `This is not up to date: ${error.message}`);
  }
}

async function poll() {
  if (!document.hidden || !drawn.size) await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", refresh);
byId("rank").addEventListener("change", refresh);
for (const button of byId("tabs").children) {
  button.addEventListener("click", () => {
    tab = button.value;
    refresh();
  });
}
poll();
