// Talking to the device: requests, the token, and the one stream that keeps `site` current.

const SILENCE_MS = 1500; // the device speaks five times a second
const GIVE_UP_MS = 6000;
const PARTS = ["about", "cameras", "views", "classifiers", "states", "readings", "work"];

// The parts of GET /api/site, each with its entries by name. `connection` counts the streams that have been opened.
export const site = { isLive: false, isLocked: false, isTokenWrong: false, isCodeSpent: false, hasLoginEnded: false, heard: null, connection: 0 };
const sortedNames = {};
for (const part of PARTS) [site[part], sortedNames[part]] = [Object.create(null), []];

export const names = (part) => sortedNames[part];
export const viewsWhere = (key, value) => names("views").filter((name) => site.views[name][key] === value);
export const classesOf = (classifier) => site.classifiers[classifier]?.classes ?? [];
export const DIGITS = [..."0123456789"];
export const hasDigits = (classifier) => DIGITS.every((digit) => classesOf(classifier).includes(digit));
export const stateOf = (view) => site.states[view] ?? { state: "unavailable", label: null, available: false };
export const shotsWhere = (key, value) => site.work.shots.filter((shot) => shot[key] === value);
export const questionsOf = (classifier) => site.work.questions.filter((picture) => picture.classifier === classifier);
export const pictureKey = ({ id, time }) => `${id}@${time}`; // a restarted device gives out the same ids again

export const redraw = () => void dispatchEvent(new Event("redraw"));

// A browser may deny them to a page in another site's frame.
const [lasting, session] = ["localStorage", "sessionStorage"].map((name) => {
  try {
    return window[name];
  } catch {
    return {};
  }
});

// A value that outlasts a change of screen and a reload, and the function that sets it.
export function remembered(key, initial) {
  const set = (value) => ((session[key] = JSON.stringify(value)), redraw());
  return [JSON.parse(session[key] ?? null) ?? initial, set];
}

// Requests

// The only kind of error whose message is shown.
export class OwnerError extends Error {}
export const PICTURE_GONE = "The device no longer has that picture. Take or choose another.";
export const LOGIN_ENDED = "Your login has ended. Reload the page.";

let newToken = null; // it replaces the stored one only once the device has accepted it
let pairingCode = null;

export async function request(method, path, { query = {}, body, signal } = {}) {
  const [isFile, token] = [body instanceof Blob, newToken ?? lasting.token];
  const headers = { "content-type": isFile ? "application/octet-stream" : "application/json" };
  if (token) headers.authorization = `Bearer ${token.replace(/[^ -~]/g, "?")}`; // fetch refuses other characters
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  signal ??= AbortSignal.timeout(method === "GET" ? 15000 : 180000);
  const options = { method, headers, signal, body: isFile ? body : JSON.stringify(body), keepalive: method === "DELETE" };
  const answer = await fetch(`api/${path}?${given}`, options).catch(() => {
    throw new OwnerError("The device does not answer. Check that it is on, and that this is the same network.");
  });
  if (answer.ok) return answer;
  // A proxy with a login of its own, such as Home Assistant's, refuses in another form. Our token would not help.
  if (answer.status === 401 && answer.headers.get("content-type") !== "application/json") throw new OwnerError(LOGIN_ENDED);
  throw Object.assign(new OwnerError(refusalWords(path, answer.status, await answer.json().catch(() => ({})))), { status: answer.status });
}

// Some refusals are written for programs.
function refusalWords(path, status, { error, next_step: nextStep }) {
  if (status === 404 && /^(shots|frozen\/|correct)/.test(path)) return PICTURE_GONE;
  if (status === 422) return "The device does not accept one of these values. Check them, and try again.";
  return error && status !== 500 ? `${error} ${nextStep}` : "The device failed at that. Try again; its log says more.";
}

export const get = async (path, query) => (await request("GET", path, { query })).json();
export const getFile = async (path, query) => (await request("GET", path, { query })).blob();

export async function send(method, path, query, body) {
  const answer = await request(method, path, { query, body });
  return answer.status === 204 ? null : answer.json();
}

// Resolves once the stream has brought what an action changed, or after a few seconds.
export async function until(condition) {
  for (let tries = 0; tries < 200 && !condition(); tries++) await new Promise((resume) => setTimeout(resume, 25));
}

// The stream

let stream = new AbortController();
let wake = () => {};
let silence = null;

const update = (changes) => (Object.assign(site, changes), redraw());
const markOld = () => update({ isLive: false });
const reconnect = () => (stream.abort(), wake());

export function tryToken(token) {
  newToken = token.trim();
  update({ isTokenWrong: false, isCodeSpent: false });
  reconnect();
}

export const tryCode = (code) => ((pairingCode = code), reconnect());

// The code is kept while the device is away. A refused one leaves the stored token as it is.
async function pair() {
  try {
    lasting.token = (await send("POST", "pair", {}, { code: pairingCode })).token ?? "";
  } catch (error) {
    if (!error.status) throw error;
    update({ isCodeSpent: true });
  }
  pairingCode = null;
}

function takeIn(changes, isFirst) {
  for (const part of PARTS.filter((part) => isFirst || changes[part] || changes.removed?.[part])) {
    site[part] = Object.assign(Object.create(null), isFirst ? {} : site[part], changes[part]);
    for (const name of changes.removed?.[part] ?? []) delete site[part][name];
    if (part !== "states") sortedNames[part] = Object.keys(site[part]).sort(new Intl.Collator(undefined, { numeric: true }).compare);
  }
  site.heard = Date.now();
  clearTimeout(silence);
  silence = setTimeout(markOld, SILENCE_MS);
  if (!site.isLive || Object.keys(changes).length) update({ isLive: true, isLocked: false, isCodeSpent: false, hasLoginEnded: false, connection: site.connection + isFirst });
}

async function listen() {
  stream = new AbortController();
  let patience = setTimeout(reconnect, GIVE_UP_MS);
  try {
    if (pairingCode !== null) await pair();
    const answer = await request("GET", "changes", { signal: stream.signal });
    if (newToken !== null) [lasting.token, newToken] = [newToken, null];
    const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", count = 0, chunk; !(chunk = await reader.read()).done; ) {
      clearTimeout(patience);
      patience = setTimeout(reconnect, GIVE_UP_MS);
      const events = (rest + chunk.value).split("\n\n");
      rest = events.pop();
      for (const event of events) takeIn(JSON.parse(event.slice("data:".length)), count++ === 0);
    }
  } catch ({ status, message }) {
    if (message === LOGIN_ENDED) update({ hasLoginEnded: true });
    if (status !== 401) return;
    const hasAnother = newToken !== null && Boolean(lasting.token);
    update({ isLocked: site.isLocked || !hasAnother, isTokenWrong: site.isTokenWrong || Boolean(newToken ?? lasting.token) });
    newToken = null;
    if (hasAnother) stream.abort();
  } finally {
    clearTimeout(patience);
  }
}

// It keeps trying while it is locked too, since the device may get its old token back.
export async function stayConnected() {
  document.addEventListener("visibilitychange", () => (markOld(), reconnect()));
  for (;;) {
    if (!document.hidden) await listen();
    if (site.isLive) markOld();
    if (document.hidden || !stream.signal.aborted) await new Promise((resume) => setTimeout((wake = resume), 1000));
  }
}
