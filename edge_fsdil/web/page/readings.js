// Readings: the number that several digit views show together. Setting one up, showing it, and typing what the meter shows.

import { Button, Card, Check, Field, Form, confirm, html, notice, problemNotice, quiet, sheet, toast } from "./controls.js";
import { useLoaded, useState, useTyped } from "./controls.js";
import { OwnerError, getFile, hasDigits, names, send, site, until, viewsWhere } from "./device.js";
import { boxAround, cornersOf, middleOf } from "./geometry.js";
import { CameraPicture, viewCorners } from "./pictures.js";
import { clockTime, count, dotted, untaughtWords } from "./words.js";

const UNITS = ["m³", "L", "gal", "ft³", "kWh"];
const MEASURED = [["", "Go by the unit"], "water", "gas", "energy"];
const MOST_DIGITS = 12;

export const readingOf = (view) => names("readings").find((reading) => site.readings[reading].views.includes(view));
const digitViews = () => names("views").filter((view) => hasDigits(site.views[view].classifier));
const valueWords = ({ value, decimals, unit }) => (value === null ? "No value yet" : `${value.toFixed(decimals)} ${unit}`.trim());

// Showing

export function ReadingCard({ reading, children }) {
  const { views, reason, seen, held_since: since } = site.readings[reading];
  const type = () => sheet(`The number of “${reading}”`, ({ close }) => site.readings[reading]?.views.every((view) => site.views[view])
    && html`<${TypeNumber} reading=${reading} onDone=${close} />`);
  return html`<section class="card">
    <h2 class="quiet">${reading}</h2>
    <div class="verdict"><p class="big">${valueWords(site.readings[reading])}</p>${children ?? html`<${Button} action=${type}>Type the number<//>`}</div>
    ${notice(reason && `${since ? `Held since ${clockTime(since)}` : "Waiting"}: ${reason}.${/\d/.test(seen) ? ` It reads ${seen}.` : ""}`)}
    ${[...new Set(views.map((view) => site.views[view]?.classifier))].map((classifier) => quiet(untaughtWords(classifier)))}
  </section>`;
}

// The picture is frozen, so that the number typed is that of the digits which are learned.
export function TypeNumber({ reading, onDone }) {
  const { views, decimals, may_fall: mayFall } = site.readings[reading];
  const [{ camera }, [number, setNumber], [takes, setTakes]] = [site.views[views[0]], useState(""), useState(0)];
  const shown = views.filter((view) => site.views[view].camera === camera);
  const { data: frozen, problem } = useLoaded(async () => {
    const { id } = await send("POST", "frozen", { camera });
    return { id, takes, file: await getFile(`frozen/${id}`) };
  }, [takes, site.connection, site.cameras[camera].status]);
  const isReady = frozen?.takes === takes && !problem;
  const setValue = (value, force) => send("PUT", "readings/value", { reading }, { value, force });

  function finish(words, before, results = {}) {
    async function undo() {
      for (const [classifier, { version }] of Object.entries(results)) await send("POST", "undo", { classifier }, { version });
      if (before !== null) await setValue(before);
    }
    toast(words, { undo: before !== null || Object.keys(results).length ? undo : undefined });
    setNumber("");
    onDone ? onDone() : setTakes(takes + 1);
  }
  async function teach() {
    const before = site.readings[reading].value;
    const { state, objections, results } = await send("POST", "readings/teach", { reading }, { number, frozen: shown.length === views.length ? frozen.id : null });
    if (!state) throw new OwnerError(`${objections.join(" ")} If your number is right, teach it again.`);
    const learned = Object.values(results).reduce((sum, { images }) => sum + images, 0);
    finish(`${learned ? `Learned ${count(learned, "digit")}.` : "It knew these digits."} The value is ${valueWords({ ...state, decimals })}.`, before, results);
  }
  async function onlySet() {
    const before = site.readings[reading].value;
    finish(`The value is ${valueWords({ ...(await setValue(number, false)), decimals })}.`, before);
  }
  return html`<${Form} action=${teach}>
    <${CameraPicture} camera=${camera} frozen=${frozen?.file ?? null} views=${shown} look=${() => ({})}
      focus=${cornersOf(boxAround(shown.flatMap(viewCorners)))} focusKey=${String(shown)} focusShare=${0.9} />
    ${problemNotice(site.cameras[camera].status === "ok" && problem)}
    <${Field} label="What does the meter show?" inputmode=${mayFall ? "text" : "decimal"} required maxlength="40" value=${number} set=${setNumber}
      hint="All ${count(views.length, "digit")} of this picture${decimals ? `, ${decimals} of them after the point` : ""}. For a wheel between two, type the one that it is leaving." />
    <div class="buttons">
      <${Button} action=${() => setTakes(takes + 1)}>New picture<//>
      <${Button} action=${onlySet} disabled=${!number.trim()}>Only set the value<//>
      <button class="main" disabled=${!isReady}>Teach these digits</button>
    </div>
  <//>`;
}

// Setting up

export function ReadingsCard() {
  const edit = (reading) => sheet(reading ? `Change “${reading}”` : "Add a reading", ({ close }) => html`<${ReadingForm} reading=${reading} onDone=${close} />`);
  async function remove(reading) {
    const lines = ["Its value is no longer sent. Its views, and what they learned, are kept."];
    if (await confirm(`Remove “${reading}”?`, lines, "Remove it")) await send("DELETE", "readings", { reading });
  }
  return (digitViews().length > 0 || names("readings").length > 0) && html`<${Card} title="Readings">
    ${quiet("A reading joins the views of a meter's digits into one number.")}
    <ul class="list">${names("readings").map((reading) => html`<li class="row" key=${reading}>
      <span><strong>${reading}</strong><small>${dotted(count(site.readings[reading].views.length, "digit"), site.readings[reading].unit)}</small></span>
      <${Button} class="small" label="Change the reading ${reading}" action=${() => edit(reading)}>Change<//>
      <${Button} class="small" label="Remove the reading ${reading}" action=${() => remove(reading)}>Remove<//>
    </li>`)}</ul>
    <div class="buttons"><${Button} action=${() => edit()}>Add a reading<//></div>
  <//>`;
}

// A new one starts with the unused digits of one camera, from left to right.
function unusedDigits(classifier) {
  const unused = (classifier ? viewsWhere("classifier", classifier) : digitViews()).filter((view) => !readingOf(view));
  const left = (view) => middleOf(viewCorners(view))[0];
  return unused.filter((view) => site.views[view].camera === site.views[unused[0]].camera).sort((one, other) => left(one) - left(other)).slice(0, MOST_DIGITS);
}

export function ReadingForm({ reading, classifier, onDone }) {
  const defaults = { views: unusedDigits(classifier), decimals: 0, unit: "m³" };
  const { opened, typed, bound } = useTyped({ name: reading, may_fall: false, ...site.readings[reading] }, defaults);
  const { views } = typed;
  async function save() {
    if (!views.length || views.length > MOST_DIGITS) throw new OwnerError(`Tap between 1 and ${MOST_DIGITS} digits, the leftmost first.`);
    const { name, unit, decimals, most_per_hour: rate, device_class: measured, may_fall: mayFall } = typed;
    const values = { name, views, unit, decimals: Number(decimals), most_per_hour: rate ? Number(rate) : null, device_class: measured || null, may_fall: mayFall };
    const changes = Object.fromEntries(Object.entries(values).filter(([key, value]) => JSON.stringify(value) !== JSON.stringify(opened[key] ?? null)));
    const losesValue = reading && opened.value !== null && ("decimals" in changes || views.length !== opened.views.length);
    if (losesValue && !(await confirm("Change its digits?", [`Its value, ${valueWords(opened)}, is forgotten and begins again.`], "Change them"))) return;
    const saved = await send(reading ? "PATCH" : "POST", "readings", { reading }, changes);
    await until(() => site.readings[saved.name]);
    onDone?.();
  }
  const toggle = (view) => bound("views").set(views.includes(view) ? views.filter((other) => other !== view) : [...views, view]);
  return html`<${Form} action=${save} about=${views}>
    <${Field} label="Name" ...${bound("name")} required maxlength="100" placeholder="such as water or gas" />
    ${quiet("Its digits, in the order that you read them. Tap one to take it out, or to add it at the end.")}
    <div class="chips">${[...new Set([...digitViews(), ...views])].map((view) => html`
      <button type="button" class="small" key=${view} aria-pressed=${views.includes(view)} onClick=${() => toggle(view)}>
        ${views.includes(view) && `${views.indexOf(view) + 1}: `}${view}
      </button>`)}
    </div>
    <div class="pair">
      <${Field} label="Decimals" ...${bound("decimals")} type="number" inputmode="numeric" required min="0" max=${views.length} />
      <${Field} label="Unit" ...${bound("unit")} maxlength="100" list="units" />
    </div>
    <datalist id="units">${UNITS.map((value) => html`<option value=${value} />`)}</datalist>
    <details><summary>More settings</summary><div class="pair">
      <${Field} label="Most per hour" ...${bound("most_per_hour")} type="number" inputmode="decimal" min="0.000001" step="any"
        placeholder="learned" hint="A faster rise is held back." />
      <${Field} label="It measures" ...${bound("device_class")} options=${MEASURED} />
    </div><${Check} ...${bound("may_fall")}>Its value may fall<//></details>
    <div class="buttons"><button class="main">${reading ? "Save" : "Add this reading"}</button></div>
  <//>`;
}
