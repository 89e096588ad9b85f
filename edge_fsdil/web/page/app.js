// What is around the screens: the address, the tabs, signing in, the device's notices and the steps of the first start.

import { StartForm } from "./classifier.js";
import { Button, Card, Field, Form, PAGE_FAILED, Sheets, Toasts, closeSheets, html, notice, problemNotice, quiet, toastProblem } from "./controls.js";
import { useEffect, useErrorBoundary, useLayoutEffect, useState } from "./controls.js";
import { LOGIN_ENDED, names, redraw, remembered, send, site, stayConnected, tryCode, tryToken } from "./device.js";
import { HistoryScreen, useRemovedViews } from "./history.js";
import { RegionEditor, RegionsScreen } from "./regions.js";
import { CameraForm, ClassifierScreen, SetupScreen, changeCamera } from "./setup.js";
import { TeachScreen } from "./teach.js";
import { ViewScreen, WatchScreen } from "./watch.js";
import { count, go, link } from "./words.js";

const STEPS = ["Camera", "Region", "Classes", "First lesson"];
const SCREENS = new Map([
  ["start", { Screen: StartScreen }],
  ["watch", { Screen: WatchScreen, words: "Watch", icon: "M2 12s3.6-7 10-7 10 7 10 7-3.6 7-10 7S2 12 2 12zM9 12a3 3 0 1 0 6 0 3 3 0 1 0-6 0" }],
  ["view", { Screen: ViewScreen, tab: "watch" }],
  ["teach", { Screen: TeachScreen, words: "Teach", icon: "m2 9 10-5 10 5-10 5zM6 11.5V17c3 3 9 3 12 0v-5.5" }],
  ["history", { Screen: HistoryScreen, words: "History", icon: "M3 12a9 9 0 1 0 18 0 9 9 0 1 0-18 0M12 7v5l3 3" }],
  ["setup", { Screen: SetupScreen, words: "Set up", icon: "M3 7h10m4 0h4M3 17h4m4 0h10M13 7a2 2 0 1 0 4 0 2 2 0 1 0-4 0M7 17a2 2 0 1 0 4 0 2 2 0 1 0-4 0" }],
  ["regions", { Screen: RegionsScreen, tab: "setup" }],
  ["classifier", { Screen: ClassifierScreen, tab: "setup" }],
]);

// The step follows from what the device has, so a reload or another phone continues where it was.
function firstStep() {
  if (!names("views").length) return names("cameras").length ? 2 : 1;
  return Object.values(site.classifiers).some(({ started }) => started) ? 4 : 3;
}

function StartScreen({ back }) {
  const [[camera], [classifier], views] = [names("cameras"), names("classifiers"), names("views")];
  const hasPast = useRemovedViews().length > 0;
  const step = back && firstStep() === 3 ? 2 : firstStep();
  return html`
    <ol class="steps" aria-label="Steps">${STEPS.map((name, index) => html`
      <li class=${index < step ? "reached" : ""} aria-current=${index + 1 === step && "step"}>${name}</li>`)}
    </ol>
    ${step === 1 && html`<div class="narrow"><${Card} title="Which camera should it watch?"><${CameraForm} /><//></div>`}
    ${step === 2 && html`
      <${RegionEditor} key=${camera} camera=${camera} view=${views.length === 1 ? views[0] : null} onDone=${() => go("start")} />
      <${Button} class="back" action=${() => changeCamera(camera)}>Change the camera<//>`}
    ${step === 3 && html`<div class="narrow">
      <${StartForm} classifier=${classifier} /><a class="back" href=${link("start", { back: 1 })}>Change the region</a>
    </div>`}
    ${step === 4 && html`<${TeachScreen} classifier=${classifier} />`}
    ${step < 3 && hasPast && html`<a class="back" href=${link("history")}>The history of earlier views</a>`}`;
}

function SignIn() {
  const [token, setToken] = useState("");
  return html`<div class="narrow"><${Card} title="Welcome"><${Form} action=${() => tryToken(token)}>
    ${site.isCodeSpent && problemNotice("That code has been used, or is too old.")}
    ${site.isTokenWrong && problemNotice("That is not this device's token.")}
    <${Field} label="This device's token" type="password" autocomplete="current-password" autofocus value=${token} set=${setToken}
      hint="Or scan a new code: edge-fsdil serve --pair prints one on the device." />
    <button class="main">Open</button>
  <//><//></div>`;
}

// The device keeps shots in memory only, so a restart cannot know that it has lost some. The page can.
function useLostShots() {
  const [[before, remember], [lost, setLost]] = [remembered("waiting shots", {}), remembered("lost shots", null)];
  const now = { shots: site.work.shots.length, versions: Object.values(site.classifiers).map(({ version }) => version).join() };
  useEffect(() => {
    if (!before.shots || now.shots || now.versions !== before.versions || site.work.lesson.status !== "idle") return;
    const text = `The ${count(before.shots, "waiting shot")} went while this page was not connected. A restart of the device drops them.`;
    setLost({ id: Date.now(), text });
  }, [site.connection]);
  useEffect(() => remember(now), [now.shots, now.versions]);
  return lost;
}

const changedCertificate = ({ host, port, fingerprint }) => notice(
  [`${host}:${port} shows another certificate, so nothing is sent to it. Frigate makes a new one with each update, and a camera when it is reset. If neither happened, someone may pose as it.`,
    html`<small>SHA-256: ${fingerprint}</small>`],
  html`<${Button} class="small" action=${() => send("PUT", "cameras/certificate", {}, { fingerprint })}>Accept it<//>`);

function Banners() {
  const [[seen, setSeen], { notices, lesson }] = [remembered("seen notices", []), site.work];
  const all = [...notices, lesson.lost && { id: lesson.error, text: lesson.error }, useLostShots()];
  const dismiss = (id) => html`<button class="icon" aria-label="Dismiss" onClick=${() => setSeen([...seen, id])}>×</button>`;
  return html`<div id="banners">
    ${site.about.problem && notice(`${site.about.problem} The last good settings stay in use.`)}
    ${site.about.certificates.map(changedCertificate)}
    ${all.map((one) => one && !seen.includes(one.id) && notice(one.text, dismiss(one.id)))}
  </div>`;
}

function Main({ children }) {
  const [error] = useErrorBoundary((error) => reportError(error));
  const focus = () => (document.querySelector("main [autofocus]") ?? document.querySelector("main")).focus({ preventScroll: true });
  useLayoutEffect(() => (focus(), scrollTo(0, 0), closeSheets), []);
  return html`<main tabindex="-1">${error ? problemNotice(PAGE_FAILED) : children}</main>`;
}

function currentScreen() {
  if (site.isLocked || !site.heard) return { Screen: site.isLocked ? SignIn : () => quiet("Connecting to the device…") };
  const [, wanted, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  const name = SCREENS.has(wanted) ? wanted : "watch";
  if (name === "start" || name === "history" || firstStep() > (name === "watch" ? 3 : 2)) return { tab: name, query, ...SCREENS.get(name) };
  history.replaceState(null, "", link("start"));
  return SCREENS.get("start");
}

function App() {
  const [, setDrawing] = useState();
  useLayoutEffect(() => addEventListener("redraw", setDrawing), []);
  useEffect(() => toastProblem(null), [location.hash, site.connection, Object.values(site.cameras).map(({ status }) => status).join()]);
  const { Screen, tab, query } = currentScreen();
  const { camera, view, classifier, seconds, until, back, way } = Object.fromEntries(new URLSearchParams(query));
  const place = [location.hash.split("?")[0], camera, view, classifier, back, way].join(); // another time keeps the focus
  const isOpen = Boolean(site.heard) && !site.isLocked;
  return html`<div class=${isOpen && !site.isLive ? "old" : ""}>
    <header>
      <span id="brand">edge-fsdil</span>
      <nav aria-label="Screens" hidden=${!isOpen || !(names("views").length || tab === "history")}>${[...SCREENS].map(([name, { words, icon }]) => words && html`
        <a href=${link(name)} aria-current=${name === tab ? "page" : null}><svg viewBox="0 0 24 24" aria-hidden="true"><path d=${icon} /></svg>${words}</a>`)}
      </nav>
      <span id="link" role="status">${isOpen && (site.isLive ? "Live" : `No connection. As of ${new Date(site.heard).toLocaleTimeString()}`)}</span>
    </header>
    ${site.hasLoginEnded && problemNotice(LOGIN_ENDED)}${isOpen && html`<${Banners} />`}
    <${Main} key=${isOpen && place}><${Screen} ...${{ camera, view, classifier, seconds, until, back, way }} /><//>
    <${Toasts} /><${Sheets} />
  </div>`;
}

function takeLinkedToken() {
  const [, kind, secret] = location.hash.match(/^#(token|pair)=(.*)/) ?? [];
  if (!kind) return;
  history.replaceState(null, "", location.pathname);
  (kind === "pair" ? tryCode : tryToken)(new URLSearchParams(`secret=${secret.replaceAll("+", "%2B")}`).get("secret"));
}

addEventListener("hashchange", () => (takeLinkedToken(), redraw()));
takeLinkedToken();
preact.render(html`<${App} />`, document.body);
stayConnected();
