// What the cameras see now: the whole site, and one view, whose wrong answers can be corrected.

import { ClassButtons } from "./classifier.js";
import { Button, Card, Form, confirm, dot, html, notice, problemNotice, quiet, sheet, toast, useLoaded } from "./controls.js";
import { classesOf, get, hasDigits, names, pictureKey, questionsOf, remembered, send, site, stateOf, until, viewsWhere } from "./device.js";
import { cornersOf } from "./geometry.js";
import { LastDay } from "./history.js";
import { showOptions } from "./options.js";
import { CameraPicture, HeldPicture } from "./pictures.js";
import { ReadingCard, readingOf } from "./readings.js";
import { AcceptPosition } from "./regions.js";
import { showWhy } from "./why.js";
import { clockTime, colorOf, count, dotted, go, link, percent, sentence, staleWords, stateWords, titleOf, untaughtWords, viewColor } from "./words.js";

const FEWEST_QUESTIONS = 4; // that are worth a notice

export function WatchScreen() {
  const [cameras, classifiers, views] = [names("cameras"), names("classifiers"), names("views")];
  const readings = names("readings").map((reading) => html`<${ReadingCard} key=${reading} reading=${reading} />`);
  if (views.length === 1 && cameras.length === 1 && !readings.length) return html`<${ViewScreen} key=${views[0]} view=${views[0]} />`;
  return html`${cameras.map(movedNotice)}${classifiers.map(advice)}
    <div class="counts">${readings}${classifiers.filter((classifier) => !viewsWhere("classifier", classifier).every(readingOf)).map(counts)}</div>
    <div class=${cameras.length > 1 ? "grid" : ""}>${cameras.map(cameraCard)}</div>`;
}

// The headline counts only the views that have a class, since the others could be in any.
function counts(classifier) {
  const states = viewsWhere("classifier", classifier).map((view) => ({ ...stateOf(view), name: stateWords(view) }));
  const kinds = [
    ...classesOf(classifier).map((label) => ({ name: label, label })),
    ...["unknown", "unavailable", "paused"].map((name) => ({ name, label: null, available: name === "unknown" })),
  ];
  const classified = states.filter(({ label }) => label !== null).length;
  const shown = kinds.map((kind) => ({
    name: kind.name,
    color: colorOf(classifier, kind),
    views: states.filter(({ label, name }) => label === kind.label && name === kind.name).length,
  })).filter(({ views }, index) => views || (index === 0 && classified && states.length > 1));
  const [first, ...rest] = shown;
  const headline = states.length === 1 ? first?.name : `${first?.views} ${classified ? `of ${classified} ` : ""}${first?.name}`;
  return first && html`<section class="card">
    <h2 class="quiet">${titleOf(classifier)}</h2>
    <p class="big">${dot(first.color)}${headline}</p>
    <div class="bar">${shown.map(({ color, views }) => html`<span style=${{ "--color": color, flex: views }} />`)}</div>
    <p class="legend">
      ${rest.map(({ color, views, name }) => html`<span>${dot(color)}${views} ${name}</span>`)}
      ${classified > 0 && classified < states.length && html`<span>(${states.length - classified} not counted above)</span>`}
    </p>
    ${quiet(untaughtWords(classifier))}
  </section>`;
}

function cameraCard(camera) {
  const views = viewsWhere("camera", camera);
  const tile = (view) => html`<a class="tile" key=${view} href=${link("view", { view })} style=${{ "--color": viewColor(view) }}>
    <small>${view}</small><strong>${stateWords(view)}</strong>${stateOf(view).available && stateOf(view).label === null && html`<small>${stateOf(view).reason}</small>`}
  </a>`;
  return html`<${Card} key=${camera} class="card camera" title=${camera}>
    <${CameraPicture} camera=${camera} views=${views} onTap=${(view) => go("view", { view })} />
    <div class="tiles">${views.length ? views.map(tile) : html`<a class="button" href=${link("regions", { camera })}>Mark what to watch</a>`}</div>
  <//>`;
}

const movedNotice = (camera) => site.cameras[camera]?.moved && notice(
  `“${camera}” has moved too far to be followed. Turn it back, or accept where it points now.`, html`<${AcceptPosition} camera=${camera} />`);

// What a classifier needs from its owner, for as long as it does.
function advice(classifier) {
  const { started, trouble, conditions: domains, stale } = site.classifiers[classifier];
  const views = viewsWhere("classifier", classifier);
  const unfamiliar = views.filter((view) => !site.cameras[site.views[view].camera]?.moved).map(stateOf).filter(({ drift, label }) => drift && label === null).length;
  const subject = names("classifiers").length > 1 ? `“${titleOf(classifier)}”` : "It";
  const teach = (words, label = "Teach") => notice(words, html`<a class="button" href=${link("teach", { classifier })}>${label}</a>`);
  if (trouble) return notice(`${subject} cannot run. ${trouble}`);
  if (!started) return teach(`${subject} has no classes to choose from yet.`, "Name them");
  if (hasDigits(classifier) && !domains.length) return teach(`${subject} has not been told the meter's number yet.`);
  if (!domains.length) return teach(`${subject} has had no lesson yet.`);
  if (stale.length) return teach(staleWords(stale));
  const where = names("views").length > 1 ? ` in ${count(unfamiliar, "view")} of “${titleOf(classifier)}”` : "";
  if (unfamiliar > 0) return teach(`The picture${where} has looked unfamiliar for a while. Has the light or the scene changed?`, "Teach a new domain");
  const asked = hasDigits(classifier) ? 0 : questionsOf(classifier).length;
  return asked >= FEWEST_QUESTIONS && notice(`${subject} was unsure of ${count(asked, "picture")}. Naming them teaches it.`,
    html`<a class="button" href=${link("teach", { classifier, way: "ask" })}>Name them</a>`);
}

export function ViewScreen({ view }) {
  if (!site.views[view]) return html`<${Card} title="This view is gone"><a class="button" href=${link("watch")}>See the others</a><//>`;
  const [{ camera, classifier, region, paused, look }, { label, best }] = [site.views[view], stateOf(view)];
  const pause = async () => (await send("PUT", "pause", { view }, { paused: !paused }), until(() => site.views[view]?.paused !== paused));
  const lookNow = async () => toast(`It has just seen “${(await send("POST", "look", { view })).state}”.`);
  const lookButton = !paused && html`<${Button} action=${lookNow}>Look now<//>`;
  return html`
    ${names("views").length + names("readings").length > 1 && html`<a class="back" href=${link("watch")}>All views</a>`}
    ${movedNotice(camera)}${advice(classifier)}
    <div class="split">
      <${Card}>
        <${CameraPicture} camera=${camera} views=${[view]} focus=${cornersOf(region)} focusKey=${String(region)} />
        <div class="verdict">
          <hgroup>
            ${quiet(view)}<h1 class="big">${dot(viewColor(view))}${stateWords(view)}</h1>
            ${quiet(stateDetail(view))}${quiet(untaughtWords(classifier))}
          </hgroup>
          <div class="chips">
            ${(label ?? best) && html`
              <${Button} action=${() => withPictureNow(view, correct)}>${label === null ? "Say what it is" : "That's wrong"}<//>
              ${site.classifiers[classifier].conditions.length > 0 && html`<${Button} action=${() => withPictureNow(view, showWhy)}>Why?<//>`}`}
            ${look === "asked" && lookButton}${paused && html`<${Button} class="main" action=${pause}>Resume<//>`}
          </div>
        </div>
      <//>
      <div class="stack"><${RecentPictures} view=${view} /><${LastDay} view=${view} /><div class="buttons">
        <a class="button" href=${link("teach", { classifier, view })}>Teach</a>
        <a class="button" href=${link("regions", { camera, view })}>Move or rename</a>
        ${look !== "asked" && lookButton}<${Button} key="pause" action=${pause}>${paused ? "Resume" : "Pause"}<//>
        <${Button} action=${() => showOptions(view)}>Options<//>
      </div></div>
    </div>`;
}

function stateDetail(view) {
  const { label, available, confidence, best, reason, since, looked } = stateOf(view);
  const [lastLook, isChoice] = [looked && `looked at ${clockTime(looked)}`, classesOf(site.views[view].classifier).length > 1];
  if (site.views[view].paused) return "It does not look until you resume it.";
  if (!available) return site.cameras[site.views[view].camera]?.status === "ok" ? "Getting the engine ready…" : "No picture from the camera.";
  if (label !== null) return dotted(isChoice && confidence !== null && `${percent(100 * confidence)} sure`, lastLook || `since ${clockTime(since)}`);
  const hasNearest = best && isChoice && site.classifiers[site.views[view].classifier].conditions.length > 0;
  return [reason, hasNearest && `nearest: ${best}`, lastLook].filter(Boolean).map(sentence).join(" ");
}

// Corrections

const correctionOf = (picture) => remembered(`corrected ${pictureKey(picture)}`, null);

function RecentPictures({ view }) {
  const { data: pictures = [], problem } = useLoaded(() => get("recent", { view }), [view, site.connection], 1500);
  function item(picture) {
    const [corrected] = correctionOf(picture);
    const [label, time] = [corrected ?? picture.label, clockTime(picture.time)];
    return html`<${Button} key=${pictureKey(picture)} class="recent" label="Correct “${label ?? "unknown"}” at ${time}" action=${() => correct(picture)}>
      <${HeldPicture} ...${picture} /><span>${dot(colorOf(site.views[view].classifier, { label }))}${label ?? "unknown"}</span>
      <small>${corrected ? "corrected" : time}</small>
    <//>`;
  }
  return html`<${Card} title="Recent pictures">
    ${problemNotice(site.isLive && problem) || quiet(pictures.length ? "Tap one that is wrong." : "The picture at each change of state shows here.")}
    <div class="strip">${[...pictures].reverse().map(item)}</div>
  <//>`;
}

// The device holds the picture first, so the one that is corrected is the one that the owner is shown. `use` says whether to keep it.
async function withPictureNow(view, use) {
  const picture = await send("POST", "recent", { view });
  if (!(await use(picture))) await send("DELETE", `shots/${picture.id}`).catch(() => {}); // it may have gone by itself
}

// A lesson that ends meanwhile makes the correction again, as a new version with the old time.
async function undoCorrection(classifier, version, isNewClass) {
  const versions = await get("history", { classifier });
  const { created } = versions.find((one) => one.version === version) ?? {};
  const remade = versions.find((one) => one.active && one.action === "correct" && one.created === created);
  const now = await send("POST", "undo", { classifier }, { version: remade?.version ?? version });
  if (isNewClass && versions.find((one) => one.version === now.version)?.action === "add class") await send("POST", "undo", { classifier }, { version: now.version });
}

async function correct(picture) {
  await send("PUT", `recent/${picture.id}`);
  const [{ classifier }, [before, remember]] = [site.views[picture.view], correctionOf(picture)];
  const classes = classesOf(classifier);
  async function choose(label) {
    const { version, fixed, reason, activated, objections } = await send("POST", "correct", { view: picture.view }, { label, picture: picture.id });
    if (!activated) {
      if (!(await confirm("This correction is not in use", objections, "Use it anyway"))) return false;
      await send("POST", "rollback", { classifier }, { version });
    }
    const undo = async () => (await undoCorrection(classifier, version, !classes.includes(label)), remember(before), toast("The correction is undone."));
    const now = activated ? { fixed, reason } : await get(`shots/${picture.id}/why`).then(({ prediction }) => ({ fixed: prediction.label === label, ...prediction }), () => ({}));
    remember(now.fixed ? label : before);
    toast(now.fixed ? `Corrected: that is “${label}”.` : `Noted, but it does not say “${label}” there yet${now.reason ? `: ${now.reason}` : ""}.`, { undo, seconds: 300 });
    return true;
  }
  return sheet("What is it really?", ({ close }) => html`<${Form}>
    <div class="enlarged"><${HeldPicture} ...${picture} /></div>
    <div class="row">
      ${quiet(`At ${clockTime(picture.time)} it said “${picture.label ?? "unknown"}”.`)}<${Button} class="small" action=${() => showWhy(picture)}>Why?<//>
    </div>
    <div class="choices"><${ClassButtons} classifier=${classifier} withNew choose=${async (label) => close(await choose(label))} /></div>
  <//>`);
}
