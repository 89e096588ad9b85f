// Pictures from the device: a held one, a camera's with its regions drawn over it, and the handles that move a region.

import { html, useEffect, useLayoutEffect, useLoaded, useMemo, useRef, useState } from "./controls.js";
import { getFile, hasDigits, site } from "./device.js";
import { boxAround, clamp, cornersOf, distance, inside, middleOf, moved, sizeOf, withCorner } from "./geometry.js";
import { stateWords, viewColor } from "./words.js";

const FRAME_PAUSE_MS = 400;
const FINGER_PIXELS = 44;
const HANDLES = ["top left corner", "top right corner", "bottom right corner", "bottom left corner", "region"];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const TROUBLES = {
  building: ["Getting the engine ready…", "The first time, it is built for this device. That can take some minutes."],
  opening: ["Connecting to the camera…"],
  lost: ["No picture from the camera", "It is tried again for as long as it takes."],
  ended: ["The recording has ended"],
};

// Pictures need the token too, so they cannot be plain addresses.
export function Picture({ file, ...rest }) {
  const address = useMemo(() => file && URL.createObjectURL(file), [file]);
  useEffect(() => () => URL.revokeObjectURL(address), [address]);
  return html`<img alt="" draggable=${false} src=${address} ...${rest} />`;
}

export const HeldPicture = ({ id, time, among = "shots" }) => html`<${Picture} file=${useLoaded(() => getFile(`${among}/${id}`), [id, time]).data} />`;

export const viewCorners = (view) => cornersOf(site.views[view].region);
const liveLook = (view) => ({ color: viewColor(view), words: stateWords(view) });
const percentages = (values, keys) => Object.fromEntries(keys.map((key, index) => [key, `${100 * values[index]}%`]));
const shapes = (children, rest) => html`<svg viewBox="0 0 1 1" preserveAspectRatio="none" ...${rest}>${children}</svg>`;

function pointIn(canvas, { clientX, clientY }) {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  return [(clientX - left) / width, (clientY - top) / height];
}

// The part of the picture that is in sight, as a box.
export const visiblePart = ({ scrollLeft, scrollTop, clientWidth, clientHeight, scrollWidth, scrollHeight }) =>
  [scrollLeft / scrollWidth, scrollTop / scrollHeight, clientWidth / scrollWidth, clientHeight / scrollHeight];

// It follows the camera, unless it is given a `frozen` picture. `look` gives a view's colour and words. Zooming centres on the
// corners in `focus`, and a new `focusKey` zooms in until they fill `focusShare`. With `onTap`, the owner can zoom too, since a bay may be tiny.
export function CameraPicture({ camera, frozen, views, look = liveLook, onTap, focus, focusKey, focusShare = 0.5, scrollerRef, children }) {
  const [ownRef, middle] = [useRef(), useRef([0.5, 0.5])];
  const [[zoom, setZoom], [ratio, setRatio], scroller] = [useState(1), useState(null), scrollerRef ?? ownRef];
  const { data: frame } = useLoaded(async () => {
    const { top, bottom } = scroller.current.getBoundingClientRect();
    const isWanted = !scroller.current.querySelector("img[src]") || (bottom > 0 && top < innerHeight);
    if (frozen !== undefined || !isWanted || !site.isLive || site.cameras[camera]?.status !== "ok") return;
    return getFile("frame", { camera, size: Math.ceil(clamp(scroller.current.scrollWidth * Math.min(devicePixelRatio, 2), 320, 1920)) });
  }, [camera], FRAME_PAUSE_MS);

  function zoomTo(wanted) {
    middle.current = middleOf(cornersOf(visiblePart(scroller.current)));
    setZoom(clamp(wanted, 1, onTap ? 8 : 4));
  }
  useLayoutEffect(() => void (focus && zoomTo(focusShare / Math.max(...sizeOf(focus)))), [focusKey]);
  useLayoutEffect(() => {
    const [[x, y], { clientWidth, clientHeight }] = [focus ? middleOf(focus) : middle.current, scroller.current];
    scroller.current.scrollTo(clientWidth * (x * zoom - 0.5), clientHeight * (y * zoom - 0.5));
  }, [zoom, ratio, focusKey]);

  const area = ({ corners }) => sizeOf(corners).reduce((width, height) => width * height);
  const regions = views.map((view) => ({ view, corners: viewCorners(view), ...look(view) }));
  const control = (view) => onTap && {
    role: "button", tabindex: 0, onClick: () => onTap(view),
    onKeyDown: (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), onTap(view)),
  };
  const shape = ({ view, corners, color, words }) => html`<polygon key=${view} points=${corners.join(" ")} ...${control(view)}
    class=${site.views[view].region ? (color ? "" : "plain") : "whole"} style=${{ "--color": color ?? "#fff" }}
    aria-label=${words ? `${view}: ${words}` : view} />`;
  const foundRegion = (view) => {
    const region = site.classifiers[site.views[view].classifier]?.found_regions?.[view];
    return region && html`<polygon points=${cornersOf(region).join(" ")} aria-label="The part that ${view} reads" />`;
  };
  const nameTag = ({ view, corners }) => !hasDigits(site.views[view].classifier) && html`<div class="name" aria-hidden="true"
    style=${percentages(boxAround(corners), ["left", "top", "width", "height"])}><span>${view}</span></div>`;
  const { status, trouble } = site.cameras[camera] ?? {};
  const [headline, more] = (!frozen && TROUBLES[status]) || [];
  return html`<div class="picture ${onTap ? "" : "close-up"}" style=${{ "--zoom": zoom, "--ratio": ratio }}>
    <div class="window" ref=${scroller}><div class="canvas">
      <${Picture} file=${frozen ?? frame} alt="The camera's picture" onLoad=${({ target }) => setRatio(target.naturalWidth / target.naturalHeight)} />
      ${shapes(regions.sort((one, other) => (area(other) > 0.5) - (area(one) > 0.5)).map(shape))}
      ${shapes(views.map(foundRegion), { class: "found" })}${onTap && regions.map(nameTag)}${children}
    </div></div>
    ${onTap && html`<div class="zoom">
      <button type="button" aria-label="Zoom out" hidden=${zoom === 1} onClick=${() => zoomTo(zoom / 2)}>−</button>
      <button type="button" aria-label="Zoom in" onClick=${() => zoomTo(zoom * 2)}>+</button>
    </div>`}
    ${headline && html`<div class="trouble"><strong>${headline}</strong><span>${trouble}</span><span>${more}</span></div>`}
  </div>`;
}

// The region that is being edited, drawn as its `parts`. Its handles move by finger, mouse or arrow keys.
// Only a mouse draws a new box across the picture, since a finger there means to scroll.
export function Handles({ corners, parts, isSlanted, set }) {
  const [layer, points] = [useRef(), [...corners, middleOf(corners)]];
  const shifted = (index, [right, down]) =>
    (index === 4 ? moved(corners, [right, down]) : withCorner(corners, index, [points[index][0] + right, points[index][1] + down], isSlanted));

  function drag(down, change) {
    const [node, from] = [down.currentTarget, pointIn(layer.current, down)];
    node.setPointerCapture(down.pointerId);
    node.onpointermove = (event) => set(change(from, pointIn(layer.current, event)));
    node.onpointercancel = () => set(corners);
    node.onlostpointercapture = () => (node.onpointermove = node.onpointercancel = null);
  }

  // The handles of a small region overlap, so the place of the touch chooses one, and inside it moves the whole.
  function grab(down) {
    const inPixels = ([x, y]) => [x * layer.current.clientWidth, y * layer.current.clientHeight];
    const [touch, [left, top, width, height]] = [inPixels(pointIn(layer.current, down)), boxAround(corners.map(inPixels))];
    const isWithin = touch[0] > left + 2 && touch[0] < left + width - 2 && touch[1] > top + 2 && touch[1] < top + height - 2;
    const gaps = points.map((point) => distance(inPixels(point), touch));
    const index = isWithin && Math.max(width, height) < FINGER_PIXELS ? 4 : gaps.indexOf(Math.min(...gaps));
    drag(down, (from, to) => shifted(index, [to[0] - from[0], to[1] - from[1]]));
  }

  function drawnBox(from, to) {
    const box = boxAround([inside(from), inside(to)]);
    return Math.min(box[2] * layer.current.clientWidth, box[3] * layer.current.clientHeight) < 12 ? corners : cornersOf(box);
  }

  const onKey = (index) => (event) => {
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    const step = (event.shiftKey ? 0.05 : 0.01) * visiblePart(layer.current.closest(".window"))[2];
    set(shifted(index, ARROWS[event.key].map((sign) => sign * step)));
  };
  const onPointerDown = (down) => down.pointerType === "mouse" && drag(down, drawnBox);
  return html`<div class="outline" ref=${layer}>
    ${shapes(parts.map((part) => html`<polygon points=${part.join(" ")} />`), { onPointerDown })}
    ${HANDLES.map((name, index) => html`<button type="button" class="handle" aria-label="Move the ${name}"
      style=${percentages(points[index], ["left", "top"])} onPointerDown=${grab} onKeyDown=${onKey(index)} />`)}
  </div>`;
}
