// Making elements. A run's own text reaches the page only as text nodes, or drawn on a canvas.

const $ = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function styled(made, style) {
  Object.assign(made.style, style);
  return made;
}

// `key` is what it is known by when `fill` has replaced it.
function button(key, className, onclick, pressed, ...children) {
  const made = element("button", className, ...children);
  Object.assign(made, { onclick }).dataset.key = key;
  if (pressed !== null) made.setAttribute("aria-pressed", pressed);
  return made;
}

let refreshing = false; // news is being drawn, and not a choice of the user's

// What has not changed stays, and news waits for a selection. The keyboard's focus stays in any case.
function fill(id, children) {
  const parent = $(id), made = parent.cloneNode(false);
  made.append(...children);
  const copying = refreshing && !getSelection().isCollapsed && parent.contains(getSelection().anchorNode);
  if (copying || made.isEqualNode(parent)) return;
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...made.childNodes);
  if (key) [...parent.querySelectorAll("button")].find((x) => x.dataset.key === key)?.focus({ preventScroll: true });
}

// Cleared, and in CSS pixels.
function context(canvas, height) {
  const width = canvas.clientWidth, ratio = window.devicePixelRatio;
  canvas.style.height = `${height}px`;
  Object.assign(canvas, { width: Math.round(width * ratio), height: Math.round(height * ratio) });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  return Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", lineJoin: "round" });
}

function showTip(event, text) {
  const tip = Object.assign($("tip"), { hidden: !text, textContent: text });
  const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - tip.offsetWidth - 6);
  styled(tip, { left: `${Math.max(0, left)}px`, top: `${Math.max(0, event.clientY - tip.offsetHeight - 12)}px` });
}

// `order` is {by, down}. A second click on a column turns it round.
function sortButton(order, by, label, downFirst, redrawList) {
  const sorted = order.by === by;
  const sort = () => redrawList(Object.assign(order, { down: order.by === by ? !order.down : downFirst, by }));
  return button(by, "plain", sort, sorted, label + (sorted ? (order.down ? " \u2193" : " \u2191") : ""));
}

function sortedBy(rows, key, down) {
  const { compare } = new Intl.Collator("en", { numeric: true });
  const keyed = rows.map((row) => [key(row), row]);
  keyed.sort(([a], [b]) => (down ? -1 : 1) * (typeof a === "number" ? a - b : compare(a, b)));
  return keyed.map(([, row]) => row);
}
