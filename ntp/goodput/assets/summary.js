// The header, the figures, where the time went, and what ntp saved.

const FAULTS = ["detection", "recovery", "repeated", "downtime"];
const QUIET_S = 30;

// `heard` is the Unix time of the server's latest answer, and `trouble` why it has not answered since.
function drawStatus(heard, quiet, trouble) {
  const [word, level] = run.condition, when = stamp(heard ?? run.written).slice(0, 19);
  const silent = run.running && quiet >= QUIET_S;
  const text = trouble ? "out of date" : !run.live && run.running ? "running when this was written" : word;
  $("status").textContent = text + (silent && !trouble ? `, with nothing logged for ${inUnit(quiet).replace(/\.\d+/, "")}` : "");
  $("status").className = trouble ? "error" : silent ? "warning" : level;
  $("updated").textContent = `${run.live ? "updated" : "written"} ${when}`;
  $("zone").textContent = `times in ${zoneName()}`;
  $("zone").disabled = !new Date().getTimezoneOffset();
  const notice = trouble ? `${trouble} This page was last updated at ${when} ${zoneName()}, and keeps trying.` : "";
  if ($("offline").textContent !== notice) Object.assign($("offline"), { hidden: !trouble, textContent: notice });
}

function drawHeader() {
  $("name").textContent = run.name;
  const waiting = "There is no log yet. The run will appear here when its job starts.";
  $("headline").textContent = run.began === null ? waiting : `${run.headline}, began ${dated(0)}`;
  fill("alerts", run.alerts.map(([text, level]) => element("li", `alert ${level}`, text)));
}

function drawFigures() {
  const [worst] = run.hardware.worker, links = { "time lost": "#time", failures: "#hardware" };
  const failures = ["failures", whole(run.failures.length), worst ? `most by worker ${worst.name}: ${worst.of.length}` : "of workers"];
  fill("figures", [...run.figures, failures].map(([name, value, context]) => {
    const parts = [element("span", "label", name), element("b", value.length > 9 ? "long" : "", value), element("span", "label", context)];
    return links[name] ? Object.assign(element("a", "", ...parts), { href: links[name] }) : element("div", "", ...parts);
  }));
}

function drawCosts() {
  const bar = (kind, part) => styled(element("div", `bar ${kind}`), { width: `${100 * part}%` });
  const [productive, ...causes] = run.spent, most = Math.max(...causes.map(([, seconds]) => seconds)) || 1;
  const lost = causes.reduce((sum, [, seconds]) => sum + seconds, 0), total = run.figures.find(([name]) => name === "time lost")[1];
  const row = (kind, name, time, share, ...more) =>
    element("tr", kind, element("td", "", name), element("td", "number", time), element("td", "number", share), element("td", "", ...more));
  fill("spent", [
    ...causes.toSorted((a, b) => b[1] - a[1]).map(([name, seconds, ...words]) =>
      row(seconds < 0.005 ? "none" : "", name, ...words, bar(FAULTS.includes(name) ? "fault" : "", seconds / most))),
    row("total", "time lost", total, `${((100 * lost) / (lost + productive[1] || 1)).toFixed(1)}%`),
    row("", productive[0], ...productive.slice(2)),
  ]);
  $("slowdown").textContent = run.slowdown;
  const savings = run.savings ?? [], longest = Math.max(...savings.map(([, seconds]) => seconds)) || 1;
  fill("savings", savings.map(([policy, seconds, time, verdict], index) => element(
    "div", "", element("span", "", `${policy}: ${time} lost`), element("b", "", verdict), bar(index ? "" : "own", seconds / longest),
  )));
  $("assumed").textContent = run.savings
    ? `The simulator replays this run's outages with its measured costs. A restart takes ${run.restart}, with no wait in a queue, `
      + `and goes on with the replicas that are whole. ${run.saving} ntp's figure is of its incidents and its slower steps. `
      + "The time between launches is left out of all three."
    : "There is nothing to compare until a worker has been out, and a healthy step has been timed.";
}
