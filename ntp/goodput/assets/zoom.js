// Moving about in the plots: by button, by key, and by pointer. An upright swipe scrolls the page.

function zoomBy(factor) {
  const [from, to] = shownRange(), at = shownTime();
  const centre = at !== null && from <= at && at <= to ? at : (from + to) / 2, half = ((to - from) * factor) / 2;
  zoomTo(centre - half, centre + half);
}

function moveBy(part) {
  const [from, to] = shownRange(), shift = (to - from) * part;
  zoomTo(from + shift, to + shift);
}

const showAll = () => choose({ range: null });
const ZOOM_KEYS = {
  ArrowLeft: () => moveBy(-0.25), ArrowRight: () => moveBy(0.25),
  "+": () => zoomBy(0.5), "=": () => zoomBy(0.5), "-": () => zoomBy(2), 0: showAll,
};

function drawZooms() {
  const named = (key, text, ariaLabel) => Object.assign(button(key, "", ZOOM_KEYS[key], null, text), { ariaLabel, title: ariaLabel });
  const latest = [["last day", 86400], ["last hour", 3600]].filter(([, seconds]) => run.span > 1.5 * seconds);
  fill("zooms", [
    named("ArrowLeft", "\u2190", "Earlier"), named("ArrowRight", "\u2192", "Later"),
    named("+", "+", "Zoom in"), named("-", "\u2212", "Zoom out"),
    ...latest.map(([text, seconds]) => button(text, "", () => zoomTo(run.span - seconds, run.span), null, text)),
    button("all", "", showAll, choice.range === null, "whole run"),
  ]);
}

function listenToPlots(area) {
  let drag = null;
  const marker = styled(element("div", ""), { position: "fixed", background: "var(--accent)", opacity: 0.2, pointerEvents: "none" });
  const within = (event, canvas) => {
    const { frame } = panels.get(canvas), box = canvas.getBoundingClientRect();
    const x = clamp(event.clientX - box.left, frame.left, frame.right);
    return { x, y: event.clientY - box.top, at: frame.timeAt(x), box };
  };
  const release = () => {
    drag = null;
    marker.remove();
  };
  area.onpointerdown = (event) => {
    if (event.button || !panels.get(event.target)?.frame) return;
    drag = { canvas: event.target, ...within(event, event.target) };
    event.target.setPointerCapture(event.pointerId);
  };
  area.onpointermove = (event) => {
    const panel = panels.get(event.target);
    if (!panel?.frame) return showTip(event, "");
    const { x, y, at, box } = within(event, event.target);
    const near = run.incidents.findLast((incident) => Math.abs(panel.frame.x(incident.at) - x) < 3 || (incident.at <= at && at <= incident.until));
    showTip(event, [dated(at), panel.describe(at, x, y), near && `${dated(near.at).slice(11)} ${near.cause.slice(0, 120)}`].filter(Boolean).join("\n"));
    if (!drag) return;
    const edges = { left: box.left + Math.min(x, drag.x), width: Math.abs(x - drag.x), top: box.top, height: box.height };
    for (const [name, pixels] of Object.entries(edges)) marker.style[name] = `${pixels}px`;
    document.body.append(marker);
  };
  area.onpointerup = (event) => {
    if (!drag) return;
    const start = drag, { x, at } = within(event, drag.canvas);
    release();
    if (Math.abs(x - start.x) > 6) zoomTo(Math.min(at, start.at), Math.max(at, start.at));
    else chooseTime(at);
  };
  area.onpointercancel = release;
  area.onpointerleave = (event) => showTip(event, "");
  area.ondblclick = () => choose({ range: null, at: null });
  area.onkeydown = (event) => {
    if (!Object.hasOwn(ZOOM_KEYS, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    ZOOM_KEYS[event.key]();
  };
}
