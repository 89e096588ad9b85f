// Gathering shots for a lesson, in four ways: showing each class, tapping views on a frozen picture, naming what was seen,
// and answering its questions. A meter has a fifth, which learns at once: typing its number.

import { ClassButtons, StartForm } from "./classifier.js";
import { Button, Card, Check, Field, FileButton, Segments, dot, html, notice, problemNotice, quiet, toast, useLoaded, useRef, useState } from "./controls.js";
import { OwnerError, PICTURE_GONE, classesOf, get, getFile, hasDigits, names, pictureKey, questionsOf, remembered, send, site, until, viewsWhere } from "./device.js";
import { cornersOf } from "./geometry.js";
import { LessonCard, relabel, waitingShots } from "./lesson.js";
import { CameraPicture, HeldPicture } from "./pictures.js";
import { ReadingCard, ReadingForm, TypeNumber, readingOf } from "./readings.js";
import { clockTime, colorOf, count, go, link, staleWords, titleOf } from "./words.js";

const hasRecordings = (camera) => site.cameras[camera].source.startsWith("frigate://");

async function announce(shots) {
  await until(() => site.work.shots.some(({ id }) => id === shots[0].id));
  toast(`Added ${count(shots.length, "shot")} to the lesson. Tap Learn when it has all of them.`);
}

export function TeachScreen({ classifier, view, way }) {
  if (!site.classifiers[classifier]) classifier = site.views[view]?.classifier ?? names("classifiers")[0];
  const [{ started, stale }, choices] = [site.classifiers[classifier], names("classifiers").map((name) => [name, titleOf(name)])];
  return html`
    ${choices.length > 1 && html`<${Segments} label="What to teach" options=${choices} value=${classifier} set=${(name) => go("teach", { classifier: name })} />`}
    ${stale.length > 0 && notice(staleWords(stale))}
    <div key=${classifier} class=${started ? "split" : "narrow"}>${started
      ? html`<${Ways} classifier=${classifier} wanted=${view} first=${way} />`
      : html`<${StartForm} classifier=${classifier} />`}
    </div>`;
}

function Ways({ classifier, wanted, first }) {
  const views = viewsWhere("classifier", classifier);
  const cameras = [...new Set(views.map((view) => site.views[view].camera))];
  const [isMeter, canTap, hasLearned] = [hasDigits(classifier), views.length > 1 || cameras.some(hasRecordings), site.classifiers[classifier].conditions.length > 0];
  const ways = [isMeter && ["type", "Type it"], ["show", "Show it"], canTap && ["tap", "Tap views"], ["seen", "Seen before"], hasLearned && ["ask", "Questions"]].filter(Boolean);
  const [chosen, setChosen] = remembered(`way ${classifier} ${wanted} ${first}`, { way: first ?? (isMeter ? "type" : wanted || views.length < 2 ? "show" : "tap"), view: wanted });
  const among = (list, key) => (list.includes(chosen[key]) ? chosen[key] : list[0]);
  const [way, view, camera] = [among(ways.map(([name]) => name), "way"), among(views, "view"), among(cameras, "camera")];
  const setter = (key) => (value) => setChosen({ ...chosen, [key]: value });
  const Way = { show: ShowIt, tap: TapViews, seen: SeenBefore, ask: Questions }[way];
  const choice = html`<${Segments} label="How to teach" options=${ways} value=${way} set=${setter("way")} />`;
  if (way === "type") {
    const readings = [...new Set([view, ...views].map(readingOf))].filter(Boolean);
    const reading = among(readings, "reading");
    return html`<${Card}>
      ${choice}${readings.length > 1 && html`<${Field} label="Reading" options=${readings} value=${reading} set=${setter("reading")} />`}
      ${reading ? html`<${TypeNumber} key=${reading} reading=${reading} />` : html`<h2>Join the digits into a reading</h2><${ReadingForm} classifier=${classifier} />`}
    <//>
    ${reading && html`<${ReadingCard} reading=${reading}><a class="button" href=${link("watch")}>See it at work</a><//>`}`;
  }
  return html`<${Card}>
    ${choice}
    ${way === "tap"
      ? cameras.length > 1 && html`<${Segments} label="Camera" options=${cameras} value=${camera} set=${setter("camera")} />`
      : way !== "ask" && views.length > 1 && html`<${Field} label="View" options=${views} value=${view} set=${setter("view")} />`}
    <${Way} key=${way === "tap" ? camera : view} ...${{ classifier, view, camera }} />
  <//>
  <${LessonCard} classifier=${classifier} />`;
}

function ShowIt({ classifier, view }) {
  const [{ camera, region }, [isTaking, setTaking]] = [site.views[view], useState(false)];
  async function capture(label) {
    if (isTaking) return;
    setTaking(true);
    await send("POST", "shots", { view }, { label }).finally(() => setTaking(false));
  }
  return html`
    <div class="capturing">
      <${CameraPicture} camera=${camera} views=${[view]} look=${() => ({})} focus=${cornersOf(region)} focusKey=${String(region)} />
      ${isTaking && html`<div class="trouble">
        <strong role="status">Hold still…</strong><progress aria-label="Taking shots" value=${site.work.capturing[view] ?? 0} />
      </div>`}
    </div>
    ${quiet(classesOf(classifier).length > 1 ? "Show it one class, and tap that class's name. Do that for each one."
      : "Tap the name while all is as it should be. Do that a few times, so that it sees what normally changes.")}
    <div class="choices"><${ClassButtons} classifier=${classifier} choose=${capture} verb="Capture" /></div>`;
}

// The frozen picture and its marks are remembered. A view that was added from it shows its shot's class, and is not marked again.
function TapViews({ classifier, camera }) {
  const [views, classes] = [viewsWhere("classifier", classifier).filter((view) => site.views[view].camera === camera), classesOf(classifier)];
  const stored = () => remembered(`marks ${classifier} ${camera}`, { marks: [], added: [] });
  const [[frozen, setFrozen], [chosen, setChosen]] = [stored(), useState(null)];
  const [earlierId] = useState(frozen.id); // that picture is worth keeping only for its marks
  const label = classes.includes(chosen) ? chosen : classes[0];
  const [past, setPast] = useState("");
  const freeze = async (time) => setFrozen({ id: (await send("POST", "frozen", { camera, time })).id, marks: [], added: [] });
  const { data: shown, problem } = useLoaded(async () => {
    if (frozen.id === earlierId && !marks.size && !added.size) return freeze();
    const file = await getFile(`frozen/${frozen.id}`).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
    if (!file && frozen.marks.length) toast("The device no longer has the picture that you marked. This is a new one.");
    return file ? { id: frozen.id, file } : freeze();
  }, [frozen.id, site.connection, site.cameras[camera].status]);

  const isReady = Boolean(shown) && shown.id === frozen.id && !problem;
  const added = new Map(waitingShots(classifier).filter((shot) => frozen.added.includes(pictureKey(shot))).map((shot) => [shot.view, shot]));
  const marks = new Map(frozen.marks.filter(([view, own]) => views.includes(view) && classes.includes(own)));
  const rest = views.filter((view) => !marks.has(view) && !added.has(view));
  const mark = (own) => setFrozen({ ...frozen, marks: [...new Map([...marks, ...own.map((view) => [view, label])])] });
  function onTap(view) {
    if (added.has(view)) return toast(`“${view}” is in the lesson already. Tap its shot there to change it.`);
    if (marks.get(view) === label) setFrozen({ ...frozen, marks: [...marks].filter(([other]) => other !== view) });
    else if (isReady) mark([view]);
  }
  function look(view) {
    const own = marks.get(view) ?? added.get(view)?.label;
    return own ? { color: colorOf(classifier, { label: own }), words: own } : {};
  }
  async function add() {
    const shots = await send("POST", `frozen/${frozen.id}/shots`, {}, { labels: Object.fromEntries(marks) });
    await announce(shots);
    const [now] = stored();
    setFrozen({ ...now, marks: now.marks.filter(([view]) => !marks.has(view)), added: [...now.added, ...shots.map(pictureKey)] });
  }
  async function newPicture(time) {
    await freeze(time);
    if (marks.size) toast("This is a new picture, without the marks.", { undo: () => setFrozen(frozen) });
  }
  return html`
    ${quiet("Choose a class, and tap the views that show it. The picture is frozen.")}
    <${Segments} label="Class to mark" options=${classes.map((own) => [own, [dot(colorOf(classifier, { label: own })), own]])} value=${label} set=${setChosen} />
    <${CameraPicture} camera=${camera} frozen=${shown?.file ?? null} views=${views} look=${look} onTap=${onTap} />
    ${problemNotice(site.cameras[camera].status === "ok" && problem)}
    <div class="buttons">
      <${Button} action=${() => newPicture()}>New picture<//>
      <${Button} action=${() => mark(rest)} disabled=${!isReady || !rest.length}>The rest are ${label}<//>
      <${Button} class="main" action=${add} disabled=${!isReady || !marks.size}>Add ${marks.size > 0 && `${marks.size} `}to the lesson<//>
    </div>
    ${hasRecordings(camera) && html`<div class="row end">
      <${Field} label="Or from Frigate's recordings" type="datetime-local" step="1" value=${past} set=${setPast} />
      <${Button} disabled=${!past} action=${() => newPicture(new Date(past) / 1000)}>Fetch<//>
    </div>`}`;
}

// One at a time, and that one stays until it is answered, so that nothing changes under a finger.
function Questions({ classifier }) {
  const [waiting, shown] = [questionsOf(classifier), useRef()];
  const picture = (shown.current = waiting.find(({ id }) => id === shown.current?.id) ?? waiting[0]);
  if (!picture) return quiet("It has no question now. Leave it watching: it keeps the pictures that it is unsure of.");
  const isGone = () => !questionsOf(classifier).some(({ id }) => id === picture.id);
  const then = async (sent) => (await sent, until(isGone));
  return html`<div class="enlarged" key=${pictureKey(picture)}><${HeldPicture} ...${picture} /></div>
    ${quiet(`What did “${picture.view}” show at ${clockTime(picture.time)}? Its guess is “${picture.label}”. ${count(waiting.length, "question")} left.`)}
    <div class="choices" key="answers ${picture.id}">
      <${ClassButtons} classifier=${classifier} verb="It is" choose=${(label) => then(relabel([[picture, label]]))} />
      <${Button} action=${() => then(send("DELETE", `shots/${picture.id}`))}>Skip it<//>
    </div>`;
}

// The groups are loaded only when asked, and a named picture keeps its place, so that nothing moves under a finger.
function SeenBefore({ classifier, view }) {
  const [picked, setPicked] = useState([]);
  const [[progress, setProgress], [isWhole, setWhole]] = [useState(""), useState(true)];
  const { data: groups, problem, reload } = useLoaded(() => get("moments", { view }), [site.connection]);
  const named = new Map(site.work.shots.map((shot) => [pictureKey(shot), shot.label]));

  async function name(pictures, label) {
    const held = new Set([...(await get("moments", { view })).flat().map(pictureKey), ...named.keys()]);
    const present = pictures.filter((picture) => held.has(pictureKey(picture)));
    if (!present.length) throw (reload(), new OwnerError(PICTURE_GONE));
    await announce(await relabel(present.map((picture) => [picture, label])));
    setPicked((old) => old.filter((key) => !pictures.map(pictureKey).includes(key)));
  }

  async function upload(files) {
    const refusals = [];
    for (const [index, file] of files.entries()) {
      setProgress(`Reading picture ${index + 1} of ${files.length}…`);
      await send("POST", "moments", { view, whole_frame: isWhole }, file).catch((error) => refusals.push(`${file.name}: ${error.message}`));
    }
    setProgress("");
    reload();
    if (refusals.length) throw new OwnerError(`${count(refusals.length, "picture")} could not be used. ${refusals[0]}`);
  }

  function thumb(picture) {
    const [key, words] = [pictureKey(picture), `Picture from ${clockTime(picture.time)}`];
    const toggle = () => setPicked(picked.includes(key) ? picked.filter((other) => other !== key) : [...picked, key]);
    return html`<button class="thumb" key=${key} aria-label=${words} title=${words} aria-pressed=${picked.includes(key)} onClick=${toggle}>
      <${HeldPicture} ...${picture} />${named.has(key) && html`<span style=${{ "--color": colorOf(classifier, { label: named.get(key) }) }}>${named.get(key)}</span>`}
    </button>`;
  }
  function groupCard(group, index) {
    const [own, unnamed] = [group.filter((one) => picked.includes(pictureKey(one))), group.filter((one) => !named.has(pictureKey(one)))];
    const meant = [own, unnamed, group].find(({ length }) => length);
    return html`<div class="group" key=${pictureKey(group[0])} role="group" aria-label="Group ${index + 1}">
      <div class="thumbs">${group.map(thumb)}</div>
      ${quiet(`Name ${meant === own ? `the ${own.length} picked` : meant.length < group.length ? `the other ${meant.length}` : "all of these"}:`)}
      <div class="chips"><${ClassButtons} classifier=${classifier} withNew choose=${(label) => name(meant, label)} /></div>
    </div>`;
  }
  return html`
    ${quiet("It remembers the most different pictures that it has seen, until it restarts. The rarest come first. Name a group, or tap some of it first.")}
    ${problemNotice(problem)}
    ${groups?.length === 0 ? quiet("Nothing new to name. Leave it watching, and come back.") : groups && [...groups].sort((one, other) => one.length - other.length).map(groupCard)}
    <div class="buttons"><${Button} action=${reload}>Look again<//><${FileButton} action=${upload}>Upload pictures<//></div>
    <${Check} value=${isWhole} set=${setWhole}>Uploads are whole pictures from this camera, so cut out the region<//>
    ${quiet(progress)}`;
}
