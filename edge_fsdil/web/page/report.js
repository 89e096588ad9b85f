// What a lesson made of its own shots when it had not seen them: the labels that it doubts, how often it errs, and what to do next.

import { Button, Field, Form, Table, confirm, html, quiet, toast, useState } from "./controls.js";
import { classesOf, send, site, until, viewsWhere } from "./device.js";
import { changeOptions } from "./options.js";
import { HeldPicture } from "./pictures.js";
import { count, percent } from "./words.js";

const FIRST_SUSPECTS = 6;
const MOST_CLASSES = 12;
const DROP = ""; // no class has that name

const momentOf = ({ label, probabilities }) => JSON.stringify([label, probabilities]);
export const suspectWords = ({ length }) => `${count(length, "shot")} may have the wrong class.`;

async function amend(changes) {
  const { lesson } = site.work;
  await send("POST", "learn/amend", {}, changes);
  await until(() => site.work.lesson !== lesson);
}

const setLeast = (classifier, label, least) => changeOptions(viewsWhere("classifier", classifier),
  (old) => ({ least_confidence: { ...old.least_confidence, [label]: least } }), `It says “${label}” only when ${percent(100 * least)} sure.`);
const hasLeast = (classifier, label, least) => viewsWhere("classifier", classifier).every((view) => site.views[view].least_confidence[label] === least);

export function Advice({ classifier, advice, hasShots }) {
  const [view, ...others] = viewsWhere("classifier", classifier);
  async function tighten() {
    const isAlone = site.classifiers[classifier].conditions.length === 1;
    if (isAlone || (await confirm("Replace the earlier lessons?", ["It learns from the last lesson's shots alone. You can go back under Set up, Versions."], "Replace them"))) await amend({ afresh: true });
  }
  const capture = async (label) => toast(`Took ${count((await send("POST", "shots", { view }, { label })).length, "shot")}. Tap Learn when it has all of them.`);
  const button = (words, action) => html`<${Button} class="small" action=${action}>${words}<//>`;
  const control = ({ kind, label, least_confidence: least }) => ({
    region: hasShots && button("Read only that part", tighten),
    shots: label && !others.length && button(`It shows “${label}” now`, () => capture(label)),
    threshold: hasLeast(classifier, label, least) ? html`<span class="badge">In use</span>` : button(`Use it for “${label}”`, () => setLeast(classifier, label, least)),
  })[kind];
  return html`<strong>What to do next</strong>
    <ol class="list" aria-label="What to do next">${advice.map((step) => html`<li class="row"><span>${step.text}</span>${control(step)}</li>`)}</ol>`;
}

export function Suspects({ classifier, suspects }) {
  const [[chosen, setChosen], [most, setMost]] = [useState({}), useState(FIRST_SUSPECTS)];
  // The shots of a burst have one answer, and are put right together.
  const bursts = [...suspects.reduce((found, shot) => found.set(momentOf(shot), [...(found.get(momentOf(shot)) ?? []), shot]), new Map()).values()];
  const changed = bursts.filter(([{ name, label }]) => (chosen[name] ?? label) !== label);
  const changes = changed.flatMap((burst) => burst.map(({ name }) => [name, chosen[burst[0].name] === DROP ? null : chosen[burst[0].name]]));
  function suspect([{ name, label, answer }, ...more]) {
    const others = classesOf(classifier).filter((other) => other !== label).map((other) => [other, `It is “${other}”`]);
    return html`<div class="suspect" key=${name}>
      <${HeldPicture} id=${name} among="learn/shots" />
      <${Field} label="Named “${label}”, but looks “${answer}”" hint=${more.length > 0 && `With ${count(more.length, "more shot")} of that moment.`} options=${[[label, `Keep as “${label}”`], ...others, [DROP, "Drop it"]]}
        value=${chosen[name] ?? label} set=${(value) => setChosen({ ...chosen, [name]: value })} />
    </div>`;
  }
  return html`<div class="notice refused"><${Form} action=${() => amend({ labels: Object.fromEntries(changes) })}>
    <p><strong>${suspectWords(suspects)}</strong> You can put that right until the next lesson.</p>
    ${bursts.slice(0, most).map(suspect)}
    <div class="buttons">
      ${bursts.length > most && html`<${Button} class="small" action=${() => setMost(most + 4 * FIRST_SUSPECTS)}>${bursts.length - most} more<//>`}
      <button class="main" disabled=${!changes.length}>Learn it again with these changes</button>
    </div>
  <//></div>`;
}

export function Report({ classifier, report }) {
  const { images, right, classes, by_label: tallies, confusion, thresholds } = report;
  const times = (label, answer) => (Object.hasOwn(confusion[label], answer) ? confusion[label][answer] : 0);
  const mistaken = (label) => tallies[label].wrong + classes.reduce((sum, other) => sum + (other === label ? 0 : times(other, label)), 0);
  const [isAll, worst] = [classes.length <= MOST_CLASSES, classes.map((label) => [mistaken(label), label]).sort(([one], [other]) => other - one)];
  const shown = isAll ? classes : worst.slice(0, MOST_CLASSES).map(([, label]) => label);
  const cell = (label, answer) => html`<span class=${label === answer ? "right" : times(label, answer) ? "wrong" : "quiet"}>${times(label, answer)}</span>`;
  const rows = shown.filter((label) => tallies[label].images).map((label) => [label, ...shown.map((answer) => cell(label, answer)), tallies[label].unknown]);
  const costly = shown.filter((label) => Object.hasOwn(thresholds, label) && thresholds[label].some((cost) => cost.wrong_avoided));
  return html`<details><summary>How good is it?</summary>
    <p>Each shot, or burst of shots, was judged as if it had not been taught: <strong>${right} of ${images} right</strong>.</p>
    <${Table} caption="What each class was taken for${isAll ? "" : `: the ${MOST_CLASSES} with most mistakes`}" head=${["It was", ...shown, "unknown"]} rows=${rows} />
    ${quiet("That is no accuracy: this test always picks a class, and the shots of one lesson are more alike than those of another day.")}
    ${costly.map((label) => costs(classifier, label, thresholds[label]))}
  </details>`;
}

function costs(classifier, label, steps) {
  function row({ least_confidence: least, wrong_avoided: avoided, right_lost: lost }) {
    const words = percent(100 * least);
    const [use, isUsed] = [() => setLeast(classifier, label, least), hasLeast(classifier, label, least)];
    return [words, avoided, lost, isUsed ? html`<span class="badge">In use</span>` : html`<${Button} class="small" label="Use ${words} for ${label}" action=${use}>Use<//>`];
  }
  return html`<${Table} caption="A least confidence for “${label}”" head=${["At least", "Mistakes avoided", "Right ones lost", ""]} rows=${steps.filter((cost) => cost.wrong_avoided).map(row)} />`;
}
