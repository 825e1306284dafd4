// Which plots the run has. Those out of sight are drawn when they come into it.

const panels = new Map(); // by canvas
const sight = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const panel = panels.get(target);
    if (panel && (panel.seen = isIntersecting) && panel.stale) drawPanel(target);
  }
}, { rootMargin: "300px" });

function mainPanels() {
  const groups = Math.max(...run.launches.map((launch) => launch.replicas * launch.stages), 0);
  const { stages, tp } = run.launches.at(-1) ?? {};
  const degrees = {
    title: `Degree of each replica${stages > 1 ? "/stage" : ""}`, note: `green is ${tp}, yellow one short, red more, grey parked`,
    height: 12 + clamp(13 * groups, 30, groups > 16 ? 96 : 208), paint: paintDegrees,
  };
  return [
    { title: "Tokens a second", note: "dotted, the healthy rate", height: 104, paint: paintRate, ticks: true },
    { title: "Loss", height: 96, paint: (frame) => paintValues(frame, run.steps.loss) },
    ...(groups ? [degrees] : []),
  ].map((panel, index, all) => ({ ...panel, dated: index === all.length - 1 }));
}

function morePanels() {
  const { out, boost_w, power_w } = run.tables, made = run.simulated ? " (simulated)" : "";
  const level = (title, table, name, unit) =>
    table.value.some((value) => value > 0) ? [{ title, paint: (frame) => paintLevel(frame, table, name, unit) }] : [];
  const named = (names, prefix, source) => names.map((title, index) => {
    const { value, row, stride } = run.tables[prefix + index];
    const note = source + (stride > 1 ? `; to fit the file, the least and the most of every ${stride}` : "");
    return { title, note, paint: (frame) => paintValues(frame, value, row, prefix === "e") };
  });
  return [
    { title: "Gradient norm", paint: (frame) => paintValues(frame, run.steps.grad_norm) },
    ...level("Workers out", out, "lost", "out"),
    ...level(`Boost: power limits above the usual, summed, W${made}`, boost_w, "accent", `W above the usual${made}`),
    ...level("Power drawn by all GPUs, W", power_w, "accent", "W"),
    ...named(run.evaluations, "e", "evaluation"),
    ...named(run.metrics, "m", "step.log"),
  ].map((panel) => ({ ...panel, height: 96, dated: true }));
}

function drawPanel(canvas) {
  const panel = panels.get(canvas), frame = new Frame(canvas, panel.height, panel.dated);
  Object.assign(panel, { frame, stale: false, describe: panel.paint(frame) });
  frame.drawMarks(panel.ticks);
}

function placePanels(id, wanted) {
  const parent = $(id);
  while (parent.children.length > wanted.length) {
    panels.delete(parent.lastChild.lastChild);
    parent.lastChild.remove();
  }
  wanted.forEach((panel, index) => {
    if (!parent.children[index]) {
      parent.append(element("div", "", element("h3", ""), element("canvas", "")));
      sight.observe(parent.lastChild.lastChild);
    }
    const [title, canvas] = parent.children[index].children;
    title.replaceChildren(panel.title, element("span", "note", panel.note ?? ""));
    Object.assign(canvas, { role: "img", ariaLabel: panel.title }).style.height = `${panel.height + 18 * panel.dated}px`;
    panels.set(canvas, { ...panel, stale: true, seen: id === "plots" || panels.get(canvas)?.seen });
  });
}

function drawPlots() {
  placePanels("plots", mainPanels());
  placePanels("more-plots", morePanels());
  for (const [canvas, panel] of panels) if (panel.seen) drawPanel(canvas);
  const [from, to] = shownRange().map(dated);
  $("range").textContent = `${from} to ${to.slice(to.startsWith(from.slice(0, 10)) ? 11 : 0)}`;
  const { undone, skipped } = run.tables;
  const keys = [
    ["lost", "fault", run.incidents.some(({ kind }) => kind === "fault")], ["undone", "undone steps", undone.length],
    ["quarantined", "skipped steps", skipped.length], ["down", "downtime", run.launches.length > 1],
  ].filter(([, , occurs]) => occurs);
  fill("key", [
    ...keys.map(([name, text]) => element("span", "", styled(element("i", ""), { background: `var(--${name})` }), text)),
    element("span", "", "Drag to zoom; click to see the workers then."),
  ]);
  const many = run.most_names ? `; only the first ${run.most_names} names are plotted` : "";
  $("training-note").textContent = `the same range as above${many}`;
}
