// Any moment of the run, replayed from the changes that `history.py` lists.

const [STATE, PLACE, DEGREE] = [0, 1, 2];
const OUT = ["drained", "lost", "quarantined"];

const launchAt = (at) => Math.max(0, run.launches.findLastIndex((launch) => launch.at <= at));
const changesOf = (index) => [run.launches[index].first, run.launches[index + 1]?.first ?? run.tables.changes.length];

// The workers' states and places in that launch, after so many changes of the whole run.
function replay(index, changes, stopped) {
  const launch = run.launches[index], { kind, key, count, value } = run.tables.changes;
  const states = new Uint8Array(launch.size).fill(run.states.indexOf("joining"));
  const places = Int32Array.from(states.keys());
  const [first, last] = changesOf(index);
  for (let row = first; row < Math.min(last, changes); row++) {
    if (kind[row] === STATE) states.fill(value[row], key[row], key[row] + count[row]);
    for (let more = 0; kind[row] === PLACE && more < count[row]; more++) places[key[row] + more] = value[row] + more;
  }
  const names = run.states.map((state) => (stopped && !OUT.includes(state) ? "stopped" : state));
  return { launch, places, stateOf: (worker) => names[states[worker]] ?? "idle" };
}

// The stretches in which a group was below its full degree; at 0 it did not train.
function shortGroups() {
  const { at, kind, key, count, value } = run.tables.changes, stretches = [];
  run.launches.forEach((launch, index) => {
    const open = new Map(), [first, last] = changesOf(index);
    let trainedFrom = null;
    for (let row = first; row < last; row++) {
      for (let group = key[row]; kind[row] === DEGREE && group < key[row] + count[row]; group++) {
        trainedFrom ??= at[row];
        if (open.has(group)) open.get(group).to = at[row];
        open.delete(group);
        if (value[row] >= launch.tp) continue;
        open.set(group, { launch, group, degree: value[row], from: at[row], to: launch.until });
        stretches.push(open.get(group));
      }
    }
    launch.trainedFrom = trainedFrom ?? launch.until;
  });
  return stretches;
}

function groupName(group, { stages }) {
  return `replica ${Math.floor(group / stages)}${stages > 1 ? `, stage ${group % stages}` : ""}`;
}
