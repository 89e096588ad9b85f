// The Set up screen, and adding and changing a camera, with a test picture before anything is saved.

import { ClassesCard, VersionsCard } from "./classifier.js";
import { Button, Card, Field, Form, confirm, html, problemNotice, quiet, sheet } from "./controls.js";
import { useLoaded, useState, useTyped } from "./controls.js";
import { classesOf, get, names, request, send, site, until, viewsWhere } from "./device.js";
import { Picture } from "./pictures.js";
import { AcceptPosition, waitingWords } from "./regions.js";
import { ReadingsCard } from "./readings.js";
import { count, dotted, go, link, titleOf } from "./words.js";

const TURNS = [[0, "Not at all"], [90, "A quarter turn right"], [180, "Upside down"], [270, "A quarter turn left"]];

export function SetupScreen() {
  const classifiers = names("classifiers");
  const add = () => sheet("Add a camera", ({ close }) => html`<${CameraForm} onDone=${(camera) => (close(), go("regions", { camera }))} />`);
  const common = html`<${Card} title="Cameras">
    <ul class="list">${names("cameras").map(cameraRow)}</ul><div class="buttons"><${Button} action=${add}>Add a camera<//></div>
  <//><${ReadingsCard} /><${AutomationsCard} />`;
  if (classifiers.length === 1) return html`<div class="grid">
    <div class="stack">${common}<${ClassesCard} classifier=${classifiers[0]} /></div><${VersionsCard} classifier=${classifiers[0]} />
  </div>`;
  return html`<div class="grid"><div class="stack">${common}</div><${Card} title="Classifiers"><ul class="list">${classifiers.map((classifier) => html`<li class="row">
    <span><strong>${titleOf(classifier)}</strong><small>${classesOf(classifier).join(", ") || "No classes yet"}</small></span>
    <a class="button small" href=${link("classifier", { classifier })} aria-label="Classes and versions of ${titleOf(classifier)}">Classes and versions</a>
  </li>`)}</ul><//></div>`;
}

function AutomationsCard() {
  const { data: mqtt, reload } = useLoaded(() => get("mqtt"), [site.connection]);
  const allow = async (teach) => (await send("PUT", "mqtt", {}, { teach }), reload());
  return mqtt?.has_broker && html`<${Card} title="Automations"><div class="row">
    <span>Over MQTT they ${mqtt.teach ? "can" : "cannot"} correct a view or set a reading.<small>If you allow it, so can anyone who may write to the broker.</small></span>
    <${Button} class="small" action=${() => allow(!mqtt.teach)}>${mqtt.teach ? "Forbid it" : "Allow it"}<//>
  </div><//>`;
}

export const ClassifierScreen = ({ classifier }) => html`<a class="back" href=${link("setup")}>Set up</a>
  <div class="grid"><${ClassesCard} classifier=${classifier} /><${VersionsCard} classifier=${classifier} /></div>`;

export const changeCamera = (camera) => sheet(`Change “${camera}”`, ({ close }) => html`<${CameraForm} camera=${camera} onDone=${close} />`);

function cameraRow(camera) {
  const [{ source, status, shift, moved }, views] = [site.cameras[camera], viewsWhere("camera", camera).length];
  async function remove() {
    const lines = [`It is no longer watched${views ? `, and its ${count(views, "view")} and their waiting shots go with it` : ""}.`, "What was learned is kept."];
    if (await confirm(`Remove “${camera}”?`, lines, "Remove it")) await send("DELETE", "cameras", { camera });
  }
  return html`<li key=${camera}><strong>${camera}</strong><small>${dotted(source, status === "lost" && "no picture", shift > 0 && !moved && `moved by ${shift}%, and followed`)}</small>
    <div class="chips">
      <a class="button small" href=${link("regions", { camera })}>Views (${views})</a>
      <${Button} class="small" label="Change the camera ${camera}" action=${() => changeCamera(camera)}>Change<//>
      <${Button} class="small" label="Remove the camera ${camera}" action=${remove}>Remove<//>
      ${shift > 0 && html`<${AcceptPosition} camera=${camera} class="small" />`}
    </div>
  </li>`;
}

const freeName = () => ["camera", ...names("cameras").map((_, index) => `camera-${index + 2}`)].find((name) => !site.cameras[name]);

// For a new camera, or the one named. The device never tells a password, so an empty field keeps the stored one.
export function CameraForm({ camera, onDone }) {
  const blank = { source: "", user: null, password: "", rotation: 0 };
  const stored = camera ? { ...blank, name: camera, ...site.cameras[camera] } : blank;
  const { opened, typed, setTyped, bound } = useTyped(stored, { fps: 2, name: freeName() });
  const [test, setTest] = useState({});
  const pictureSettings = ({ source, user, password, rotation }) => JSON.stringify([source, user, password, rotation]);

  // Only what differs is sent: the rest may come from the site's settings, or have been changed by another meanwhile.
  function changesIn({ name, source, user, password, rotation, fps }) {
    const values = { name, source, user: user || null, password, rotation: Number(rotation), fps: fps ? Number(fps) : null };
    return Object.fromEntries(Object.entries(values).filter(([key, value]) => value !== opened[key]));
  }

  async function showTest(values) {
    setTest({ isWaiting: true });
    const answer = await request("POST", "cameras/test", { query: { camera }, body: changesIn(values) }).finally(() => setTest({}));
    setTest({ file: await answer.blob(), settings: pictureSettings(values) });
  }

  async function save() {
    const [changes, views] = [changesIn(typed), viewsWhere("camera", camera).length];
    const isOtherPicture = views > 0 && ("source" in changes || "rotation" in changes);
    const lines = [
      "source" in changes && `The regions of its ${count(views, "view")} stay where they are. If the picture differs, their answers are wrong until you move them and teach again.`,
      "rotation" in changes && "Its views turn with the picture. What they show turns too, so teach them again.",
      "rotation" in changes && waitingWords(viewsWhere("camera", camera)),
    ];
    if (isOtherPicture && !(await confirm("Change the camera's picture?", lines, "Change it, and check the regions"))) return;
    const { name } = await send(camera ? "PATCH" : "POST", "cameras", { camera }, changes);
    await until(() => site.cameras[name]);
    onDone?.(name);
    if (isOtherPicture) go("regions", { camera: name });
  }

  // A picked camera brings its name, unless the owner has given one.
  function choose({ name, source, user = "", password = "" }) {
    const isNamed = camera || typed.name !== (typed.pickedName ?? freeName()) || site.cameras[name];
    const values = { ...typed, source, user, password, ...(!isNamed && { name, pickedName: name }) };
    setTyped(values);
    return showTest(values);
  }
  const isOfAssistant = typed.source.startsWith("homeassistant://");
  const passwordHint = opened.has_password ? (typed.source === opened.source ? "unchanged" : "type it again") : "";
  return html`<${Form} action=${save}>
    ${!viewsWhere("camera", camera).length && html`<${Sources} choose=${choose} />`}
    <${Field} label="Address" ...${bound("source")} required inputmode="url" placeholder="rtsp://192.168.1.20/stream"
      hint=${!isOfAssistant && "An rtsp:// or http:// address from the camera's manual. A smaller stream is enough."} />
    <div class="buttons"><${Button} class="small" action=${() => pickFromFrigate().then((one) => one && choose(one))}>Pick from Frigate…<//></div>
    <div class="pair" hidden=${isOfAssistant}>
      <${Field} label="User" ...${bound("user")} />
      <${Field} label="Password" ...${bound("password")} type="password" autocomplete="new-password" placeholder=${passwordHint} />
    </div>
    <${Field} label="Name" ...${bound("name")} required maxlength="100" />
    <details><summary>More settings</summary><div class="pair">
      <${Field} label="Turn the picture" ...${bound("rotation")} options=${TURNS} />
      <${Field} label="Looks per second" ...${bound("fps")} type="number" inputmode="decimal" min="0.0001" max="1000" step="any" />
    </div></details>
    <div class="preview" role="status">
      ${test.isWaiting && [quiet("Asking the camera for a picture…"), html`<progress />`]}
      ${test.settings === pictureSettings(typed) && html`<${Picture} file=${test.file} alt="The test picture" />`}
    </div>
    <div class="buttons"><${Button} action=${() => showTest(typed)}>Show a test picture<//><button class="main">${camera ? "Save" : "Add this camera"}</button></div>
  <//>`;
}

// Cameras to pick from a list: this device's, Home Assistant's and a Frigate's.

const listed = (server) => send("POST", "cameras/listed", {}, server);
const inHomeAssistant = () => listed({ source: "homeassistant://" }).catch((error) => (error.status === 404 ? [] : Promise.reject(error)));

const cameraButtons = (title, cameras, choose) => cameras?.length > 0 && html`<div class="chips">${quiet(title)}${cameras.map((one) => html`
  <${Button} key=${one.source} action=${() => choose(one)}>${one.name}${one.available === false && " (no picture)"}<//>`)}
</div>`;

// `choose` gets a camera's `name` and `source`, and from Frigate its `user` and `password` too.
function Sources({ choose }) {
  const [local, assistant] = [useLoaded(() => get("cameras/found"), []), useLoaded(inHomeAssistant, [])];
  return [cameraButtons("In Home Assistant:", assistant.data, choose), problemNotice(assistant.problem), cameraButtons("On this device:", local.data, choose)];
}

const pickFromFrigate = () => sheet("A camera of Frigate", ({ close }) => {
  const [[typed, setTyped], [cameras, setCameras]] = [useState({ address: "", user: "", password: "" }), useState(null)];
  const bound = (key) => ({ value: typed[key], set: (value) => (setCameras(null), setTyped((old) => ({ ...old, [key]: value }))) });
  const { address, ...login } = typed;
  const list = async () => setCameras(await listed({ source: `frigate://${address.trim().replace(/^\w+:\/\//, "").split("/")[0]}`, ...login }));
  return html`<${Form} action=${list}>
    <${Field} label="Frigate's address" ...${bound("address")} required autofocus inputmode="url" placeholder="192.168.1.10:5000"
      hint="Port 5000 needs no login, and 8971 does. Between two apps of Home Assistant, it is ccab4aaf-frigate:5000." />
    <div class="pair"><${Field} label="User" ...${bound("user")} /><${Field} label="Password" ...${bound("password")} type="password" autocomplete="new-password" /></div>
    ${cameraButtons("Tap one:", cameras, (one) => close({ ...one, ...login })) || html`
      ${quiet(cameras && "It shows no camera to this user.")}<div class="buttons"><button class="main">List its cameras</button></div>`}
  <//>`;
});
