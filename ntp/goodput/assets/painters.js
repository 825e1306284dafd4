// The kinds of plot. Each draws on a frame, and returns a function that puts a point in words.

function stepWords(row) {
  const { step, flags } = run.steps;
  return `step ${whole(step[row])}${flags[row] & UNDONE ? ", undone" : ""}${flags[row] & SKIPPED ? ", skipped" : ""}`;
}

// A pixel shows the mean rate in its time, so a stop is as deep and as long as it was.
function paintRate(frame) {
  const { pen } = frame, edges = Array.from({ length: Math.ceil(frame.width) + 1 }, (_, x) => frame.timeAt(frame.left + x));
  const rates = (which) => edges.slice(1).map((to, x) => rateBetween(edges[x], to, which));
  const all = rates("all"), kept = rates("kept");
  frame.scale(0, Math.max(run.healthy_rate ?? 0, ...all));
  frame.clip();
  for (const [name, tops, bottoms] of [["accent", kept, []], ["undone", all, kept]]) {
    pen.fillStyle = colour(name);
    tops.forEach((rate, x) => {
      const top = frame.y(rate), height = frame.y(bottoms[x] ?? 0) - top;
      if (height < 0.01) return;
      Object.assign(pen, { globalAlpha: name === "accent" ? 0.22 : 0.5 }).fillRect(frame.left + x, top, 1, height);
      const before = frame.y(tops[x - 1] || rate); // so that the edge is one line
      Object.assign(pen, { globalAlpha: 1 }).fillRect(frame.left + x, Math.min(top, before), 1, Math.abs(top - before) + 1.3);
    });
  }
  pen.fillStyle = colour("faint");
  const other = run.launches.findLastIndex((x) => x.size !== run.launches.at(-1).size); // its rate was another
  const since = other < 0 ? frame.left : Math.max(frame.left, frame.x(run.launches[other + 1].at));
  for (let x = since; run.healthy_rate && x < frame.right; x += 5) pen.fillRect(x, frame.y(run.healthy_rate), 2, 1);
  return (at, x) => {
    const row = countUpTo(run.steps.at, at), rate = all[clamp(Math.floor(x - frame.left), 0, all.length - 1)];
    return `${whole(rate)} tokens a second\n${at >= run.steps.began[row] ? stepWords(row) : "no step under way"}`;
  };
}

// A value for each step, or for those of `rows`. Where a pixel has several, their range and mean.
function paintValues(frame, values, rows, sparse) {
  const { pen } = frame, { at, flags } = run.steps, rowOf = rows ? (index) => rows[index] : (index) => index;
  const upTo = (time) => (rows ? countUpTo(rows, countUpTo(at, time) - 1) : countUpTo(at, time));
  const first = Math.max(0, upTo(frame.from) - 1), stop = Math.min(values.length, upTo(frame.to) + 1);
  const dense = stop - first > frame.width, points = [], marks = new Set();
  let point = null, least = Infinity, most = -Infinity, broken = true, passed = rowOf(first);
  for (let index = first; index < stop; index++) {
    const row = rowOf(index), value = values[index], x = frame.x(at[row]), undone = flags[row] & UNDONE;
    while (passed < row) if (flags[++passed] & FIRST && !sparse) broken = true;
    if (flags[row] & SKIPPED && !sparse) marks.add(Math.round(x));
    if (!Number.isFinite(value)) broken = true;
    if (!Number.isFinite(value)) continue;
    if (!(dense && point && x < point.edge && undone === point.undone)) {
      points.push((point = { x, edge: Math.floor(x) + 1, undone, broken, least: value, most: value, sum: 0, count: 0 }));
    }
    [point.sum, point.count, broken] = [point.sum + value, point.count + 1, false];
    if (value < point.least) point.least = value;
    if (value > point.most) point.most = value;
  }
  const inside = points.filter(({ x }) => x >= frame.left - 1 && x <= frame.right + 1);
  for (const one of inside.length > 1 ? inside : points) [least, most] = [Math.min(least, one.least), Math.max(most, one.most)];
  frame.scale(least, most);
  frame.clip();
  const colours = [colour("accent"), colour("undone")], dotted = points.length < frame.width / 7;
  points.forEach((one, index) => {
    const before = points[index - 1], y = frame.y(one.sum / one.count), alone = one.broken && (points[index + 1]?.broken ?? true);
    Object.assign(pen, { fillStyle: colours[one.undone], strokeStyle: colours[one.undone], lineWidth: 1.3, globalAlpha: 0.25 });
    pen.fillRect(one.edge - 1, frame.y(one.most), 1, frame.y(one.least) - frame.y(one.most));
    Object.assign(pen, { globalAlpha: 1 }).beginPath();
    if (dotted || alone) pen.arc(one.x, y, dense ? 0.8 : 2, 0, 7);
    pen.fill();
    if (one.broken) return;
    pen.beginPath();
    pen.moveTo(before.x, frame.y(before.sum / before.count));
    pen.lineTo(one.x, y);
    pen.stroke();
  });
  pen.fillStyle = colour("quarantined");
  for (const x of marks) pen.fillRect(x - 1, frame.bottom - 6, 2, 7);
  return (time) => {
    let index = Math.min(upTo(time), values.length - 1);
    if (index > 0 && time - at[rowOf(index - 1)] < at[rowOf(index)] - time) index--;
    return index < 0 ? "" : `${amount(values[index])}\n${stepWords(rowOf(index))}`;
  };
}

// A step function of time, which has no value while the job is down.
function paintLevel(frame, { at, value }, name, unit) {
  const { pen } = frame, first = Math.max(0, countUpTo(at, frame.from) - 1), stop = countUpTo(at, frame.to);
  const tops = new Float32Array(Math.ceil(frame.width)).fill(-1);
  for (let index = first; index < stop; index++) {
    const [left, right] = [at[index], at[index + 1] ?? run.span].map((time) => clamp(frame.x(time) - frame.left, 0, tops.length));
    for (let x = Math.floor(left); x < right && right > left; x++) if (value[index] > tops[x]) tops[x] = value[index];
  }
  frame.scale(0, Math.max(1, ...tops), true);
  frame.clip();
  pen.fillStyle = colour(name);
  tops.forEach((top, x) => {
    if (top < 0) return;
    Object.assign(pen, { globalAlpha: 0.22 }).fillRect(frame.left + x, frame.y(top), 1, frame.bottom - frame.y(top));
    Object.assign(pen, { globalAlpha: 1 }).fillRect(frame.left + x, frame.y(top) - 0.5, 1, top ? 1.5 : 1);
  });
  return (time) => {
    const level = value[countUpTo(at, time) - 1];
    return Number.isFinite(level) ? `${whole(level)} ${unit}` : "no reading";
  };
}

// A row for each stage of each replica.
function paintDegrees(frame) {
  const { pen } = frame, height = frame.bottom - frame.top;
  // A replica has the same place in every launch, whatever its shape.
  const inView = run.launches.slice(launchAt(frame.from), launchAt(frame.to) + 1);
  const replicas = Math.max(1, ...inView.map((x) => x.replicas)), rowHeight = (own) => height / (replicas * own.stages);
  const launch = inView.at(-1), each = rowHeight(launch), { stages } = launch;
  const every = each >= 11 ? 1 : stages * Math.ceil(22 / (each * stages));
  for (let group = 0; group < replicas * stages; group += every) {
    const name = every === 1 && stages > 1 ? `${Math.floor(group / stages)}/${group % stages}` : group / stages;
    frame.label(name, frame.left - 6, frame.top + (group + 0.5) * each, "right");
  }
  frame.clip();
  const band = (own, group, from, to) => {
    const tall = rowHeight(own);
    frame.box(from, to, frame.top + group * tall, Math.max(1.5, tall - (tall > 5)), 1);
  };
  pen.fillStyle = colour("healthy");
  for (const own of run.launches.filter((x) => x.trainedFrom < x.until)) {
    if (rowHeight(own) <= 5) frame.box(own.trainedFrom, own.until, frame.top, (height * own.replicas) / replicas);
    else for (let group = 0; group < own.replicas * own.stages; group++) band(own, group, own.trainedFrom, own.until);
  }
  const shown = run.shortGroups.filter((x) => x.to >= frame.from && x.from <= frame.to);
  const [parked, oneShort, shorter, strong] = ["drained", "slow", "lost", "on-strong"].map(colour);
  for (const { launch: own, group, degree, from, to } of shown) {
    pen.fillStyle = !degree ? parked : degree === own.tp - 1 ? oneShort : shorter;
    band(own, group, from, to);
    const left = frame.x(Math.max(from, frame.from)), right = frame.x(Math.min(to, frame.to));
    if (rowHeight(own) < 11 || right - left < 40 - 24 * Boolean(degree)) continue;
    Object.assign(pen, { fillStyle: degree === own.tp - 1 ? "#1c2530" : strong, textAlign: "center" });
    pen.fillText(degree || "parked", (left + right) / 2, frame.top + (group + 0.5) * rowHeight(own));
  }
  return (at, _, y) => {
    const own = run.launches[launchAt(at)], tall = rowHeight(own), place = (y - frame.top) / tall;
    if (at < own.trainedFrom || at > own.until) return "not training";
    const near = shown.find((x) => x.from <= at && at <= x.to && Math.abs(x.group + 0.5 - place) <= Math.max(0.5, 1.5 / tall));
    const group = near?.group ?? clamp(Math.floor(place), 0, own.replicas * own.stages - 1);
    return `${groupName(group, own)}: ${near?.degree === 0 ? "parked" : `degree ${near?.degree ?? own.tp}`}`;
  };
}
