// What every screen is made of: buttons, forms, toasts, sheets, and loading from the device.

import { OwnerError, redraw, site } from "./device.js";

export const html = htm.bind(preact.h);
export const { useContext, useEffect, useErrorBoundary, useLayoutEffect, useMemo, useRef, useState } = preactHooks;

export const PAGE_FAILED = "The page failed at that. Reload it, and try again.";
const wordsOf = (error) => (error instanceof OwnerError ? error.message : (reportError(error), PAGE_FAILED));

// Gives { data, problem, reload }. It loads again when `inputs` change, and every `pauseMs` if that is given.
export function useLoaded(load, inputs, pauseMs) {
  const [found, setFound] = useState({});
  const [reloads, setReloads] = useState(0);
  useEffect(() => {
    let [timer, isOver] = [null, false];
    (async function run() {
      const isPaused = pauseMs && document.hidden;
      const { data, problem } = isPaused ? {} : await load().then((data) => ({ data }), (error) => ({ problem: wordsOf(error) }));
      if (isOver) return;
      setFound((old) => ({ data: data ?? old.data, problem }));
      if (pauseMs) timer = setTimeout(run, pauseMs);
    })();
    return () => ((isOver = true), clearTimeout(timer));
  }, [...inputs, reloads]);
  return { ...found, reload: () => setReloads((old) => old + 1) };
}

export const dot = (color) => html`<span class="dot" style=${{ "--color": color }} />`;
export const quiet = (text) => text && html`<p class="quiet">${text}</p>`;
export const notice = (text, control) => text && html`<div class="notice" role="status"><span>${text}</span>${control}</div>`;
export const problemNotice = (text) => text && html`<p class="notice problem" role="alert">${text}</p>`;
export const Card = ({ title, children, ...rest }) => html`<section class="card" ...${rest}>${title && html`<h2>${title}</h2>`}${children}</section>`;

// The first cell names its row. A wide table scrolls by itself.
export const Table = ({ caption, head, rows }) => html`<div class="table" role="group" aria-label=${caption} tabindex="0">
  <strong>${caption}</strong>
  <table>
    <tr>${head.map((cell) => html`<th scope="col">${cell}</th>`)}</tr>
    ${rows.map(([name, ...cells]) => html`<tr><th scope="row">${name}</th>${cells.map((cell) => html`<td>${cell}</td>`)}</tr>`)}
  </table>
</div>`;

// Toasts. A problem has a place of its own, so that it never takes an Undo away.

const toasts = { problem: null, news: null };

function setToast(place, next, ms) {
  const old = toasts[place];
  clearTimeout(old?.timer);
  toasts[place] = next && { ...next, timer: setTimeout(setToast, ms, place, null) };
  old?.onEnd?.();
  redraw();
}

export const toast = (text, { undo, onEnd, seconds = undo ? 30 : 5 } = {}) => setToast("news", { text, undo, onEnd }, 1000 * seconds);
export const toastProblem = (text) => setToast("problem", text && { text }, 15000);

export function Toasts() {
  const undo = async (shown) => (await shown.undo(), toasts.news === shown && setToast("news", null));
  return html`<div id="toasts" aria-live="polite">${Object.entries(toasts).map(([place, shown]) => shown && html`
    <div class="toast ${place}" key=${place}>
      <span>${shown.text}</span>
      ${shown.undo && html`<${Button} action=${() => undo(shown)}>Undo<//>`}
      <button class="icon" aria-label="Dismiss" onClick=${() => setToast(place, null)}>×</button>
    </div>`)}</div>`;
}

// Buttons and forms

const ProblemPlace = preact.createContext(toastProblem);

// Runs `action` once at a time, and shows why it failed.
function useAction(action, showProblem) {
  const [isBusy, setBusy] = useState(false);
  async function run(event) {
    event.preventDefault();
    if (isBusy) return;
    setBusy(true);
    showProblem(null);
    await (async () => action(event))().catch((error) => showProblem(wordsOf(error)));
    setBusy(false);
  }
  return [run, isBusy || undefined];
}

export function Button({ action, label, ...rest }) {
  const [run, isBusy] = useAction(action, useContext(ProblemPlace));
  return html`<button type="button" onClick=${run} aria-busy=${isBusy} aria-label=${label} ...${rest} />`;
}

export function FileButton({ action, children }) {
  const chooser = useRef();
  const [run] = useAction(({ target }) => action([...target.files]).finally(() => (target.value = "")), toastProblem);
  return html`<${Button} action=${() => chooser.current.click()}>${children}<//>
    <input ref=${chooser} type="file" accept="image/*" multiple hidden onChange=${run} />`;
}

// It checks its fields' own limits first. Its problem, or that of a button in it, shows until a field or `about` changes.
export function Form({ action, about, children }) {
  const [[problem, setProblem], form] = [useState(null), useRef()];
  const [run, isBusy] = useAction(() => {
    const wrong = form.current.querySelector(":invalid");
    if (wrong) throw new OwnerError(`${wrong.labels[0].textContent}: ${wrong.validationMessage}`);
    return action?.();
  }, setProblem);
  useEffect(() => setProblem(null), [site.connection, about]);
  useEffect(() => void (problem && form.current.lastChild.scrollIntoView({ block: "nearest" })), [problem]);
  return html`<form ref=${form} novalidate onSubmit=${run} onInput=${() => setProblem(null)} aria-busy=${isBusy}>
    <${ProblemPlace.Provider} value=${setProblem}>${children}<//>${problemNotice(problem)}
  </form>`;
}

// A form's values as they were `opened`, and as they are `typed`. `bound(key)` ties a control to one of them.
export function useTyped(values, defaults = {}) {
  const [opened] = useState(values);
  const [typed, setTyped] = useState({ ...defaults, ...values });
  const bound = (key) => ({ value: typed[key] ?? "", set: (value) => setTyped((old) => ({ ...old, [key]: value })) });
  return { opened, typed, setTyped, bound };
}

const pairs = (options) => options.map((option) => (Array.isArray(option) ? option : [option, option]));

// With `options`, which are names or [value, text] pairs, it is a list to choose from.
export function Field({ label, hint, set, options, ...rest }) {
  const shared = { id: preactHooks.useId(), onInput: ({ target }) => set(target.value), ...rest };
  return html`<div class="field">
    <label for=${shared.id}>${label}</label>
    ${options
      ? html`<select ...${shared}>${pairs(options).map(([value, text]) => html`<option value=${value}>${text}</option>`)}</select>`
      : html`<input autocapitalize="none" autocomplete="off" spellcheck=${false} ...${shared} />`}
    ${hint && html`<small>${hint}</small>`}
  </div>`;
}

export const Check = ({ value, set, children }) => html`<label class="check">
  <input type="checkbox" checked=${value} onChange=${() => set(!value)} />${children}
</label>`;

export const Segments = ({ label, options, value, set }) => html`<div class="segments" role="group" aria-label=${label}>
  ${pairs(options).map(([own, text]) => html`<button type="button" aria-pressed=${own === value} onClick=${() => set(own)}>${text}</button>`)}
</div>`;

// Sheets

let sheets = [];
export const closeSheets = () => sheets.forEach(({ close }) => close());
export const Sheets = () => sheets.map((one) => html`<${Sheet} key=${one} ...${one} />`);

// `Content` is a component. Its property `close` ends the sheet with an answer; Escape and Cancel answer undefined.
export function sheet(title, Content) {
  return new Promise((answer) => {
    const one = { title, Content, close: (value) => ((sheets = sheets.filter((other) => other !== one)), redraw(), answer(value)) };
    sheets = [...sheets, one];
    redraw();
  });
}

function Sheet({ title, Content, close }) {
  const dialog = useRef();
  useLayoutEffect(() => (dialog.current.showModal(), () => dialog.current.close()), []); // closing gives the focus back
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${() => close()}>
    <div class="row"><h2>${title}</h2><button class="icon" aria-label="Cancel" onClick=${() => close()}>×</button></div>
    <${Content} close=${close} />
  </dialog>`;
}

export const confirm = (title, lines, yes) => sheet(title, ({ close }) => html`
  ${lines.filter(Boolean).map((line) => html`<p>${line}</p>`)}
  <div class="buttons">
    <button autofocus onClick=${() => close(false)}>Keep as it is</button>
    <button class="danger" onClick=${() => close(true)}>${yes}</button>
  </div>`);

// Stays open until `save` has accepted the name, and answers with what `save` returns.
export const askName = (title, initial, save, hint) => sheet(title, ({ close }) => {
  const [name, setName] = useState(initial);
  return html`<${Form} action=${async () => close(await save(name))}>
    <${Field} label="Name" value=${name} set=${setName} hint=${hint} maxlength="100" required autofocus />
    <div class="buttons"><button class="main">Save</button></div>
  <//>`;
});
