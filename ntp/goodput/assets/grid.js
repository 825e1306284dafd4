// The grid of workers, coloured by their states at one moment or by their failures in the whole run.

const MARKS = { boosted: "\u25b2", slow: "\u25bc", joining: "+", idle: "\u2013", drained: "\u25cb", lost: "\u2715", quarantined: "\u25a0", stopped: "\u00b7" };
const STRONG = ["boosted", "slow", "drained", "lost", "quarantined"];
let grid = null, cursor = null; // what is drawn, and the place that the keyboard or the pointer is on

function shownMoment() {
  const incident = chosenIncident(), { at } = choice, { changes } = run.tables;
  if (incident) return replay(Math.max(0, incident.moment[0]), incident.moment[1], false);
  if (at === null) return replay(run.launches.length - 1, changes.length, run.vanished);
  return replay(launchAt(at), countUpTo(changes.at, at), at > run.launches[launchAt(at)].until);
}

function stateLooks({ launch, stateOf }) {
  const looks = {}, workers = {};
  for (const state of run.states) {
    const ink = state === "slow" ? "#1c2530" : colour(STRONG.includes(state) ? "on-strong" : "ink");
    looks[state] = { fill: colour(state), ink, mark: MARKS[state] ?? "", rank: OUT.includes(state) || state === "slow" ? 1 : 0 };
  }
  for (let worker = 0; worker < launch.size; worker++) (workers[stateOf(worker)] ??= []).push(worker);
  const present = run.states.filter((state) => workers[state]), unusual = present.filter((x) => x !== "healthy" && x !== "stopped");
  return {
    of: (worker) => looks[stateOf(worker)],
    legend: present.map((state) => [looks[state], `${whole(workers[state].length)} ${state}`]),
    text: unusual.reverse().map((state) => `${state}: ${listed(workers[state], state === "boosted" ? 4 : 12)}`).join("; "),
  };
}

// A host's figure colours all of its workers, and a GPU's the worker that last had it.
function failureLooks() {
  const timed = choice.shading === "time out", rows = run.hardware[choice.grouping];
  const figures = new Map(rows.map((row) => [row.name, timed ? row.out_s : row.of.length]));
  const most = [...figures.values()].reduce((a, b) => Math.max(a, b), 0), levels = timed ? 4 : clamp(most, 1, 4);
  const looks = Array.from({ length: levels + 1 }, (_, rank) => ({
    fill: rank ? `color-mix(in srgb, ${colour("lost")} ${15 + (85 * rank) / levels}%, ${colour("card")})` : colour("idle"),
    ink: colour(rank > 0.7 * levels ? "on-strong" : "ink"), mark: "", rank,
  }));
  const nameOf = (worker) => (choice.grouping === "worker" ? worker : run.devices[worker]?.[choice.grouping === "host" ? 0 : 1]);
  const bound = (rank) => (timed ? inUnit((most * rank) / levels, most) : Math.floor((most * rank) / levels));
  return {
    of: (worker) => looks[Math.ceil((levels * (figures.get(nameOf(worker)) ?? 0)) / (most || 1))],
    legend: looks.slice(0, most ? undefined : 1).map((look, rank) => [look, rank ? `${timed || most > 4 ? "up to " : ""}${bound(rank)}` : "none"]),
    text: "",
  };
}

function paintGrid() {
  const { moment, seats, looks } = grid, { cell } = seats, pen = context($("grid"), seats.height + 6);
  const side = cell - (cell > 20 ? 3 : cell > 3 ? 1 : 0), ringed = new Set(chosenIncident()?.workers), late = [], rings = [];
  pen.translate(0, 3);
  let lastFill = null; // setting a colour parses it, which is slow for thousands of cells
  const paint = (place, worker, look, grow) => {
    const [x, y] = seats.corner(place);
    if (lastFill !== look.fill) pen.fillStyle = lastFill = look.fill;
    pen.fillRect(x - grow, y - grow, side + 2 * grow, side + 2 * grow);
    if (cell < 11 || !(look.mark || cell >= 28)) return;
    Object.assign(pen, { fillStyle: (lastFill = look.ink), textAlign: "center" });
    const lines = [cell >= 28 ? String(worker) : "", look.mark].filter(Boolean);
    lines.forEach((line, index) => pen.fillText(line, x + side / 2, y + side / 2 + 1 + 12 * index - 6 * (lines.length - 1)));
  };
  moment.places.forEach((worker, place) => {
    const look = looks.of(worker);
    if (look.rank) late.push([place, worker, look]);
    else paint(place, worker, look, 0);
    if ((ringed.has(worker) && (cell > 8 || ringed.size <= 16)) || place === cursor) rings.push(place);
  });
  // Among tiny cells, those that matter are drawn larger.
  const grow = late.length < moment.places.length / 50 ? Math.max(0, (5 - side) / 2) : 0;
  for (const one of late.sort((a, b) => a[2].rank - b[2].rank)) paint(...one, grow);
  Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 2, fillStyle: colour("faint") });
  for (const place of rings) {
    const [x, y] = seats.corner(place), out = cell > 8 ? 1 : 5;
    pen.strokeRect(x - out, y - out, side + 2 * out, side + 2 * out);
  }
  for (const [text, x, y, textAlign] of seatLabels(seats, moment.launch)) Object.assign(pen, { textAlign }).fillText(text, x, y);
}

function describePlace(place) {
  const { moment: { launch, places, stateOf }, seats } = grid, worker = places[place];
  const failed = run.hardware.worker.find(({ name }) => name === worker), at = shownTime() ?? run.span;
  // Of the past, the page knows only the devices that failed, and those that are still in use.
  const own = failed?.of.map((index) => run.failures[index]).filter(([time]) => launch.at <= time && time <= at + 0.002);
  const [host, uuid, since] = (OUT.includes(stateOf(worker)) && own?.at(-1)?.slice(4, 6).concat(0)) || (run.devices[worker] ?? []);
  const known = since <= at + 0.002;
  return [
    `worker ${worker}: ${stateOf(worker)}`, place < seats.seats ? groupName(Math.floor(place / launch.tp), launch) : "spare",
    known && host, known && uuid, failed && `${counted(failed.of.length, "failure")} in the run, out for ${inUnit(failed.out_s)}`,
  ].filter(Boolean).join(" \u00b7 ");
}

function drawGrid() {
  if (($("workers").hidden = !run.launches.length)) return;
  const moment = shownMoment(), at = shownTime(), byState = choice.shading === "state", [from, to] = shownRange();
  grid = { moment, seats: arrange(moment.launch, $("grid").clientWidth), looks: byState ? stateLooks(moment) : failureLooks() };
  if (cursor >= moment.launch.size) cursor = null;
  paintGrid();
  const latest = run.ended ? "when the job ended" : run.vanished || (run.running && run.live) ? "now" : "at the log's last line";
  const when = !byState ? `${choice.shading} by ${choice.grouping}, in the whole run` : at === null ? latest : `in the past: ${dated(at)}`;
  Object.assign($("moment"), { textContent: when, className: byState && at !== null ? "past" : "" });
  Object.assign($("present"), { hidden: at === null, textContent: run.running && run.live ? "back to now" : "back to the latest" });
  Object.assign($("slider"), { value: at === null ? 1000 : (1000 * (at - from)) / (to - from), ariaValueText: when, hidden: !byState });
  fill("shadings", ["state", "failures", "time out"].map((shading) =>
    button(shading, "", () => choose({ shading }), shading === choice.shading, shading)));
  fill("legend", grid.looks.legend.map(([look, text]) =>
    element("span", "", styled(element("i", "", look.mark), { background: look.fill, color: look.ink }), text)));
  $("unusual").textContent = grid.looks.text;
  describeCursor();
}

function describeCursor() {
  const { across, wraps } = grid.seats;
  const guide = across > 1 ? `${across} replicas to a line` : wraps ? "A block for each replica" : "A line for each replica";
  $("worker").textContent = cursor === null ? `${guide}. Point at a worker for its host and GPU.` : describePlace(cursor);
}

// Among tiny cells, one that matters is taken from further away.
function placeNear(x, y) {
  const { seats, moment, looks } = grid;
  let nearest = null, least = Math.max(6, seats.cell * 0.75);
  moment.places.forEach((worker, place) => {
    const [left, top] = seats.corner(place), away = Math.hypot(left + seats.cell / 2 - x, top + seats.cell / 2 - y);
    const weighed = seats.cell < 6 && away < 6 && looks.of(worker).rank ? away / 4 : away;
    if (weighed < least) [nearest, least] = [place, weighed];
  });
  return nearest;
}

function listenToGrid() {
  const moveTo = (place, ring) => {
    cursor = place;
    describeCursor();
    if (ring) paintGrid();
  };
  $("grid").onpointermove = $("grid").onpointerdown = (event) => {
    moveTo(placeNear(event.offsetX, event.offsetY - 3), false);
    showTip(event, cursor === null ? "" : describePlace(cursor).replaceAll(" \u00b7 ", "\n"));
  };
  $("grid").onpointerleave = (event) => showTip(event, "");
  $("grid").onkeydown = (event) => {
    const { stages, tp, size } = grid.moment.launch, line = grid.seats.wraps ? tp : grid.seats.across * stages * tp;
    const stride = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -line, ArrowDown: line }[event.key];
    if (!stride) return;
    event.preventDefault();
    moveTo(cursor === null ? 0 : clamp(cursor + stride, 0, size - 1), true);
  };
  $("present").onclick = () => {
    choose({ incident: null, at: null });
    $("grid").focus({ preventScroll: true });
  };
  $("slider").oninput = ({ target }) => {
    const [from, to] = shownRange();
    chooseTime(from + ((to - from) * target.value) / 1000);
  };
}
