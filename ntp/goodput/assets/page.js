"use strict";
// A run's own text reaches the page only as textContent, and the plots only through plain().

const STATES = ["healthy", "boosted", "slow", "joining", "idle", "drained", "lost"];
const FAULTS = ["detection", "recovery", "repeated", "downtime"];
const [INK, BLUE, RED, GREY] = ["#1c2530", "#2463c4", "#c5362c", "#76818f"];
const REFRESH_MS = 2000;

const $ = (id) => document.getElementById(id);
const plain = (text) => text.replace(/[&<>%]/g, (c) => `&#${c.charCodeAt(0)};`);
let view = JSON.parse($("view").textContent);
let chosen = null; // the time that the grid shows; null follows the latest

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function fill(id, children) {
  const all = document.createDocumentFragment();
  for (const child of children) all.append(child);
  $(id).replaceChildren(all);
}

function unit() {
  if (view.span < 600) return [1, "seconds"];
  if (view.span < 7200) return [60, "minutes"];
  return view.span < 4 * 86400 ? [3600, "hours"] : [86400, "days"];
}

function drawFigures() {
  $("name").textContent = view.name;
  $("headline").textContent = view.headline;
  fill("problems", view.problems.map((line) => element("li", "", line)));
  fill("figures", view.figures.map(([name, value, context]) =>
    element("div", "", element("span", "label", name), element("b", "", value), element("span", "label", context))));
  const wall = view.spent.reduce((sum, [, seconds]) => sum + seconds, 0) || 1;
  const most = Math.max(...view.spent.slice(1).map(([, seconds]) => seconds)) || 1;
  fill("spent", view.spent.map(([cause, seconds, words], index) => {
    const bar = element("div", FAULTS.includes(cause) ? "bar fault" : "bar");
    bar.style.width = `${index ? (100 * seconds) / most : 0}%`;
    const cells = [cause, words, `${((100 * seconds) / wall).toFixed(1)}%`, bar];
    return element("tr", seconds < 0.005 ? "none" : "", ...cells.map((cell) => element("td", "", cell)));
  }));
}

function drawPlots() {
  const [scale, name] = unit();
  const x = (times) => times.map((time) => time / scale);
  const { steps, stages, degrees, incidents } = view;
  const groups = Math.max(1, ...degrees.values.map((row) => row.length)); // each stage of each replica
  const rows = [...Array(groups).keys()];
  const tp = Math.max(1, ...view.moments.map((moment) => moment.tp));
  const line = (yaxis, times, y, color, shape, label, more) => ({
    yaxis, x: x(times), y, mode: "lines", line: { color, shape, width: 1.5 },
    hovertemplate: `${label}<extra></extra>`, ...more,
  });
  const held = (yaxis, levels, color, label, more) => {
    const watts = levels.values.map(([value]) => value);
    return line(yaxis, [...levels.at, view.span], [...watts, watts.at(-1)], color, "hv", label, more);
  };
  const note = view.simulated ? " (simulated)" : "";
  const panels = [["Tokens a second; dotted, the healthy rate", 140], ["Loss", 130]];
  panels.push([`Degree of each replica${stages > 1 ? "/stage" : ""}`, Math.min(260, Math.max(50, 13 * groups))]);
  const traces = [
    line("y", [0, ...steps.at], [steps.rate[0], ...steps.rate], BLUE, "vh", "%{y:,.4r} tokens a second"),
    line("y", [0, view.span], [view.healthy_rate, view.healthy_rate], GREY, "linear", "",
      { hoverinfo: "skip", hovertemplate: null, line: { color: GREY, dash: "dot", width: 1 } }),
    line("y2", steps.at, steps.loss, INK, "linear", "step %{text}: loss %{y:.4f}", { text: steps.step }),
    {
      type: "heatmap", yaxis: "y3", x: x([...degrees.at, view.span]), y: rows,
      z: rows.map((r) => degrees.values.map((row) => row[r] ?? 0)),
      zmin: 0, zmax: tp, ygap: groups > 40 ? 0 : 1, showscale: false, colorscale: degreeColors(tp),
      text: rows.map((r) => Array(degrees.at.length).fill(groupName(r, stages))),
      hovertemplate: "%{text}: degree %{z}<extra></extra>",
    },
    degreeLabels(tp, groups, scale),
  ];
  if (view.draw.at.length) {
    traces.push(held(`y${panels.push(["Power drawn by all GPUs, W", 70])}`, view.draw, INK, "%{y:,.0f} W"));
  }
  if (view.boost.at.length) {
    const axis = `y${panels.push([`Power limits above the usual, summed, W${note}`, 60])}`;
    traces.push(held(axis, view.boost, BLUE, `+%{y:,.0f} W${note}`, { fill: "tozeroy" }));
  }
  const layout = plotLayout(panels, groups, scale, name);
  const opacity = Math.max(0.12, Math.min(0.6, 15 / view.marks.length));
  for (const [yaxis, overlaying] of [["y8", "y"], ["y9", "y2"]]) {
    layout[`yaxis${yaxis[1]}`] = { overlaying, range: [0, 1], visible: false, fixedrange: true };
    traces.push({
      yaxis, mode: "lines", line: { color: RED, width: 1 }, opacity, hoverinfo: "skip",
      x: x(view.marks).flatMap((at) => [at, at, null]), y: view.marks.flatMap(() => [0, 1, null]),
    });
  }
  traces.push({
    yaxis: "y8", mode: "markers", name: "incidents", marker: { color: RED, symbol: "triangle-up", size: 8 },
    x: x(incidents.map(({ at }) => at)), y: incidents.map(() => 0.03), hoverinfo: "text",
    text: incidents.map(({ cause }) => plain(cause.slice(0, 120))),
  });
  Plotly.react("plots", traces, layout, { displayModeBar: false, responsive: true, showTips: false });
}

function groupName(group, stages) {
  return `replica ${Math.floor(group / stages)}${stages > 1 ? `, stage ${group % stages}` : ""}`;
}

function degreeColors(tp) {
  const short = Math.max(0.5, 1 - 1 / tp); // one worker short must stand out at any degree
  return [[0, "#566373"], [short / 2, RED], [short, "#f5b82e"], [1, "#cde8d6"]];
}

function degreeLabels(tp, groups, scale) {
  const { at, values } = view.degrees;
  const labels = { yaxis: "y3", mode: "text", hoverinfo: "skip", x: [], y: [], text: [], textfont: { size: 10 } };
  for (let group = 0; group < groups && groups <= 20; group++) {
    for (let from = 0, to = 1; to <= at.length; to++) {
      const degree = values[from][group], stop = at[to] ?? view.span;
      if (to < at.length && values[to][group] === degree) continue;
      const worthSaying = Number.isInteger(degree) && degree > 0 && (degree < tp || groups <= 4);
      if (worthSaying && stop - at[from] > view.span / 40) {
        labels.x.push((at[from] + stop) / 2 / scale);
        labels.y.push(group);
        labels.text.push(String(degree));
      }
      from = to;
    }
  }
  return labels;
}

function plotLayout(panels, groups, scale, name) {
  const gap = 28, total = panels.reduce((sum, [, height]) => sum + height + gap, 0);
  const axis = { gridcolor: "#eceff3", zeroline: false, fixedrange: true, nticks: 4 };
  const layout = {
    height: total + 42, margin: { l: 48, r: 8, t: 0, b: 42 }, showlegend: false, hovermode: "closest",
    font: { family: "system-ui, sans-serif", size: 12, color: INK }, uirevision: scale, annotations: [],
    xaxis: {
      title: { text: `${name} since the launch` }, anchor: `y${panels.length}`,
      range: [0, (view.span || 1) / scale], gridcolor: "#eceff3", zeroline: false,
    },
  };
  let top = 1;
  panels.forEach(([text, height], index) => {
    top -= gap / total;
    layout.annotations.push({
      text, xref: "paper", yref: "paper", x: 0, y: top, xanchor: "left", yanchor: "bottom", showarrow: false,
    });
    const domain = [Math.max(0, top - height / total), top];
    layout[`yaxis${index ? index + 1 : ""}`] = { ...axis, domain, rangemode: index === 1 ? "normal" : "tozero" };
    top = domain[0];
  });
  Object.assign(layout.yaxis3, {
    range: [groups - 0.5, -0.5], dtick: Math.ceil(groups / 8), tick0: 0, showgrid: false,
  });
  const { stages } = view;
  if (stages > 1) {
    const every = groups <= 20 ? 1 : stages * Math.ceil(groups / stages / 8);
    const tickvals = [...Array(groups).keys()].filter((group) => group % every === 0);
    const ticktext = tickvals.map((group) => `${Math.floor(group / stages)}/${group % stages}`);
    Object.assign(layout.yaxis3, { tickmode: "array", tickvals, ticktext });
  }
  return layout;
}

function drawGrid() {
  const { moments } = view;
  const index = chosen === null ? moments.length - 1 : Math.max(0, moments.findLastIndex((m) => m.time <= chosen));
  Object.assign($("slider"), { max: moments.length - 1, value: index, hidden: moments.length < 2 });
  if (index < 0) return;
  const { time, replicas, stages, tp, size, states, owners } = moments[index];
  const [scale, name] = unit();
  const latest = view.ended ? "at the end" : "now";
  $("moment").textContent = index === moments.length - 1 ? latest : `at ${(time / scale).toFixed(1)} ${name}`;
  // A replica's stages stand side by side, or each in a row of its own where that would be too wide.
  const across = stages * tp <= 64 ? stages : 1, width = across * tp, rows = (replicas * stages) / across;
  const numbered = tp <= 16 && width <= 32 && rows <= 16, counts = {}, seated = new Set(), cells = [];
  const cell = (worker) => {
    const state = states[worker] ?? "healthy";
    const made = element("div", `cell ${state}`, numbered ? String(worker) : "");
    made.title = `worker ${worker}: ${state}`;
    counts[state] = (counts[state] ?? 0) + 1;
    return made;
  };
  const label = (text) => Object.assign(element("div", "label", text), { style: "grid-column: 1" });
  const moved = new Set(Object.values(owners));
  for (let stage = 0; stage < across && across > 1; stage++) {
    const style = `grid-column: ${2 + stage * (tp + 1)} / span ${tp}`;
    cells.push(Object.assign(element("div", "label", `stage ${stage}`), { style }));
  }
  for (let seat = 0; seat < replicas * stages * tp; seat++) {
    const row = seat / width;
    if (seat % width === 0) cells.push(label(width > 8 ? groupName(row, stages / across) : String(row)));
    else if (seat % tp === 0) cells.push(element("div", "")); // the gap between two stages
    const worker = owners[seat] ?? (moved.has(seat) ? null : seat);
    seated.add(worker);
    cells.push(worker === null ? element("div", "") : cell(worker));
  }
  for (let worker = 0, spares = 0; worker < size; worker++) {
    if (seated.has(worker)) continue;
    if (spares++ % tp === 0) cells.push(label("spare"));
    cells.push(cell(worker));
  }
  document.querySelector("main").className = width > 8 || across > 2 || rows > 6 ? "wide" : "";
  $("grid").className = numbered ? "numbered" : "";
  const group = `repeat(${tp}, minmax(${numbered ? 28 : 12}px, 44px))`;
  $("grid").style.gridTemplateColumns = `max-content ${Array(across).fill(group).join(" 10px ")}`;
  fill("grid", cells);
  fill("legend", STATES.map((state) =>
    element("span", "", element("span", `cell ${state}`), `${counts[state] ?? 0} ${state}`)));
}

function drawIncidents() {
  const { incidents, incident_count: count } = view;
  const which = count > incidents.length ? `the last ${incidents.length} of ${count}` : `${count}`;
  $("incident-note").textContent = count ? `${which}, newest first; click one to see its workers` : "none";
  fill("columns", [...view.columns, "cause"].map((name) => element("th", "", name)));
  fill("rows", incidents.map(({ cells, cause, until }, index) => {
    const row = element("tr", "", ...[...cells, cause].map((cell) => element("td", "", cell)));
    row.onclick = () => {
      const before = incidents[index + 1]?.at ?? Infinity;
      const after = view.moments.find((m) => m.time >= incidents[index].at && m.time <= before);
      chosen = after?.time ?? until;
      drawGrid();
      $("workers").scrollIntoView({ block: "nearest" });
    };
    return row;
  }).reverse());
}

function draw() {
  drawFigures();
  drawGrid();
  drawPlots();
  drawIncidents();
}

async function refresh() {
  try {
    const answer = await fetch(`view.json?seen=${view.version}`, { signal: AbortSignal.timeout(30000) });
    const news = await answer.json();
    if (!answer.ok) throw new Error(news.error);
    if (news.version !== view.version) {
      view = news;
      draw();
    }
    const quiet = news.quiet_s >= 10 ? `; the log has been quiet for ${Math.round(news.quiet_s)} s` : "";
    Object.assign($("status"), { className: "", textContent: view.ended ? "ended" : `live${quiet}` });
  } catch (error) {
    Object.assign($("status"), { className: "stale", textContent: `not updating: ${error.message}` });
  }
  setTimeout(refresh, REFRESH_MS);
}

$("slider").oninput = ({ target }) => {
  chosen = target.value === target.max ? null : view.moments[target.value].time;
  drawGrid();
};
draw();
if (view.live) refresh();
