// How states, times, names and addresses are put to the owner.

import { classesOf, site, stateOf, viewsWhere } from "./device.js";

const PALETTE = ["#12a572", "#ee5a36", "#2f86eb", "#c455d6", "#12a9bd", "#e0609a", "#7d9a12", "#a5672c", "#6a5fe0", "#58788c"];
const UNKNOWN = "#e0a800";
const UNAVAILABLE = "#8a919c";
const MOST_NAMED = 10;

export const percent = (value) => `${Math.round(value)}%`;
export const count = (number, thing) => `${number} ${thing}${number === 1 ? "" : "s"}`;
export const quoted = (list) => new Intl.ListFormat("en").format(list.map((name) => `“${name}”`));
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
export const link = (screen, query = {}) => `#/${screen}?${new URLSearchParams(query)}`.replace(/\?$/, "");
export const go = (screen, query) => void (location.hash = link(screen, query));
export const staleWords = (stale) => `The region has changed, so teach ${quoted(stale)} again.`;
export const stateWords = (view) => (site.views[view]?.paused ? "paused" : stateOf(view).state);
export const sentence = (phrase) => phrase && `${phrase[0].toUpperCase()}${phrase.slice(1)}.`;

export function untaughtWords(classifier) {
  const { untaught = [] } = site.classifiers[classifier] ?? {};
  const more = untaught.length > MOST_NAMED ? `, with ${untaught.length - MOST_NAMED} more` : "";
  return untaught.length > 0 && `Never taught: ${quoted(untaught.slice(0, MOST_NAMED))}${more}.`;
}

// A classifier of one view goes by that view's name, which the owner can change.
export function titleOf(classifier) {
  const views = viewsWhere("classifier", classifier);
  return views.length === 1 ? views[0] : classifier;
}

// Of anything with `label` and `available`: a state, an event or a picture. Only the history knows a removed classifier.
export function colorOf(classifier, { label, available = true }) {
  if (label == null) return available ? UNKNOWN : UNAVAILABLE;
  const place = site.classifiers[classifier] ? classesOf(classifier).indexOf(label) : [...label].reduce((sum, char) => sum + char.codePointAt(), 0);
  return PALETTE[place % PALETTE.length] ?? UNAVAILABLE;
}

export const viewColor = (view) => colorOf(site.views[view]?.classifier, stateOf(view));

export function clockTime(seconds, more) {
  const date = new Date(1000 * seconds);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString(undefined, { ...day, hour: "numeric", minute: "2-digit", ...more });
}

export function duration(seconds) {
  const [minutes, hours] = [Math.round(seconds / 60), Math.round(seconds / 3600)];
  if (seconds < 59.5) return `${Math.round(seconds)} s`;
  if (minutes < 60) return `${minutes} min`;
  return hours < 48 ? `${Math.floor(minutes / 60)} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days ${hours % 24} h`;
}
