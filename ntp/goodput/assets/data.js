// The run, as unpacked from the views that `view.py` and `columns.py` make.

let run = null;

async function inflate(text) {
  const bytes = Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackColumn({ scale, first, data }, count, before) {
  const bytes = await inflate(data), start = before.length;
  const values = new (scale ? Float64Array : Float32Array)(start + count), bits = new Uint32Array(values.buffer);
  values.set(before);
  for (let row = 0, value = first, last = bytes.length - count; row < count; row++) {
    let folded = 0;
    for (let at = last + row; at >= 0; at -= count) folded = folded * 256 + bytes[at];
    value += bytes[row] & 1 ? -(folded + 1) / 2 : folded / 2;
    if (scale) values[start + row] = value / scale;
    else bits[start + row] = value << 8;
  }
  return values;
}

async function unpackTable({ from, count, stride, columns }, old) {
  const table = { length: from + count, stride };
  await Promise.all(Object.entries(columns).map(async ([name, column]) => {
    table[name] = await unpackColumn(column, count, from ? old[name].subarray(0, from) : []);
  }));
  return table;
}

// A view has the whole run, or what has changed since the one before.
async function takeView(view) {
  const old = view.anew === false ? run : { tables: {}, incidents: [] }, tables = {};
  const [packed] = await Promise.all([
    inflate(view.lists),
    ...Object.entries(view.tables).map(async ([name, table]) => {
      tables[name] = await unpackTable(table, old.tables[name]);
    }),
  ]);
  const lists = JSON.parse(new TextDecoder().decode(packed));
  const incidents = old.incidents.slice(0, lists.first_incident).concat(lists.incidents);
  incidents.forEach((incident, index) => Object.assign(incident, { index, slowdown_s: lists.slowdowns[index] }));
  run = { devices: old.devices, ...view, ...lists, incidents, tables };
  for (const launch of run.launches) launch.until ??= run.span;
  run.steps = withSpans(tables.steps);
  run.shortGroups = shortGroups();
}

// How many of the ascending `values` are at most `value`.
function countUpTo(values, value) {
  let low = 0, high = values.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (values[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

const UNDONE = 1, SKIPPED = 2, FIRST = 4; // a step's flags; no line leads to a FIRST one

// Adds each step's flags and beginning, and the running sums of all tokens and of those that stand.
function withSpans(steps) {
  const { at, seconds, step, tokens, length } = steps, { undone, skipped } = run.tables;
  const flags = new Uint8Array(length), began = new Float64Array(length);
  const sums = { all: new Float64Array(length + 1), kept: new Float64Array(length + 1) }, { all, kept } = sums;
  undone.first.forEach((first, index) => flags.fill(UNDONE, first, undone.stop[index]));
  for (const row of skipped.row) flags[row] |= SKIPPED;
  for (const launch of run.launches) flags[countUpTo(at, launch.at)] |= FIRST;
  for (let row = 0; row < length; row++) {
    const before = row ? at[row - 1] : 0;
    if (row && step[row] <= step[row - 1]) flags[row] |= FIRST;
    // A short wait counts with its step. A longer one is a stop, in which nothing was trained.
    began[row] = at[row] - before > 1.1 * seconds[row] + 0.002 ? at[row] - Math.max(seconds[row], 0.001) : before;
    if (began[row] - before > 5 * seconds[row]) flags[row] |= FIRST;
    all[row + 1] = all[row] + tokens[row];
    kept[row + 1] = kept[row] + (flags[row] & UNDONE ? 0 : tokens[row]);
  }
  return { ...steps, flags, began, sums };
}

// Tokens a second between two times, of "all" steps or of those "kept".
function rateBetween(from, to, which) {
  const { at, began, length } = run.steps, sums = run.steps.sums[which];
  const upTo = (time) => {
    const row = countUpTo(at, time);
    const part = row < length && time > began[row] ? (time - began[row]) / (at[row] - began[row]) : 0;
    return sums[row] + (part ? part * (sums[row + 1] - sums[row]) : 0);
  };
  return (upTo(to) - upTo(from)) / (to - from);
}
