// The table of what failed, by worker, host or GPU. A row opens to list each failure.

const MOST_LISTED = 50;
const hardwareList = { order: { by: "failures", down: true }, shown: 8, open: null };

// Each has a name, what it sorts by, its cell's class and, if that differs, its text.
function hardwareColumns(rows) {
  const { grouping } = choice, longest = rows.reduce((most, row) => Math.max(most, row.out_s), 0);
  const known = (column) => (row) => {
    const names = [...new Set(row.of.map((number) => run.failures[number][column]).filter(Boolean))].reverse();
    return names.slice(0, 2).join(", ") + (names.length > 2 ? ` and ${names.length - 2} more` : "");
  };
  const workers = (row) => listed([...new Set(row.of.map((number) => run.failures[number][1]))].sort((a, b) => a - b), 4);
  return [
    [grouping, (row) => row.name, grouping === "GPU" ? "uuid" : ""],
    ["failures", (row) => row.of.length, "number"],
    ["time out", (row) => row.out_s, "number", (row) => inUnit(row.out_s, longest)],
    grouping === "worker" ? ["state", (row) => row.state, ""] : ["workers", workers, ""],
    grouping !== "host" && run.hardware.host.length > 0 && ["host", known(4), ""],
    grouping === "worker" && run.hardware.GPU.length > 0 && ["GPU", known(5), "uuid"],
    ["causes", (row) => row.causes, "wraps"],
  ].filter(Boolean);
}

function failureList(row, width) {
  const lines = row.of.slice(-MOST_LISTED).reverse().map((number) => {
    const [at, worker, cause, out, , uuid] = run.failures[number];
    const show = () => {
      choose({ incident: null, at: at + 0.001, shading: "state", range: rangeAround(at, at) });
      $("history").scrollIntoView();
    };
    const facts = [`worker ${worker}`, uuid, cause, `out for ${inUnit(out)}`].filter(Boolean).join(" \u00b7 ");
    return element("div", "", button(`failure ${number}`, "plain", show, null, dated(at)), ` ${facts}`);
  });
  if (row.of.length > MOST_LISTED) lines.push(element("div", "note", `and ${whole(row.of.length - MOST_LISTED)} before`));
  return element("tr", "each", Object.assign(element("td", "wraps", ...lines), { colSpan: width }));
}

function drawHardware() {
  const { order, shown, open } = hardwareList, { grouping } = choice, rows = run.hardware[grouping];
  const columns = hardwareColumns(rows), [, key] = columns.find(([name]) => name === order.by) ?? columns[1];
  const unnamed = `the log names no ${grouping} for them`, count = run.failures.length;
  $("hardware-note").textContent = !count ? "no worker has failed" : `${counted(count, "failure")}${rows.length ? ` of ${counted(rows.length, grouping)}` : `; ${unnamed}`}`;
  fill("groupings", count ? Object.keys(run.hardware).map((name) =>
    button(name, "", () => drawHardware(choose({ grouping: name })), name === grouping, `by ${name}`)) : []);
  fill("columns", rows.length ? columns.map(([name, , kind]) =>
    element("th", kind === "number" ? kind : "", sortButton(order, name, name, kind === "number", drawHardware))) : []);
  fill("failing", sortedBy(rows, key, order.down).slice(0, shown).flatMap((row) => {
    const id = `${grouping} ${row.name}`, toggle = () => drawHardware((hardwareList.open = hardwareList.open === id ? null : id));
    const name = Object.assign(button(id, "plain", toggle, null, grouping === "worker" ? id : row.name), { ariaExpanded: open === id });
    const cells = columns.map(([label, value, kind, text = value], index) => {
      const cell = element("td", label === "state" ? row.state : kind, index ? text(row) : name);
      if (kind === "number" || label === "workers") cell.dataset.name = label;
      return cell;
    });
    return [element("tr", "", ...cells), ...(open === id ? [failureList(row, cells.length)] : [])];
  }));
  const more = () => drawHardware((hardwareList.shown *= 5));
  fill("more-hardware", rows.length > shown ? [button("more", "more", more, null, "show more")] : []);
}
