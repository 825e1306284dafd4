// Draws the page, and keeps a live one up to date.

const REFRESH_MS = 2000, PATIENCE_MS = 15000;
const server = { heard: null, quiet: 0, trouble: "" };
const showStatus = () => drawStatus(server.heard, server.quiet, server.trouble);

// What depends on the user's choice.
function redraw() {
  drawZooms();
  drawIncidents();
  drawPlots();
  drawGrid();
}

function draw() {
  showStatus();
  drawHeader();
  if ((document.querySelector("main").hidden = run.began === null)) return;
  drawFigures();
  drawCosts();
  drawHardware();
  listIncidents();
  redraw();
}

async function ask() {
  const has = Object.entries(run.has).map((pair) => pair.join(":")).join(",");
  try {
    const answer = await fetch(`view.json?seen=${run.version}&has=${has}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const news = await answer.json();
    return answer.ok ? news : { trouble: `The dashboard cannot read the run. ${news.error}` };
  } catch {
    return { trouble: "The dashboard's server is not answering." };
  }
}

// A large run is asked for less often, so that neither end is kept busy.
async function refresh() {
  const asked = performance.now(), news = await ask();
  try {
    Object.assign(server, news.trouble ? news : { heard: Date.now() / 1000, quiet: news.quiet_s, trouble: "" });
    if (!news.tables) return showStatus();
    const { began } = run;
    await takeView({ ...news, live: true });
    if (run.began !== began) Object.assign(choice, { range: null, incident: null, at: null }); // another run's log
    refreshing = true;
    draw();
  } finally {
    refreshing = false;
    setTimeout(refresh, news.trouble ? REFRESH_MS : clamp(5 * (performance.now() - asked), REFRESH_MS, 5 * REFRESH_MS));
  }
}

async function start() {
  await takeView(JSON.parse($("view").textContent));
  $("view").remove();
  if (run.live) Object.assign(server, { heard: Date.now() / 1000, quiet: run.quiet_s });
  draw();
  listenToGrid();
  listenToIncidents();
  for (const area of document.querySelectorAll(".plots")) listenToPlots(area);
  $("zone").onclick = () => draw((inUtc = !inUtc));
  document.onkeydown = (event) => {
    if (event.key === "Escape" && event.target !== $("search")) choose({ range: null, incident: null, at: null });
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  let width = document.body.clientWidth;
  new ResizeObserver(() => width !== (width = document.body.clientWidth) && draw()).observe(document.body);
  document.body.dataset.drawn = "";
  if (run.live) setTimeout(refresh, REFRESH_MS);
}

start();
