// What each view has been: a bar of its states, the changes, the totals by the hour or day, and tables to download.

import { Button, Card, Field, Segments, Table, dot, html, problemNotice, quiet, toast, useLoaded, useState } from "./controls.js";
import { get, getFile, names, remembered, site } from "./device.js";
import { clockTime, colorOf, dotted, duration, go, link } from "./words.js";

const DAY = 86400;
const PERIODS = [[3600, "Hour"], [DAY, "Day"], [7 * DAY, "Week"], [30 * DAY, "Month"]];
const LISTS = [["", "Changes"], ["hour", "By the hour"], ["day", "By the day"]];
const [FIRST_CHANGES, MOST_CHANGES] = [100, 10000];
const FINGER_PIXELS = 8;
const EXACT = { second: "2-digit" };
const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

function Loaded({ path, query, show, pauseMs = 5000 }) {
  const { data, problem } = useLoaded(() => get(path, query), [...Object.values(query), site.connection], pauseMs);
  return [problemNotice(problem), data ? show(data) : !problem && quiet("Loading…")];
}

export const LastDay = ({ view }) => html`<${Card} title="The last 24 hours">
  <${Loaded} path="spans" query=${{ view, since: "1d" }} show=${(period) => [statesBar(period, period.views[0]), axis(period)]} />
  <a href=${link("history", { view })}>More history</a>
<//>`;

export const useRemovedViews = () => useLoaded(() => get("spans", { since: "1s" }), [site.connection]).data?.removed ?? [];

// Days go by the calendar, since one may have 23 or 25 hours.
function moved(time, seconds) {
  const date = new Date(1000 * time);
  return seconds % DAY ? time + seconds : date.setDate(date.getDate() + seconds / DAY) / 1000;
}

// `until` is in Unix seconds, and 0 is now.
export function HistoryScreen({ view: named = "", seconds, until }) {
  const [now, [limit, setLimit]] = [Date.now() / 1000, useState(FIRST_CHANGES)];
  const [by, setBy] = remembered("history by", "");
  const views = [...names("views"), ...useRemovedViews()];
  const view = views.length === 1 ? views[0] : views.includes(named) ? named : "";
  seconds = PERIODS.find(([length]) => length === Number(seconds))?.[0] ?? DAY;
  until = until > 0 && until < now - 60 ? Math.round(until) : 0;
  const show = (changes) => go("history", { view: named, seconds, until, ...changes });
  const step = (sign) => show({ until: Math.round(moved(until || now, sign * seconds)) });
  const iso = (time) => new Date(1000 * time).toISOString();
  const query = { view: view || null, since: until ? iso(moved(until, -seconds)) : `${seconds}s`, until: until ? iso(until) : null };
  const lastDay = new Date(1000 * (until || now) - 1).toLocaleDateString("sv"); // as 2025-06-30
  const row = (period, own) => html`<div class="history">
    ${!view && html`<a href=${link("history", { view: own.view, seconds, until })}>${own.view}</a>`}${statesBar(period, own)}
  </div>`;
  return html`
    <${Card}>
      <${Segments} label="Period" options=${PERIODS} value=${seconds} set=${(length) => show({ seconds: length })} />
      <div class="row end">
        <${Button} class="small" label="Earlier" action=${() => step(-1)}>‹<//>
        <${Field} label="Up to" type="date" value=${lastDay} set=${(day) => day >= "1970" && show({ until: new Date(`${day}T24:00`) / 1000 })} />
        <${Button} class="small" label="Later" disabled=${!until} action=${() => step(1)}>›<//>
      </div>
      ${views.length > 1 && html`<${Field} label="View" options=${[["", "All views"], ...views]} value=${view}
        set=${(name) => show({ view: name })} />`}
      <${Loaded} path="spans" query=${query} show=${(period) => [axis(period), period.views.map((own) => row(period, own))]} />
      <div class="buttons"><${Button} action=${() => download("events.csv", query, "history.csv")}>Download for a spreadsheet<//></div>
    <//>
    <${Card}>
      <${Segments} label="List" options=${LISTS} value=${by} set=${setBy} />
      ${by ? html`
        <${Loaded} key=${by} path="totals" query=${{ ...query, by, zone: ZONE }} pauseMs=${60000} show=${(totals) => statistics(totals, by, !view)} />
        <div class="buttons"><${Button} action=${() => download("totals.csv", { ...query, by }, "totals.csv")}>Download these totals<//></div>` : html`
        <${Loaded} path="events" query=${{ ...query, limit }} show=${(events) => [
          changes(events, !view),
          events.length === limit && (limit < MOST_CHANGES ? html`<${Button} action=${() => setLimit(10 * limit)}>Earlier changes<//>` : quiet("The download has the rest.")),
        ]} />`}
    <//>`;
}

function statesBar({ since, until }, { view, spans, totals }) {
  const color = (part) => colorOf(site.views[view]?.classifier, part);
  const share = (seconds) => `${(100 * seconds) / (until - since)}%`;
  const span = (part) => html`<span style=${{ "--color": color(part), left: `min(${share(part.time - since)}, 100% - 2px)`, width: share(part.until - part.time) }} />`;
  // The span under the finger, unless one that is too thin to hit lies next to it.
  function tell({ currentTarget, clientX }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    const [time, finger] = [since + ((until - since) * (clientX - left)) / width, ((until - since) * FINGER_PIXELS) / width];
    const miss = (one) => Math.max(one.time - time, time - one.until, 0) + (one.until - one.time < finger ? 0 : finger);
    const part = spans.filter((one) => miss(one) <= finger).sort((one, other) => miss(other) - miss(one)).at(-1);
    if (!part) return toast(`Not watched at ${clockTime(time)}`);
    toast(`${part.state}${part.times > 1 ? `, ${part.times} times` : ""}, ${clockTime(part.time, EXACT)} to ${clockTime(part.until, EXACT)}`);
  }
  const total = (part) => html`<span>${dot(color(part))}<strong>${part.state}</strong> ${duration(part.seconds)}</span>`;
  return html`<div class="spans" role="img" aria-label="The history of ${view}" onClick=${tell}>${spans.map(span)}</div>
    <p class="legend">${totals.length ? totals.map(total) : "Nothing is recorded for this period."}</p>`;
}

const axis = ({ since, until }) => html`<p class="axis">
  <span>${clockTime(since)}</span><span>${until - since > 600 && clockTime((since + until) / 2)}</span><span>${clockTime(until)}</span>
</p>`;

const unwatched = ({ pauses }) => pauses.reduce((sum, [from, to]) => sum + to - from, 0);
const changes = (events, withView) => html`
  <ul class="list">${[...events].reverse().map((event) => html`<li class="row">
    <span>${dot(colorOf(event.classifier, event))}${withView && `${event.view}: `}<strong>${event.state}</strong>${event.reason && html`<small>${event.reason}</small>`}</span>
    ${quiet(dotted(clockTime(event.time), event.ongoing ? "still" : duration(event.until - event.time - unwatched(event)),
      event.pauses.length && `${duration(unwatched(event))} not watched`))}
  </li>`)}</ul>
  ${quiet(!events.length && "None in this period.")}`;

// A row for each hour or day, the newest first, and a column for each state.
function statistics(totals, by, isOfAll) {
  const [periods, states] = [new Map(), new Map()];
  for (const total of totals) {
    const period = periods.get(total.period) ?? periods.set(total.period, { ...total, sums: new Map() }).get(total.period);
    const [seconds, times] = period.sums.get(total.state) ?? [0, 0];
    period.sums.set(total.state, [seconds + total.seconds, times + total.changes]);
    period.unrecorded = Math.min(period.unrecorded, total.unrecorded);
    states.set(total.state, total);
  }
  const columns = [...states.values()].sort((one, other) => (one.label === null) - (other.label === null));
  const cell = ([seconds, times] = []) => (seconds === undefined ? "–" : [duration(seconds), times > 0 && html`<small>${times}×</small>`]);
  const when = (time) => (by === "hour" ? clockTime(time) : new Date(1000 * time).toLocaleDateString(undefined, { weekday: "short", month: "short", day: "numeric" }));
  const part = ({ time, until, unrecorded }) => unrecorded >= 60 && html`<small>${duration(until - time - unrecorded)} recorded</small>`;
  return !totals.length ? quiet("Nothing is recorded for this period.") : html`<${Table}
    caption="The time in each state and how often it began${isOfAll ? ", with all views added up" : ""}"
    head=${[by === "hour" ? "From" : "Day", ...columns.map((total) => [dot(colorOf(site.views[total.view]?.classifier, total)), total.state])]}
    rows=${[...periods.values()].reverse().map((period) => [[when(period.time), part(period)], ...columns.map(({ state }) => cell(period.sums.get(state)))])} />`;
}

async function download(path, query, name) {
  const href = URL.createObjectURL(await getFile(path, { ...query, zone: ZONE }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
