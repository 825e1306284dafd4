// The list of incidents, and the details of the one that is chosen.

const PAGE_OF_INCIDENTS = 60;
const incidentList = { order: { by: "at", down: true }, shown: PAGE_OF_INCIDENTS, rows: [] };

// The hosts and GPUs that its workers failed on.
function hardwareOf(incident) {
  run.failuresOf ??= Map.groupBy(run.failures, ([, worker]) => worker);
  const own = incident.workers.flatMap((worker) => run.failuresOf.get(worker) ?? []);
  const then = own.filter(([at]) => at >= incident.at - 1 && at <= incident.until);
  return [4, 5].map((column) => [...new Set(then.map((failure) => failure[column]).filter(Boolean))]);
}

// A word that ends in a digit does not match a longer number, and "worker 7" is matched whole.
function matcher(query) {
  const patterns = (query.match(/worker\s+\d+|\S+/gi) ?? []).map((word) => {
    const plain = word.replace(/[^\w\s]/g, (sign) => (sign.charCodeAt(0) < 128 ? `\\${sign}` : sign)).replace(/\s+/, " ");
    return new RegExp(`${/^\d/.test(word) ? "(?<!\\d)" : ""}${plain}${/^GPU-/i.test(word) || !/\d$/.test(word) ? "" : "(?!\\d)"}`, "i");
  });
  return (incident) => {
    const workers = incident.workers.map((worker) => `worker ${worker}`);
    const text = [incident.cause, dated(incident.at), ...workers, ...hardwareOf(incident).flat()].join("\n");
    return patterns.every((pattern) => pattern.test(text));
  };
}

function listIncidents() {
  const query = $("search").value.trim(), kind = $("kind").value, { by, down } = incidentList.order;
  const ofKind = run.incidents.filter((incident) => !kind || incident.kind === kind);
  const rows = query ? ofKind.filter(matcher(query)) : ofKind, all = run.incidents.length;
  incidentList.rows = sortedBy(rows, (incident) => (by === "at" ? incident.index : incident[by]), down);
  const lost = rows.reduce((sum, { lost_s }) => sum + lost_s, 0);
  const count = rows.length < all ? `${whole(rows.length)} of ${whole(all)}` : whole(all);
  $("incident-note").textContent = all ? `${count}, which lost ${inUnit(lost)}` : "none";
  drawIncidents();
}

function listIncidentsAnew() {
  incidentList.shown = PAGE_OF_INCIDENTS;
  listIncidents();
  $("rows").scrollTop = 0;
}

function drawIncidents() {
  const { order, shown, rows } = incidentList;
  const columns = [
    ["at", "when", true], ["cause", "cause", false], ["lost_steps", "undone", true],
    ["slowdown_s", "slower steps", true], ["lost_s", "time lost", true],
  ];
  fill("orders", columns.map(([by, label, down]) => sortButton(order, by, label, down, listIncidentsAnew)));
  const made = rows.slice(0, shown).map((incident) => {
    const { index, at, step, lost_s, lost_steps, slowdown_s, recovered, cause, kind } = incident;
    const costs = [lost_steps && `${whole(lost_steps)} undone`, slowdown_s && `${inUnit(slowdown_s, 0)} in slower steps`];
    const show = () => {
      chooseIncident(index);
      if ($("chosen").getBoundingClientRect().top < 0) $("history").scrollIntoView();
    };
    return button(
      `incident ${index}`, `incident ${kind}`, show, index === choice.incident,
      element("span", "note", [dated(at), `step ${whole(step)}`, ...costs.filter(Boolean)].join(" \u00b7 ")),
      element("b", "", recovered ? inUnit(lost_s, 0) : "not recovered"), element("span", "cause", cause),
    );
  });
  const more = () => drawIncidents((incidentList.shown += 5 * PAGE_OF_INCIDENTS));
  if (rows.length > shown) made.push(button("more", "more", more, null, "show more"));
  fill("rows", made);
  drawChosen();
}

function drawChosen() {
  const incident = chosenIncident();
  if (($("chosen").hidden = !incident)) return;
  const [hosts, gpus] = hardwareOf(incident).map((names) => names.slice(0, 3).join(", ") + (names.length > 3 ? ", ..." : ""));
  const facts = {
    at: dated(incident.at), step: whole(incident.step), lost: inUnit(incident.lost_s, 0),
    "to detect": inUnit(incident.detect_s, 0), "to recover": incident.recovered ? inUnit(incident.recover_s, 0) : "not yet",
    "steps undone": whole(incident.lost_steps), "slower steps": incident.slowdown_s && inUnit(incident.slowdown_s, 0),
    moved: incident.moved, degrees: incident.degrees, boost: incident.boost, host: hosts, GPU: gpus,
  };
  const pairs = Object.entries(facts).filter(([, value]) => value);
  fill("chosen", [
    button("close", "", () => choose({ incident: null, range: null }), null, "close"),
    element("b", "", incident.cause),
    element("dl", "", ...pairs.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value)))),
  ]);
}

function listenToIncidents() {
  $("search").oninput = $("kind").onchange = listIncidentsAnew;
  $("rows").onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  };
}
