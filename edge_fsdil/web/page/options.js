// What an owner can ask of a view beyond its region: when it looks, how sure it must be, and what Home Assistant is told.

import { Check, Field, Form, html, quiet, sheet, toast, useState, useTyped } from "./controls.js";
import { classesOf, send, site, viewsWhere } from "./device.js";
import { count } from "./words.js";

const LOOKS = [["always", "All the time"], ["asked", "Only when asked"]];
const DEVICE_CLASSES = ["door", "garage_door", "window", "opening", "occupancy", "presence", "lock", "light", "moisture", "smoke", "running", "problem"];

// `changesOf` gives a view's changes from its settings. They go one by one, so the Undo covers those made before a failure too.
export async function changeOptions(views, changesOf, words) {
  const before = [];
  const undo = async () => {
    for (const [view, old] of before) await send("PATCH", "views", { view }, old);
  };
  try {
    for (const [view, old] of views.map((view) => [view, site.views[view]])) {
      const changes = changesOf(old);
      await send("PATCH", "views", { view }, changes);
      before.push([view, Object.fromEntries(Object.keys(changes).map((key) => [key, old[key]]))]);
    }
  } finally {
    if (before.length) toast(before.length < views.length ? `Only ${before.length} of ${views.length} views were changed.` : words, { undo });
  }
}

export const showOptions = (view) => sheet("Options", ({ close }) => {
  const { opened, typed, bound } = useTyped(site.views[view]);
  const [classes, alike] = [classesOf(opened.classifier), viewsWhere("classifier", opened.classifier)];
  const ownClass = (name) => classes.find((label) => label.toLowerCase() === name?.toLowerCase());
  const [isForAll, setForAll] = useState(false);
  const [percents, setPercents] = useState(new Map(Object.entries(opened.least_confidence).map(([label, share]) => [ownClass(label), +(100 * share).toFixed(4)])));
  const onClass = ownClass(typed.on_class) ?? classes.at(-1);

  // Only what the owner has changed is sent, unless the other views are to become like this one.
  async function save() {
    const least = classes.filter((label) => Number(percents.get(label))).map((label) => [label, +(percents.get(label) / 100).toFixed(6)]);
    const groups = [
      { look: typed.look }, { picture: typed.picture }, { least_confidence: Object.fromEntries(least) },
      { device_class: typed.device_class || null, on_class: typed.device_class ? onClass : null },
    ];
    const differs = (group) => Object.entries(group).some(([key, value]) => JSON.stringify(value) !== JSON.stringify(opened[key]));
    const changes = Object.assign({}, ...groups.filter((group) => isForAll || differs(group)));
    if (Object.keys(changes).length) await changeOptions(isForAll ? alike : [view], () => changes, "The options are changed.");
    close();
  }

  const kinds = [...new Set([...DEVICE_CLASSES, opened.device_class])].filter(Boolean).map((kind) => [kind, kind.replaceAll("_", " ")]);
  return html`<${Form} action=${save}>
    <${Field} label="It looks" options=${LOOKS} ...${bound("look")} hint=${typed.look === "asked" && "By “Look now”, here or from an automation."} />
    ${classes.length > 1 && html`<details open=${Object.keys(opened.least_confidence).length > 0}><summary>Least confidence</summary>
      ${quiet("Where a wrong answer is costly, it can say “unknown” unless it is this sure, in percent.")}
      <div class="pair">${classes.map((label) => html`<${Field} label=${label} type="number" inputmode="decimal" min="0" max="100" step="any" placeholder="any"
        value=${percents.get(label) ?? ""} set=${(value) => setPercents(new Map([...percents, [label, value]]))} />`)}</div>
    </details>`}
    <details open=${Boolean(opened.device_class) || opened.picture}><summary>Home Assistant and MQTT</summary>
      ${classes.length > 0 && html`<div class="pair">
        <${Field} label="Binary sensor" options=${[["", "none"], ...kinds]} ...${bound("device_class")} />
        ${typed.device_class && html`<${Field} label="It is on for" options=${classes} ...${bound("on_class")} value=${onClass} />`}
      </div>`}
      <${Check} ...${bound("picture")}>Send a picture of each change to the broker<//>
    </details>
    ${alike.length > 1 && html`<${Check} value=${isForAll} set=${setForAll}>Use these for all ${count(alike.length, "view")} with the same classes<//>`}
    <div class="buttons"><button class="main">Save</button></div>
  <//>`;
});
