// The shots that wait, learning from them, and the ways out when a lesson is refused.

import { ClassButtons } from "./classifier.js";
import { Button, Card, Field, Form, confirm, dot, html, notice, quiet, sheet, toast, useEffect, useState } from "./controls.js";
import { OwnerError, classesOf, pictureKey, redraw, remembered, send, shotsWhere, site, until } from "./device.js";
import { HeldPicture } from "./pictures.js";
import { Report, Suspects, suspectWords } from "./report.js";
import { clockTime, colorOf, count, link, percent, quoted, titleOf } from "./words.js";

const MOST_THUMBS = 15;
const POOR_PERCENT = 70;

// Shots

// The device cannot bring a shot back, so a dropped one is only hidden until its Undo has gone or a lesson starts.
const dropped = new Map(); // by key: the function that drops it on the device
const finishDropping = () => Promise.all([...dropped.values()].map((finish) => finish()));
addEventListener("pagehide", finishDropping);

export const waitingShots = (classifier) => shotsWhere("classifier", classifier).filter((shot) => !dropped.has(pictureKey(shot)));
const shotsOf = (classifier, label) => waitingShots(classifier).filter((shot) => shot.label === label);
const jobOf = (classifier) => (site.work.lesson.classifier === classifier ? site.work.lesson : { results: {}, warnings: [] });
const moves = (classifier, from, to) => shotsOf(classifier, from).map((shot) => [shot, to]);
const swaps = (classifier, one, other) => [...moves(classifier, one, other), ...moves(classifier, other, one)];

// A running lesson has its own copy of the shots, so it would not learn a change to them.
function requireIdle(classifier) {
  if (jobOf(classifier).status === "running") throw new OwnerError("These shots are being learned. Wait for the lesson to end, or skip its refining.");
}

// `pairs` are [picture, class].
export function relabel(classifier, pairs) {
  if (pairs.some(([picture]) => site.work.shots.some(({ id }) => id === picture.id))) requireIdle(classifier);
  return send("PUT", "shots", {}, { labels: Object.fromEntries(pairs.map(([{ id }, label]) => [id, label])) });
}

async function move(classifier, pairs) {
  await relabel(classifier, pairs);
  toast(`Moved ${count(pairs.length, "shot")}.`, { undo: () => relabel(classifier, pairs.map(([shot]) => [shot, shot.label])) });
}

function dropOne(shot) {
  requireIdle(shot.classifier);
  const key = pictureKey(shot);
  const isThere = () => site.work.shots.some((other) => pictureKey(other) === key);
  let sent = null;
  async function dropOnDevice() {
    if (isThere()) await send("DELETE", `shots/${shot.id}`).then(() => until(() => !isThere()), () => {}); // if that fails, it shows again
    dropped.delete(key);
    redraw();
  }
  dropped.set(key, () => (sent ??= dropOnDevice()));
  function undo() {
    if (sent) throw new OwnerError("That shot is gone, since a lesson has started.");
    dropped.delete(key);
  }
  toast("The shot is dropped.", { undo, onEnd: () => dropped.get(key)?.() });
}

async function dropAll(classifier, label) {
  const shots = label ? shotsOf(classifier, label) : waitingShots(classifier);
  if (!(await confirm(`Drop ${count(shots.length, "shot")}?`, ["They cannot be brought back."], "Drop them"))) return;
  requireIdle(classifier);
  await send("DELETE", "shots", { classifier, label });
}

const showShot = (shot) => sheet(`A shot of “${shot.label}”`, ({ close }) => html`<${Form}>
  <div class="enlarged"><${HeldPicture} ...${shot} /></div>
  ${quiet(`From “${shot.view}” at ${clockTime(shot.time)}. If it shows another class, tap that.`)}
  <div class="choices">
    <${ClassButtons} classifier=${shot.classifier} except=${shot.label} verb="Move to" choose=${async (label) => close(await move(shot.classifier, [[shot, label]]))} />
    <${Button} class="danger" action=${() => close(dropOne(shot))}>Drop this shot<//>
  </div>
<//>`);

const changeShots = (classifier, label) => sheet(`The shots of “${label}”`, ({ close }) => {
  const others = classesOf(classifier).filter((other) => other !== label);
  const option = (words, pairs) => html`<${Button} action=${async () => close(await move(classifier, pairs))}>${words}<//>`;
  return html`<${Form}>
    ${others.map((other) => option(`Move all to “${other}”`, moves(classifier, label, other)))}
    ${others.map((other) => shotsOf(classifier, other).length > 0 && option(`Swap with “${other}”`, swaps(classifier, label, other)))}
    <${Button} class="danger" action=${async () => close(await dropAll(classifier, label))}>Drop them all<//>
  <//>`;
});

function ShotsRow({ classifier, label }) {
  const [shots, [most, setMost]] = [shotsOf(classifier, label), useState(MOST_THUMBS)];
  const isLocked = jobOf(classifier).status === "running";
  return html`<div class="group">
    <div class="row">
      <strong>${dot(colorOf(classifier, { label }))}${label}</strong>${quiet(shots.length ? count(shots.length, "shot") : "no shots yet")}
      ${shots.length > 0 && html`
        <${Button} class="small" label="Change the shots of ${label}" disabled=${isLocked} action=${() => changeShots(classifier, label)}>Change…<//>`}
    </div>
    <div class="thumbs">
      ${shots.slice(-most).map((shot) => html`
        <${Button} key=${pictureKey(shot)} class="thumb" label="A shot of ${label}" action=${() => showShot(shot)}><${HeldPicture} ...${shot} /><//>`)}
      ${shots.length > most && html`<${Button} class="small" action=${() => setMost(most + 2 * MOST_THUMBS)}>${shots.length - most} more<//>`}
    </div>
  </div>`;
}

// Learning

export function LessonCard({ classifier }) {
  const [{ conditions: domains }, job, { lesson }] = [site.classifiers[classifier], jobOf(classifier), site.work];
  const [[typed, setTyped], hasShots] = [remembered(`domain ${classifier}`, null), waitingShots(classifier).length > 0];
  const isUnfinished = hasShots && (job.status === "running" || !job.results[classifier]?.activated);
  const domain = typed ?? (isUnfinished ? job.domain : null) ?? (domains.length ? "" : "day");
  async function learn(afresh = false) {
    if (!domain.trim()) throw new OwnerError("Name the domain that these shots were taken in, such as day or night.");
    await finishDropping();
    await send("POST", "learn", { classifier }, { domain, afresh });
    await until(() => site.work.lesson !== lesson);
    setTyped(null);
  }
  const skip = html`<${Button} class="small" action=${() => send("DELETE", "learn")}>Skip the refining<//>`;
  const [isBusy, told] = [lesson.status === "running", outcome(classifier, job, learn)];
  const canSkip = isBusy && lesson.results[lesson.classifier]?.activated;
  return html`<${Card} title="The lesson">
    ${classesOf(classifier).map((label) => html`<${ShotsRow} key=${label} classifier=${classifier} label=${label} />`)}
    <${Form} action=${learn}>
      <div class="row end">
        <${Field} label="Domain" maxlength="100" placeholder="such as day, night or snow" list="domains" value=${domain} set=${setTyped} />
        <button class="main" disabled=${!hasShots || isBusy}>Learn</button>
      </div>
      <small>A domain is the papers' word for a condition, such as the light or weather of these shots. Teach each once, and it remembers them all.</small>
      <datalist id="domains">${domains.map((value) => html`<option value=${value} />`)}</datalist>
    <//>
    <div class="outcome" role="status">
      ${isBusy && job !== lesson && notice(`“${titleOf(lesson.classifier)}” is learning, and one lesson runs at a time.`, canSkip && skip)}
      ${told}
      ${job.status === "running" && html`
        ${quiet(canSkip ? "It is being refined. You may leave the page." : `${job.stage ?? "Starting"}…`)}
        <progress aria-label="Learning" key=${!job.done} ...${job.done > 0 && { value: job.done / job.total }} />
        ${canSkip && html`<div class="buttons">${skip}</div>`}`}
      ${notice(job.error)}${(told || job.status !== "done") && job.warnings.map(quiet)}
    </div>
  <//>`;
}

// It speaks of the lesson's version only while that is the one in use, or was refused with nothing newer in use.
function outcome(classifier, { status, results }, learn) {
  const [result, { version }] = [results[classifier], site.classifiers[classifier]];
  if (result?.version !== version) {
    const isRefused = result && !result.activated && status !== "running" && version < result.version;
    return isRefused && html`<${Refused} key=${result.version} ...${{ classifier, result, learn }} />`;
  }
  const { domain, activated, before, after, checked_images: checked, cautions, costs, suspects, report } = result;
  const cost = Object.entries(costs).filter(([, points]) => points >= 1).map(([name, points]) => `It may cost “${name}” about ${count(Math.round(points), "point")} of accuracy.`);
  const accuracy = after !== null && `It gets ${percent(after)} of ${count(checked, "test picture")} right${before === null ? "" : `, after ${percent(before)} before`}.`;
  const isPoor = after !== null && after < POOR_PERCENT;
  return html`<div class=${isPoor || !activated ? "notice" : "notice success"}>
    <span><strong>Learned “${domain}”, and it is in use.</strong> ${accuracy} ${isPoor && "That is poor. You can go back under Set up, Versions."} ${[...cost, ...cautions].join(" ")}</span>
    <a class="button" href=${link("watch")}>See it at work</a>
  </div>
  ${suspects.length > 0 && status === "running" && notice(`${suspectWords(suspects)} You can look once the refining ends, or is skipped.`)}
  ${suspects.length > 0 && status === "done" && html`<${Suspects} key=${version} classifier=${classifier} suspects=${suspects} />`}
  ${report?.classes.length > 1 && html`<${Report} classifier=${classifier} report=${report} />`}`;
}

function Refused({ classifier, result, learn }) {
  const shots = waitingShots(classifier).map(({ id, label }) => `${id} ${label}`).sort().join();
  const [refused, remember] = remembered(`refused ${classifier} ${result.version} ${result.seconds}`, shots);
  useEffect(() => remember(refused), []);
  if (shots !== refused || !shots) return shots && quiet("The shots have changed since the lesson was refused. Tap Learn to try these.");

  const { conditions: domains, stale } = site.classifiers[classifier];
  async function replace() {
    const lines = [`It forgets what it learned of ${quoted(domains)}, and learns from these shots alone.`, "You can go back under Set up, Versions."];
    if (await confirm("Replace the earlier lessons?", lines, "Replace them")) await learn(true);
  }
  const ways = [
    ...result.swapped.map((pair) => html`
      <${Button} action=${async () => (await relabel(classifier, swaps(classifier, ...pair)), learn())}>Swap ${quoted(pair)}, and learn<//>`),
    result.swapped.length > 0 && html`<${Button} action=${replace}>These are right: replace the earlier lessons<//>`,
  ];
  // After a change of region, the earlier lessons are the likelier to be wrong.
  return html`<div class="notice refused">
    <strong>This lesson is not in use.</strong>
    ${result.objections.map((text) => html`<p>${text}</p>`)}${quiet("Tap a shot to move or drop it.")}
    <div class="buttons">${stale.length ? ways.reverse() : ways}<${Button} action=${() => dropAll(classifier)}>Drop all shots<//></div>
  </div>
  ${result.suspects.length > 0 && !result.swapped.length && site.work.lesson.status === "done" && html`<${Suspects} classifier=${classifier} suspects=${result.suspects} />`}`;
}
