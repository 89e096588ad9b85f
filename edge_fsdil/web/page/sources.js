// Cameras to pick from a list: this device's, Home Assistant's and a Frigate's.

import { Button, Field, Form, html, problemNotice, quiet, sheet, useLoaded, useState } from "./controls.js";
import { get, send } from "./device.js";

const listed = (server) => send("POST", "cameras/listed", {}, server);
const inHomeAssistant = () => listed({ source: "homeassistant://" }).catch((error) => (error.status === 404 ? [] : Promise.reject(error)));

const cameraButtons = (title, cameras, choose) => cameras?.length > 0 && html`<div class="chips">${quiet(title)}${cameras.map((one) => html`
  <${Button} key=${one.source} action=${() => choose(one)}>${one.name}${one.available === false && " (no picture)"}<//>`)}
</div>`;

// `choose` gets a camera's `name` and `source`, and from Frigate its `user` and `password` too.
export function Sources({ choose }) {
  const [local, assistant] = [useLoaded(() => get("cameras/found"), []), useLoaded(inHomeAssistant, [])];
  return [cameraButtons("In Home Assistant:", assistant.data, choose), problemNotice(assistant.problem), cameraButtons("On this device:", local.data, choose)];
}

export const pickFromFrigate = () => sheet("A camera of Frigate", ({ close }) => {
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
