// The shots that wait, learning from them, and the ways out when a lesson is refused.

import { ClassButtons } from "./classifier.js";
import { Button, Card, Field, Form, confirm, dot, html, notice, quiet, sheet, toast, useEffect, useState } from "./controls.js";
import { OwnerError, classesOf, pictureKey, remembered, send, shotsWhere, site, stateOf, until, viewsWhere } from "./device.js";
import { HeldPicture } from "./pictures.js";
import { Advice, Report, Suspects, suspectWords } from "./report.js";
import { clockTime, colorOf, count, link, quoted, titleOf } from "./words.js";

const MOST_THUMBS = 15;
const UNLIKE = "unlike anything taught";

// Shots

export const waitingShots = (classifier) => shotsWhere("classifier", classifier);
const shotsOf = (classifier, label) => waitingShots(classifier).filter((shot) => shot.label === label);
const jobOf = (classifier) => (site.work.lesson.classifier === classifier ? site.work.lesson : { results: {}, warnings: [] });
const moves = (classifier, from, to) => shotsOf(classifier, from).map((shot) => [shot, to]);
const swaps = (classifier, one, other) => [...moves(classifier, one, other), ...moves(classifier, other, one)];

// `pairs` are [picture, class]. A lesson that is learning one of them begins again.
export const relabel = (pairs) => send("PUT", "shots", {}, { labels: Object.fromEntries(pairs.map(([{ id }, label]) => [id, label])) });

async function move(pairs) {
  await relabel(pairs);
  toast(`Moved ${count(pairs.length, "shot")}.`, { undo: () => relabel(pairs.map(([shot]) => [shot, shot.label])) });
}

async function dropOne(shot) {
  await send("DELETE", `shots/${shot.id}`);
  toast("The shot is dropped.", { undo: () => relabel([[shot, shot.label]]) });
}

async function dropAll(classifier, label) {
  const shots = label ? shotsOf(classifier, label) : waitingShots(classifier);
  if (!(await confirm(`Drop ${count(shots.length, "shot")}?`, ["They cannot be brought back."], "Drop them"))) return;
  await send("DELETE", "shots", { classifier, label });
}

const showShot = (shot) => sheet(`A shot of “${shot.label}”`, ({ close }) => html`<${Form}>
  <div class="enlarged"><${HeldPicture} ...${shot} /></div>
  ${quiet(`From “${shot.view}” at ${clockTime(shot.time)}. If it shows another class, tap that.`)}
  <div class="choices">
    <${ClassButtons} classifier=${shot.classifier} except=${shot.label} verb="Move to" choose=${async (label) => close(await move([[shot, label]]))} />
    <${Button} class="danger" action=${async () => close(await dropOne(shot))}>Drop this shot<//>
  </div>
<//>`);

const changeShots = (classifier, label) => sheet(`The shots of “${label}”`, ({ close }) => {
  const others = classesOf(classifier).filter((other) => other !== label);
  const option = (words, pairs) => html`<${Button} action=${async () => close(await move(pairs))}>${words}<//>`;
  return html`<${Form}>
    ${others.map((other) => option(`Move all to “${other}”`, moves(classifier, label, other)))}
    ${others.map((other) => shotsOf(classifier, other).length > 0 && option(`Swap with “${other}”`, swaps(classifier, label, other)))}
    <${Button} class="danger" action=${async () => close(await dropAll(classifier, label))}>Drop them all<//>
  <//>`;
});

function ShotsRow({ classifier, label }) {
  const [shots, [most, setMost]] = [shotsOf(classifier, label), useState(MOST_THUMBS)];
  return html`<div class="group">
    <div class="row">
      <strong>${dot(colorOf(classifier, { label }))}${label}</strong>${quiet(shots.length ? count(shots.length, "shot") : "no shots yet")}
      ${shots.length > 0 && html`
        <${Button} class="small" label="Change the shots of ${label}" action=${() => changeShots(classifier, label)}>Change…<//>`}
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
  const [{ conditions: domains, domain: latest }, job, { lesson }] = [site.classifiers[classifier], jobOf(classifier), site.work];
  const [[typed, setTyped], hasShots] = [remembered(`domain ${classifier}`, null), waitingShots(classifier).length > 0];
  const isUnfinished = hasShots && (job.status === "running" || !job.results[classifier]?.activated);
  const isNewLight = viewsWhere("classifier", classifier).some((view) => stateOf(view).reason === UNLIKE);
  const domain = typed ?? (isUnfinished ? job.domain : null) ?? (latest === null ? "day" : isNewLight ? "" : latest);
  async function learn(afresh = false) {
    if (!domain.trim()) throw new OwnerError("Name the domain that these shots were taken in, such as day or night.");
    await send("POST", "learn", { classifier }, { domain, afresh });
    await until(() => site.work.lesson !== lesson);
    setTyped(null);
  }
  const skip = html`<${Button} class="small" action=${() => send("DELETE", "learn")}>Skip the refining<//>`;
  const [isBusy, told] = [lesson.status === "running", outcome(classifier, job, learn)];
  const canSkip = isBusy && lesson.in_use;
  return html`<${Card} title="The lesson">
    ${classesOf(classifier).map((label) => html`<${ShotsRow} key=${label} classifier=${classifier} label=${label} />`)}
    <${Form} action=${learn}>
      <div class="row end">
        <${Field} label="Domain" maxlength="100" placeholder="such as day, night or snow" value=${domain} set=${setTyped} />
        <button class="main" disabled=${!hasShots || isBusy}>Learn</button>
      </div>
      <div class="chips">${domains.map((name) => name !== domain && html`<${Button} class="small" label="Teach ${name} again" action=${() => setTyped(name)}>${name}<//>`)}</div>
      <small>A domain is the papers' word for a condition, such as the light or weather of these shots. Teach each once, and it remembers them all.</small>
      ${hasShots && html`<small>Shots wait in memory only. A restart of the device drops them, so tap Learn before you leave.</small>`}
    <//>
    <div class="outcome" role="status">
      ${isBusy && job !== lesson && notice(`“${titleOf(lesson.classifier)}” is learning, and one lesson runs at a time.`, canSkip && skip)}
      ${told}
      ${job.status === "running" && (canSkip || !job.results[classifier]) && html`
        ${quiet(canSkip ? "It is being refined. You may leave the page." : `${job.stage ?? "Starting"}…`)}
        <progress aria-label="Learning" key=${!job.done} ...${job.done > 0 && { value: job.done / job.total }} />
        ${canSkip && html`<div class="buttons">${skip}</div>`}`}
      ${notice(job.error)}${(told || job.status !== "done") && job.warnings.filter((text) => !job.results[classifier]?.cautions.includes(text)).map(quiet)}
    </div>
  <//>`;
}

// It speaks of the lesson only while that is the newest in use, or was refused with nothing newer in use.
function outcome(classifier, { status, results, in_use: isInUse, has_shots: hasShots }, learn) {
  const [result, { version }] = [results[classifier], site.classifiers[classifier]];
  if (!result || !(isInUse || result.version === version)) {
    const isRefused = result && !result.activated && status !== "running" && version < result.version;
    return isRefused && html`<${Refused} key=${result.version} ...${{ classifier, result, learn }} />`;
  }
  const { domain, activated, cautions, costs, suspects, report, advice, found_region: part } = result;
  const cost = Object.entries(costs).filter(([, points]) => points >= 1).map(([name, points]) => `It may cost “${name}” about ${count(Math.round(points), "point")} of accuracy.`);
  const found = part && "It reads only the dashed part of the picture, which tells the classes apart better.";
  const doubted = status === "running" ? "You can look once the refining ends, or is skipped." : !hasShots && "They went with the restart. If one was wrong, go back under Set up, Versions.";
  return html`<div class=${cautions.length || !activated ? "notice" : "notice success"}>
    <span><strong>Learned “${domain}”, and it is in use.</strong> ${[found, ...cost, ...cautions].filter(Boolean).join(" ")}</span>
    <a class="button" href=${link("watch")}>See it at work</a>
  </div>
  ${suspects.length > 0 && (doubted ? notice(`${suspectWords(suspects)} ${doubted}`) : html`<${Suspects} key=${result.version} classifier=${classifier} suspects=${suspects} />`)}
  ${report?.classes.length > 1 && html`<${Report} classifier=${classifier} report=${report} />`}
  ${advice.length > 0 && html`<${Advice} ...${{ classifier, advice, hasShots }} />`}`;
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
      <${Button} action=${async () => (await relabel(swaps(classifier, ...pair)), learn())}>Swap ${quoted(pair)}, and learn<//>`),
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
