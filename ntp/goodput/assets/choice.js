// What the user has chosen to look at. No news from the server changes it.

const choice = {
  range: null, // [from, to] of the plots; null for the whole run, as it grows
  incident: null, // its index
  at: null, // the time that the grid shows, unless it shows an incident; null follows the latest
  shading: "state",
  grouping: "worker", // of the hardware
};

const chosenIncident = () => run.incidents[choice.incident] ?? null;
const shownRange = () => choice.range ?? [0, run.span || 1];
const shownTime = () => chosenIncident()?.moment[2] ?? choice.at;

function choose(changes) {
  Object.assign(choice, changes);
  redraw();
}

function zoomTo(from, to) {
  const width = Math.max(0.05, to - from), start = clamp(from, 0, Math.max(0, run.span - width));
  choose({ range: width >= run.span ? null : [start, start + width] });
}

// With the steps that it undid, and some on either side.
function rangeAround(from, to, stepsUndone = 0) {
  const { at, length } = run.steps, margin = Math.max(0.5, (to - from) / 4);
  const first = countUpTo(at, from) - stepsUndone - 16, last = countUpTo(at, to) + 15;
  return [
    Math.max(0, Math.min(from - margin, first < 0 ? 0 : at[first])),
    Math.min(run.span + 0.001, Math.max(to + margin, last < length ? at[last] : run.span)),
  ];
}

function chooseIncident(index) {
  const { at, until, lost_steps } = run.incidents[index];
  choose({ incident: index, at: null, shading: "state", range: rangeAround(at, Math.max(at, until), lost_steps) });
}

function chooseTime(at) {
  choose({ incident: null, at: at < run.span ? Math.max(0, at) : null, shading: "state" });
}
