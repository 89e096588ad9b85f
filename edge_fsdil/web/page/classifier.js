// A classifier's classes and versions, and starting a new one.

import { Button, Card, Field, Form, Segments, askName, confirm, dot, html, notice, problemNotice, quiet, toast, useLoaded } from "./controls.js";
import { DIGITS, classesOf, get, remembered, send, shotsWhere, site, until } from "./device.js";
import { clockTime, colorOf, count, dotted, link, percent, quoted, titleOf, untaughtWords } from "./words.js";

const EXAMPLES = ["such as closed", "such as open"];
const KINDS = [["named", "My classes"], ["normal", "Normal alone"], ["digits", "A meter"]];
const READY_MADE = {
  normal: { classes: ["normal"], words: "For what you cannot show it, such as a leak. You teach only how it normally looks, and anything else reads “unknown”." },
  digits: { classes: DIGITS, words: "Each view is one digit, from 0 to 9. You teach it by typing the number that the meter shows." },
};
const ACTIONS = {
  init: "The start, before any lesson", learn: "Lesson", "start afresh": "Lesson in place of all before", correct: "Correction",
  "add class": "A class added", "remove class": "A class removed", "rename class": "A class renamed",
  "drop correction": "A correction dropped", merge: "Merged with another device's", adopt: "From the fleet",
};

// Starting

export function StartForm({ classifier }) {
  const starting = site.work.starting?.classifier === classifier ? site.work.starting : {};
  const [typed, setTyped] = remembered(`start ${classifier}`, { classes: starting.classes ?? ["", ""] });
  const change = (changes) => setTyped({ ...remembered(`start ${classifier}`, typed)[0], ...changes });
  const { data: offers = [], problem } = useLoaded(() => get("backbones"), [site.connection]);
  const { name: backbone, sizes = [] } = offers.find(({ name }) => name === typed.backbone) ?? offers[0] ?? {};
  const size = (sizes.find(({ pixels }) => pixels === Number(typed.size)) ?? sizes[0])?.pixels;
  const readyMade = READY_MADE[typed.kind];
  const classes = () => readyMade?.classes ?? typed.classes.filter((name) => name.trim());
  const start = (choice) => send("POST", "classifiers", { classifier }, { classes: classes(), ...choice });
  const startSmall = () => (change({ backbone: starting.fallback, size: null }), start({ backbone: starting.fallback }));
  const { status, stage, done, total } = starting;
  return html`<${Card} title="Name the classes"><${Form} action=${() => start({ backbone, image_size: size || null })}>
    <${Segments} label="Kind of classes" options=${KINDS} value=${typed.kind ?? "named"} set=${(kind) => change({ kind })} />
    ${quiet(readyMade?.words ?? "What can it be? Give each class a short name. You can add more later.")}
    <div class="pair" hidden=${Boolean(readyMade)}>${typed.classes.map((name, index) => html`<${Field} label="Class ${index + 1}" maxlength="100" placeholder=${EXAMPLES[index]}
      value=${name} set=${(value) => change({ classes: typed.classes.map((old, other) => (other === index ? value : old)) })} />`)}</div>
    <div class="buttons" hidden=${Boolean(readyMade)}><${Button} class="small" action=${() => change({ classes: [...typed.classes, ""] })}>Another class<//></div>
    <details><summary>Backbone and detail</summary>
      <${Field} label="Backbone" options=${offers.map(({ name, words }) => [name, words])} value=${backbone} set=${(name) => change({ backbone: name, size: null })} />
      <${Field} label="Detail" options=${sizes.map(({ pixels, words }) => [pixels, pixels ? `${pixels} pixels: ${words}` : words])} value=${size}
        set=${(pixels) => change({ size: pixels })} hint="Each region is scaled to a square of this size. Neither can be changed later." />
    </details>
    ${problemNotice(problem)}
    ${status === "failed" && notice(starting.error, starting.fallback && html`<${Button} class="main" action=${startSmall}>Use the small backbone<//>`)}
    ${status === "running" && html`
      <p role="status"><strong>${stage}</strong>${done > 0 && ` ${Math.round(done / 1e6)}${total ? ` of about ${Math.round(total / 1e6)}` : ""} MB`}</p>
      <progress key=${!done} ...${done > 0 && total > 0 && { value: done / total }} />
      ${quiet("This is done once, and can take some minutes. You may leave the page.")}`}
    ${status !== "running" && status !== "done" && html`<div class="buttons"><button class="main">Continue</button></div>`}
  <//><//>`;
}

// Classes

const addClass = (classifier) => askName("A new class", "", async (name) => {
  const added = await send("POST", "classes", { classifier }, { name });
  await until(() => classesOf(classifier).includes(added.name));
  return added.name;
}, "It is recognised once it has had a lesson or a correction.");

export const ClassButtons = ({ classifier, choose, except, verb, withNew }) => html`
  ${classesOf(classifier).map((label) => label !== except && html`<${Button} key=${label} label=${verb && `${verb} ${label}`} action=${() => choose(label)}>
    ${dot(colorOf(classifier, { label }))}${label}
  <//>`)}
  ${withNew && html`<${Button} label="A new class" action=${() => addClass(classifier).then((label) => label && choose(label))}>New…<//>`}`;

export function ClassesCard({ classifier }) {
  const { started, classes, conditions: domains, backbone, image_size: size } = site.classifiers[classifier] ?? {};
  const rename = (label) => askName(`Rename “${label}”`, label, (name) => send("PATCH", "classes", { classifier, label }, { name }));
  async function remove(label) {
    const waiting = shotsWhere("classifier", classifier).filter((shot) => shot.label === label).length;
    const lines = ["What it learned of this class is forgotten. An earlier version brings it back.", waiting > 0 && `Its ${count(waiting, "waiting shot")} will be dropped.`];
    if (await confirm(`Remove “${label}”?`, lines, "Remove it")) await send("DELETE", "classes", { classifier, label });
  }
  return html`<${Card} title="The classes of “${titleOf(classifier)}”">${!started ? html`<a class="button" href=${link("teach", { classifier })}>Name them</a>` : html`
    <ul class="list">${classes.map((label) => html`<li class="row" key=${label}>
      <strong>${dot(colorOf(classifier, { label }))}${label}</strong>
      <${Button} class="small" label="Rename ${label}" action=${() => rename(label)}>Rename<//>
      ${classes.length > 1 && html`<${Button} class="small" label="Remove ${label}" action=${() => remove(label)}>Remove<//>`}
    </li>`)}</ul>
    ${quiet(domains.length > 0 && untaughtWords(classifier))}
    <div class="buttons"><${Button} action=${() => addClass(classifier)}>Add a class<//></div>
    ${quiet(`${domains.length ? `It has learned ${quoted(domains)}.` : "It has had no lesson yet."} It runs ${backbone} at ${size} pixels.`)}`}
  <//>`;
}

// Versions

// A lesson stores a quick version and then a refined one. They share a row, newest first.
function versionRows(versions) {
  const rows = versions.map((one, index) => {
    const quick = versions.slice(0, index).findLast(({ method }) => method);
    const isRefined = quick?.method === "lda" && one.method !== "lda" && !quick.objections.length;
    return { ...one, quick: isRefined && ["action", "parent", "domain", "images"].every((key) => one[key] === quick[key]) && quick };
  });
  return rows.filter(({ version }) => !rows.some(({ quick }) => quick?.version === version)).reverse();
}

export function VersionsCard({ classifier }) {
  const { started, version: active } = site.classifiers[classifier] ?? {};
  // The device checks every version's file for this list, so it is asked only when there is news.
  const news = [classifier, active, site.work.lesson.results[classifier]?.version, site.connection];
  const list = async (path) => (started ? get(path, { classifier }) : []);
  const { data: versions = [], problem, reload } = useLoaded(() => list("history"), news);
  const { data: corrections = [] } = useLoaded(() => list("correct"), news);
  const activate = (version) => send("POST", "rollback", { classifier }, { version });
  const pin = async ({ version, pinned }) => (await send("PUT", "pin", { classifier }, { version, pinned: !pinned }), reload());
  async function use({ version, objections, ...chosen }) {
    const now = versions.find((one) => one.active) ?? chosen;
    const lost = ["correction", "shot"].map((thing) => [now[`all_${thing}s`] - chosen[`all_${thing}s`], thing]).filter(([number]) => number > 0);
    const words = lost.length > 0 && ` That takes away ${lost.map((pair) => count(...pair)).join(" and ")}.`;
    if (objections.length && !(await confirm(`Use version ${version}, which was refused?`, objections, "Use it anyway"))) return;
    await activate(version);
    toast(`Version ${version} is in use.${words || ""}`, { undo: () => activate(active) });
  }
  async function drop({ version }) {
    const made = await send("DELETE", "correct", { classifier, version });
    toast("That correction is dropped, and all since is kept.", { undo: () => send("POST", "undo", { classifier }, { version: made.version }) });
  }
  const dropButton = (one) => html`<${Button} class="small" label="Drop the correction of version ${one.version}" action=${() => drop(one)}>Drop<//>`;
  const control = (info, words = "Use") => (info.active ? html`<span class="badge">In use${words !== "Use" && ", unrefined"}</span>`
    : !info.damaged && html`<${Button} class="small" label="Use version ${info.version}" action=${() => use(info)}>${words}<//>`);
  const row = (info) => html`<li class="row" key=${info.version}>
    <span><strong>${info.version}</strong> ${info.damaged ? "Damaged" : [ACTIONS[info.action] ?? info.action, info.domain].filter(Boolean).join(": ")}${info.label && `, to “${info.label}”`}${info.sender && `: ${info.sender}`}
      <small>${dotted(info.created && clockTime(Date.parse(info.created) / 1000, { second: "2-digit" }), info.images > 1 && count(info.images, "shot"),
        info.after !== null && `${percent(info.after)} right`, info.parent && `builds on ${info.parent}`, info.objections.length && "refused")}</small>
    </span>${info.quick && control(info.quick, "Unrefined")}${control(info)}
    ${corrections.some(({ version }) => version === info.version) && dropButton(info)}
    <${Button} class="small" label="${info.pinned ? "Unpin" : "Pin"} version ${info.version}" action=${() => pin(info)}>${info.pinned ? "Unpin" : "Pin"}<//>
  </li>`;
  const olderRow = (one) => html`<li class="row" key=${one.version}><span><strong>${one.version}</strong> Correction: ${one.domain}, to “${one.label}”</span>${dropButton(one)}</li>`;
  const older = corrections.filter(({ version }) => versions.length > 0 && !versions.some((one) => one.version === version)).reverse();
  async function publish() {
    const { version, taken_by: taken, refused_by: refused, no_answer: silent } = await send("POST", "publish", { classifier });
    const told = [["Taken by", taken], ["Refused by", Object.keys(refused)], ["No answer yet from", silent]].filter(([, devices]) => devices.length);
    toast(`Offered version ${version}. ${told.map(([words, devices]) => `${words} ${quoted(devices)}.`).join(" ")}`, { seconds: 30 });
  }
  return html`<${Card} title="Versions">
    ${quiet("Each lesson and correction makes one. Going back sets aside all that was learned since, and versions that are neither in use nor pinned are deleted in time.")}
    ${problemNotice(problem)}<ul class="list versions">${versionRows(versions).map(row)}${older.map(olderRow)}</ul>
    ${started && site.about.fleet && html`<div class="buttons"><${Button} action=${publish}>Publish to ${site.about.fleet}<//></div>`}
  <//>`;
}
