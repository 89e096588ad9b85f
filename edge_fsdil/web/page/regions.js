// Marking what to watch in a camera's picture: one view, or a whole row at once.

import { Button, Card, Field, Form, Segments, confirm, html, notice, quiet, toast, useRef, useState } from "./controls.js";
import { OwnerError, names, send, shotsWhere, site, until, viewsWhere } from "./device.js";
import { boxAround, clamp, cornersApart, cornersOf, distance, isConvex, isSlanted, joinRow, regionOf, splitRow } from "./geometry.js";
import { CameraPicture, Handles, viewCorners, visiblePart } from "./pictures.js";
import { count, go, link, quoted, titleOf } from "./words.js";

const MOST_BAYS = 100;
const HINTS = { row: "Drag the four corners to the corners of the whole row: of parking bays, or of a meter's digits.", whole: "It watches all of the picture." };

export function RegionsScreen({ camera, view }) {
  const [backTo, setBackTo] = useState(view);
  if (!site.cameras[camera]) return html`<${Card} title="This camera is gone"><a class="button" href=${link("setup")}>Back to Set up</a><//>`;
  function onDone({ renamed, classifier }) {
    if (renamed && renamed[0] === backTo) setBackTo(renamed[1]);
    if (classifier && !site.classifiers[classifier]?.started) go("teach", { classifier });
  }
  return html`<a class="back" href=${site.views[backTo] ? link("view", { view: backTo }) : link("setup")}>Back</a>
    <${RegionEditor} camera=${camera} view=${view} onDone=${onDone} />`;
}

// An edit holds the form's values, and under `opened` what they were at first. Its `views` are those that exist already.
function editOf(views, [x, y, width, height] = [0, 0, 1, 1]) {
  const { region, classifier = null } = site.views[views[0]] ?? {};
  const corners = cornersOf(region ?? [x + width / 4, y + 0.3 * height, width / 2, 0.4 * height]);
  const shape = views.length && !region ? "whole" : isSlanted(region) ? "slanted" : "box";
  const row = views.length > 1 && { name: stemOf(views[0]), shape: "row", corners: joinRow(views.map(viewCorners)), bays: views.length, isAcross: true };
  const opened = { views, name: views[0] ?? "", classifier, shape, corners, bays: 5, isAcross: null, ...row };
  return { ...opened, opened };
}

export function RegionEditor({ camera, view, onDone }) {
  const [views, scroller] = [viewsWhere("camera", camera), useRef()];
  const [edit, setEdit] = useState(() => (site.views[view] ? editOf([view]) : views.length ? null : editOf([])));
  const change = (changes) => setEdit((old) => ({ ...old, ...changes }));
  const open = (own) => setEdit(editOf(own, visiblePart(scroller.current)));
  const finish = (outcome = {}) => (setEdit(null), onDone(outcome));
  const isDrawn = edit && edit.shape !== "whole";

  // A row is split along its longer side, unless the owner has said otherwise.
  const { clientWidth = 16, clientHeight = 9 } = scroller.current ?? {};
  const side = (...ends) => distance(...ends.map((end) => [clientWidth * edit.corners[end][0], clientHeight * edit.corners[end][1]]));
  const isAcross = edit && (edit.isAcross ?? side(0, 1) + side(3, 2) >= side(0, 3) + side(1, 2));
  const isSplit = edit?.shape === "row" && isConvex(edit.corners);
  const parts = isSplit ? splitRow(edit.corners, clamp(Math.round(edit.bays), 1, MOST_BAYS), isAcross) : [edit?.corners];
  return html`<div class="split">
    <${Card}><${CameraPicture} camera=${camera} views=${views.filter((own) => !edit?.views.includes(own))} look=${() => ({})}
      onTap=${(own) => edit || open([own])} focus=${isDrawn && edit.corners} focusKey=${edit?.opened} scrollerRef=${scroller}>
      ${isDrawn && html`<${Handles} corners=${edit.corners} parts=${parts} isSlanted=${edit.shape !== "box"} set=${(corners) => change({ corners })} />`}
    <//><//>
    ${edit ? html`<${Card}><${ViewForm} ...${{ camera, edit, parts, isAcross, change, open, finish }} /><//>` : html`
      <${Card} title="What “${camera}” watches">
        ${quiet("A view is one thing to watch, such as a gate or a parking bay. Tap one to move, rename or remove it.")}
        <div class="tiles">${views.map((own) => html`<${Button} key=${own} label="Change ${own}" action=${() => open([own])}>${own}<//>`)}</div>
        <div class="buttons"><${Button} class="main" action=${() => open([])}>Add views<//></div>
      <//>`}
  </div>`;
}

function ViewForm({ camera, edit, parts, isAcross, change, open, finish }) {
  const { views, shape } = edit;
  const back = html`<${Button} action=${() => finish()}>Cancel<//>`;
  if (!edit.isSaving && views.some((view) => !site.views[view])) return notice("This view was removed or renamed meanwhile.", back);

  // Another row on a camera is likely to be like the first, but a single view is not.
  const neighbour = site.views[viewsWhere("camera", camera).findLast(stemOf)];
  const spare = site.about.spare_classifiers.filter((name) => !site.classifiers[name]);
  const namesake = spare.find((name) => name.toLowerCase() === edit.name.trim().toLowerCase()); // of a view that was removed
  const classifier = edit.classifier ?? namesake ?? (shape === "row" && neighbour ? neighbour.classifier : "");
  const known = [...names("classifiers").map((name) => [name, `The same as “${titleOf(name)}”`]), ...spare.map((name) => [name, `What “${name}” learned before`])];
  const shapes = [["box", "Box"], ["slanted", "Slanted"], !views.length && ["row", "Row"], ["whole", "Whole picture"]].filter(Boolean);
  const [row, isNamed] = [views.length === 1 ? rowOf(views[0]) : [], views.length < 2];
  const saving = (work) => async () => {
    change({ isSaving: true });
    const outcome = await work().finally(() => change({ isSaving: false }));
    if (outcome) finish(outcome);
  };
  async function save() {
    if (shape !== "whole" && !isConvex(edit.corners)) throw new OwnerError("The corners cross, or enclose nothing. Drag them apart, each to its own side.");
    const regions = shape === "whole" ? [null] : parts.map((corners) => regionOf(corners, shape !== "box"));
    return views.length ? changeViews(camera, edit, regions) : addViews(camera, edit.name, regions, classifier || null, shape === "row");
  }
  const reshape = (chosen) => change({ shape: chosen, corners: chosen === "box" ? cornersOf(boxAround(edit.corners)) : edit.corners });
  return html`<${Form} action=${saving(save)} about=${edit.corners}>
    <h2>${views.length ? `Change ${views.length > 1 ? "the row " : ""}“${edit.opened.name}”` : "Mark what to watch"}</h2>
    ${views.length < 2 && html`<${Segments} label="Shape" options=${shapes} value=${shape} set=${reshape} />`}
    ${quiet(HINTS[shape] ?? "Drag the corners close around the part that changes.")}
    ${row.length > 1 && html`<${Button} class="small" action=${() => open(row)}>Change the whole row of ${row.length}<//>`}
    ${shape === "row" && html`<div class="row end">
      <${Field} label="Views in the row" type="number" inputmode="numeric" required min="2" max=${MOST_BAYS} value=${edit.bays} set=${(bays) => change({ bays })} />
      <${Button} action=${() => change({ isAcross: !isAcross })}>Split the other way<//>
    </div>`}
    ${isNamed && html`<${Field} label="Name" required maxlength="90" placeholder="such as gate, bay or digit" value=${edit.name} set=${(name) => change({ name })} />`}
    ${isNamed && known.length > 0 && html`<${Field} label="Its classes" options=${[["", "New ones, named next"], ...known]} value=${classifier}
      set=${(name) => change({ classifier: name })} hint="Views with the same classes share a classifier: a lesson in one teaches all." />`}
    <div class="buttons">
      ${views.length > 0 && html`<${Button} class="danger" action=${saving(() => removeViews(views))}>Remove<//>`}
      ${names("views").length > 0 && back}<button class="main">Save</button>
    </div>
  <//>`;
}

// For a camera that has moved. The old position cannot be had back, so it asks first.
export function AcceptPosition({ camera, ...rest }) {
  async function accept() {
    const lines = ["Where it points now becomes its place, and its regions move along. Every lesson and shot is kept. A view that has left the picture is paused.", "If it was only knocked, turn it back instead."];
    if (!(await confirm(`Accept the new position of “${camera}”?`, lines, "Accept it"))) return;
    const { paused } = await send("POST", "position", { camera }, {});
    toast(paused.length ? `Paused, since no longer in the picture: ${quoted(paused)}.` : "Accepted. Check that the regions are in place.", { seconds: 30 });
  }
  return html`<${Button} action=${accept} ...${rest}>Accept the new position<//>`;
}

// Rows. The device knows only views, so a row is a run of numbered views in which each shares a side with the next.

const stemOf = (view) => view.match(/^(.*)-\d+$/)?.[1];

function rowOf(view) {
  if (!site.views[view] || stemOf(view) === undefined) return [];
  const alike = viewsWhere("camera", site.views[view].camera).filter((other) => stemOf(other) === stemOf(view));
  const row = [view];
  const touch = (one, other) => cornersApart(viewCorners(one), viewCorners(other)).length === 2;
  for (const other of alike.slice(0, alike.indexOf(view)).reverse()) if (touch(other, row[0])) row.unshift(other);
  for (const other of alike.slice(alike.indexOf(view) + 1)) if (touch(other, row.at(-1))) row.push(other);
  return row.length > 1 && joinRow(row.map(viewCorners)) ? row : [view];
}

// Saving. Each of these answers with what became of it, or with nothing if the owner thought better of it.

async function addViews(camera, name, regions, classifier, isRow) {
  const last = Math.max(0, ...names("views").filter((view) => stemOf(view) === name.trim()).map((view) => Number(view.split("-").at(-1))));
  const views = regions.map((region, index) => ({ name: isRow ? `${name.trim()}-${String(last + index + 1).padStart(2, "0")}` : name, region }));
  if (!name.trim()) throw new OwnerError("Give it a name, such as gate, bay or digit.");
  const added = await send("POST", "views", {}, { camera, classifier, views });
  await until(() => site.views[added.views[0]]);
  return { classifier: added.classifier };
}

export const waitingWords = (views) => {
  const waiting = views.flatMap((view) => shotsWhere("view", view)).length;
  return waiting > 0 && `The ${count(waiting, "shot")} waiting for a lesson will be dropped.`;
};

const patchView = async (view, changes) => (await send("PATCH", "views", { view }, changes)).name;

// Only what the owner has changed is sent, so that another's change to the rest stays.
async function changeViews(camera, edit, regions) {
  const { views, opened } = edit;
  const differs = (key) => String(edit[key]) !== String(opened[key]);
  const isMoved = differs("shape") || (edit.shape !== "whole" && ["corners", "bays", "isAcross"].some(differs));
  const [kept, surplus, old] = [views.slice(0, regions.length), views.slice(regions.length), views.map((view) => site.views[view])];
  const { conditions: domains = [], stale = [] } = site.classifiers[old[0].classifier] ?? {};
  const taught = isMoved ? domains.filter((domain) => !stale.includes(domain)) : [];
  const losses = [
    (isMoved || differs("classifier")) && waitingWords(views),
    taught.length > 0 && `It learned ${quoted(taught)} through the old region, and may need teaching again.`,
    differs("classifier") && domains.length > 0 && `It no longer uses what it learned of ${quoted(domains)}. That is kept, and you can choose it again here.`,
    surplus.length > 0 && `${quoted(surplus)} will be removed.`,
  ];
  if (losses.some(Boolean) && !(await confirm("Change the view?", losses, "Change it"))) return;
  const changes = { ...(differs("name") && { name: edit.name }), ...(differs("classifier") && { classifier: edit.classifier || null }) };
  const saved = [];
  for (const [index, view] of kept.entries()) saved.push(await patchView(view, { ...changes, ...(isMoved && { region: regions[index] }) }));
  for (const view of surplus) await send("DELETE", "views", { view });
  if (regions.length > views.length) await addViews(camera, edit.name, regions.slice(views.length), old[0].classifier, true);
  await until(() => site.views[saved[0]] && !site.views[surplus.at(-1)]);
  async function undo() {
    for (const [index, view] of saved.entries()) await patchView(view, { ...(isMoved && { region: old[index].region }), ...(differs("classifier") && { classifier: old[index].classifier }) });
  }
  if (isMoved ? regions.length === views.length : differs("classifier")) toast(isMoved ? "The region is changed." : "Its classes are changed.", { undo });
  return { renamed: [views[0], saved[0]] };
}

async function removeViews(views) {
  const lines = ["It is no longer watched. What was learned from it is kept.", waitingWords(views)];
  if (!(await confirm(views.length > 1 ? `Remove all ${views.length} views of the row?` : `Remove “${views[0]}”?`, lines, "Remove it"))) return;
  for (const view of views) await send("DELETE", "views", { view });
  return {};
}
