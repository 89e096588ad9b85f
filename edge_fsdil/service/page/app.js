// Names come from users, so the page is built from text nodes and never from HTML.

const $ = (selector) => document.querySelector(selector);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Talking to the device

const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  localStorage.token = linked;
  history.replaceState(null, "", location.pathname);
}

async function request(method, path, body) {
  const headers = { "content-type": "application/json" };
  if (localStorage.token) headers.authorization = `Bearer ${localStorage.token}`;
  const signal = AbortSignal.timeout(method === "GET" ? 8000 : 120000);
  const answer = await fetch(`api/${path}`, { method, headers, signal, body: body && JSON.stringify(body) });
  $("#sign-in").hidden = answer.status !== 401;
  $("main").hidden = answer.status === 401;
  if (answer.ok) return answer;
  const told = await answer.json().catch(() => ({}));
  throw new Error(told.error ? `${told.error} ${told.next_step}` : `The device answered ${answer.status}.`);
}

const get = async (path) => (await request("GET", path)).json();

async function showPicture(image, path) {
  const old = image.src;
  image.src = URL.createObjectURL(await (await request("GET", path)).blob());
  URL.revokeObjectURL(old);
}

function shotPicture(shot) {
  const image = element("img", { alt: "", onload: () => URL.revokeObjectURL(image.src) });
  showPicture(image, `shots/${shot.id}`).catch(() => {});
  return image;
}

function action(work) {
  return async (event) => {
    const control = event.currentTarget;
    control.disabled = true;
    $("#problem").hidden = true;
    try {
      await work(event);
    } catch (error) {
      $("#problem span").textContent = error.message;
      $("#problem").hidden = false;
    }
    control.disabled = false;
    await refresh().catch(() => {});
  };
}

// Rebuilding a list under a finger would swallow the tap, so each is rebuilt only when its data changes.
const shown = new Map();
function render(selector, data, build) {
  if (shown.get(selector) === JSON.stringify(data)) return false;
  shown.set(selector, JSON.stringify(data));
  $(selector).replaceChildren(...build());
  return true;
}

const percent = (value) => `${Math.round(value)}%`;
const quiet = (text) => element("span", { className: "quiet" }, text);

// The live view

function showLost(state, detail) {
  $("#view").classList.add("lost");
  $("#state").textContent = state;
  $("#detail").textContent = detail;
}

async function watch() {
  try {
    const [now, reading] = await Promise.all([get("state"), get("reading")]);
    $("#drift").hidden = !now.drift;
    if (!now.available) return showLost("unavailable", "Reconnecting to the camera.");
    $("#state").textContent = now.state;
    const sureness = now.label === null ? `nearest: ${reading.best}` : `${percent(100 * now.confidence)} sure`;
    $("#detail").textContent = `${sureness} · version ${now.version} · ${Math.round(reading.latency_ms)} ms`;
    await showPicture($("#frame"), "frame");
    $("#view").classList.remove("lost");
  } catch {
    showLost("no connection", "Trying again.");
  }
}

// The region

let corner = null;

function showRegion(box) {
  $("#region").hidden = !box;
  ["left", "top", "width", "height"].forEach((side, index) => ($("#region").style[side] = box && `${100 * box[index]}%`));
}

function pointOf(event) {
  const view = $("#frame").getBoundingClientRect();
  const fractions = [(event.clientX - view.left) / view.width, (event.clientY - view.top) / view.height];
  return fractions.map((value) => Math.round(1000 * Math.min(Math.max(value, 0), 1)) / 1000);
}

function boxTo(event) {
  const [x, y] = pointOf(event);
  return [Math.min(x, corner[0]), Math.min(y, corner[1]), Math.abs(x - corner[0]), Math.abs(y - corner[1])];
}

function tellOfRegion(text) {
  $("#region-note").textContent = text;
  $("#region-note").hidden = !text;
}

function setDrawing(on) {
  $("#draw").setAttribute("aria-pressed", on);
  $("#view").classList.toggle("drawing", on);
  tellOfRegion(on ? "Drag across the part to watch. Shots taken so far will be dropped." : "");
}

async function changeRegion(roi) {
  await request(roi ? "PUT" : "DELETE", "roi", roi && { roi });
  setDrawing(false);
  tellOfRegion("The region has changed. Teach each domain again.");
}

$("#draw").onclick = () => setDrawing(!$("#view").classList.contains("drawing"));
$("#whole").onclick = action(() => changeRegion());
$("#view").onpointerdown = (event) => {
  if (!$("#view").classList.contains("drawing")) return;
  corner = pointOf(event);
  $("#view").setPointerCapture(event.pointerId);
};
$("#view").onpointermove = (event) => corner && showRegion(boxTo(event));
$("#view").onpointercancel = () => (corner = null);
$("#view").onpointerup = (event) => {
  if (!corner) return;
  const box = boxTo(event);
  corner = null;
  if (Math.min(box[2], box[3]) >= 0.02) action(() => changeRegion(box))(event);
};

// Teaching

function classRow(label) {
  const capture = element("button", { ariaLabel: `Capture ${label}` }, "Capture");
  capture.onclick = action(() => request("POST", "shots", { label }));
  const heading = element("div", { className: "row" }, element("strong", {}, label), capture);
  return element("li", {}, heading, element("div", { className: "shots" }));
}

function shotButton(shot) {
  const onclick = action(() => request("DELETE", `shots/${shot.id}`));
  return element("button", { ariaLabel: `Drop this shot of ${shot.label}`, onclick }, shotPicture(shot));
}

function unsureItem(shot, classes) {
  const choice = element("select", { ariaLabel: "This frame's class" }, new Option("This is…", ""));
  choice.append(...classes.map((name) => new Option(name, name)));
  choice.onchange = action(() => request("PUT", `shots/${shot.id}`, { label: choice.value }));
  return element("li", {}, shotPicture(shot), choice);
}

function outcome(job) {
  const lines = job.warnings.map((text) => element("p", { className: "quiet" }, text));
  if (job.status === "running") return [element("p", {}, job.stage ?? "Starting"), ...lines];
  if (job.error) return [element("p", { className: "notice" }, job.error)];
  if (!job.result) return [];
  const { version, activated, before, after, objections, checked_images: checked } = job.result;
  const change = after === null ? "There were no held-out frames to check it on."
    : `On ${checked} held-out frames: ${before === null ? "nothing learned" : percent(before)} before, ${percent(after)} after.`;
  const headline = activated ? `Learned version ${version}.` : `Version ${version} was not activated.`;
  const doubts = objections.map((text) => element("p", { className: "notice" }, text));
  return [element("p", {}, element("strong", {}, headline), ` ${change}`), ...doubts, ...lines];
}

$("#learn").onclick = action(() => request("POST", "learn", { domain: $("#domain").value }));

// Versions and the timeline

function versionRow(info) {
  const what = info.damaged ? "damaged" : [info.action === "learn" ? null : info.action, info.domain].filter(Boolean).join(": ");
  const notes = [info.created && new Date(info.created).toLocaleString(), info.objections.length && "objected to"];
  const text = element("span", {}, `${info.version} · ${what} `, quiet(notes.filter(Boolean).join(" · ")));
  const use = element("button", { disabled: info.active || info.damaged }, info.active ? "In use" : "Use");
  use.ariaLabel = info.active ? `Version ${info.version} is in use` : `Use version ${info.version}`;
  use.onclick = action(() => request("POST", "rollback", { version: info.version }));
  return element("li", { className: "row" }, text, use);
}

function timelineRow(entry) {
  const when = new Date(1000 * entry.time).toLocaleString();
  return element("li", {}, element("strong", {}, entry.state), " ", quiet(`${when} · version ${entry.version}`));
}

$("#publish").onclick = action(async () => {
  const { version } = await (await request("POST", "publish")).json();
  $("#outcome").replaceChildren(element("p", {}, `Published version ${version}.`));
});

let latestRefresh = 0;
let versionsFor = null;

async function refresh() {
  const mine = ++latestRefresh;
  const [status, shots, unsure, job, timeline] = await Promise.all(["status", "shots", "unsure", "learn", "timeline"].map(get));
  if (mine !== latestRefresh) return;
  $("#running").textContent = `${status.backbone} · ${status.engine} ${status.precision}`;
  if (!corner) showRegion(status.roi);
  $("#whole").hidden = !status.roi;
  $("#publish").hidden = !status.fleet;
  $("#publish").textContent = `Publish to ${status.fleet}`;
  render("#domains", status.domains, () => status.domains.map((name) => new Option(name, name)));
  if (render("#classes", status.classes, () => status.classes.map(classRow))) shown.forEach((_, key) => key.endsWith(".shots") && shown.delete(key));
  status.classes.forEach((label, index) => {
    const own = shots.filter((shot) => shot.label === label);
    render(`#classes > li:nth-child(${index + 1}) .shots`, own, () => own.map(shotButton));
  });
  $("#unsure").hidden = !unsure.length;
  if (!$("#unsure").contains(document.activeElement) || document.activeElement.value) {
    render("#unsure ul", [unsure, status.classes], () => [...unsure].reverse().map((shot) => unsureItem(shot, status.classes)));
  }
  $("#learn").disabled = job.status === "running" || !shots.length;
  $("#progress").hidden = job.status !== "running";
  job.total ? ($("#progress").value = job.done / job.total) : $("#progress").removeAttribute("value");
  render("#outcome", [job.status, job.stage, job.result, job.error, job.warnings], () => outcome(job));
  render("#timeline", timeline, () => [...timeline].reverse().map(timelineRow));

  const marker = `${status.version} ${job.result?.version}`;
  if (marker !== versionsFor) { // the device verifies every version's checksum for this list
    const versions = await get("history");
    versionsFor = marker;
    render("#history", versions, () => [...versions].reverse().map(versionRow));
  }
}

$("#problem button").onclick = () => ($("#problem").hidden = true);
$("#enter").onclick = action(() => {
  localStorage.token = $("#token").value.trim();
  return get("status");
});

async function repeat(work, pause) {
  for (;;) {
    if (!document.hidden) await work().catch(() => {});
    await new Promise((resume) => setTimeout(resume, pause));
  }
}

repeat(watch, 200);
repeat(refresh, 800);
