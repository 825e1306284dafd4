// A plot's frame: its scales and ticks, the downtime, and the marks of incidents and of the moment.

const MARGIN = { left: 52, right: 6, top: 7 };
const TICKS_S = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600]
  .concat([2, 3, 6, 12, 24, 48, 96, 168, 336, 720, 2160, 8760].map((hours) => hours * 3600));
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

class Frame {
  constructor(canvas, height, dated) {
    this.pen = context(canvas, height + (dated ? 18 : 0));
    [this.from, this.to] = shownRange();
    Object.assign(this, { left: MARGIN.left, right: canvas.clientWidth - MARGIN.right, top: MARGIN.top, bottom: height - 5 });
    this.width = Math.max(1, this.right - this.left);
    this.drawDowntime();
    this.drawTimes(dated);
  }

  x(at) { return this.left + (clamp((at - this.from) / (this.to - this.from), -50, 50)) * this.width; }
  timeAt(x) { return this.from + ((x - this.left) / this.width) * (this.to - this.from); }
  y(value) { return this.bottom - ((value - this.least) / (this.most - this.least)) * (this.bottom - this.top); }

  box(from, to, top = this.top, height = this.bottom - this.top, leastWidth = 0) {
    if (to < this.from || from > this.to) return;
    const left = this.x(Math.max(from, this.from));
    this.pen.fillRect(left, top, Math.max(leastWidth, this.x(Math.min(to, this.to)) - left), height);
  }

  label(text, x, y, textAlign) {
    Object.assign(this.pen, { fillStyle: colour("faint"), textAlign }).fillText(text, x, y);
  }

  drawDowntime() {
    this.pen.fillStyle = colour("down");
    run.launches.slice(1).forEach((launch, index) => this.box(run.launches[index].until, launch.at));
  }

  drawTimes(dated) {
    const every = TICKS_S.find((seconds) => (seconds * this.width) / (this.to - this.from) >= 84);
    if (!every) return;
    const origin = run.began + zoneOffset(run.began + this.from), first = Math.ceil((origin + this.from) / every);
    for (let tick = 0; tick < 60; tick++) {
      const at = (first + tick) * every - origin, x = Math.round(this.x(at)), text = stamp(run.began + at);
      if (at > this.to) break;
      Object.assign(this.pen, { fillStyle: colour("rule") }).fillRect(x, this.top, 1, this.bottom - this.top);
      const day = every >= 86400 || text.endsWith("00:00:00.000");
      const name = day ? text.slice(0, 10) : text.slice(11, every >= 60 ? 16 : every >= 1 ? 19 : 22);
      if (dated && x < this.right - 26) this.label(name, x, this.bottom + 12, "center");
    }
  }

  // Sets the scale of values, and draws its ticks.
  scale(least, most, integers = false) {
    if (!(least <= most)) [least, most] = [0, 1];
    const room = (most - least) * 0.06 || Math.abs(most) * 0.06 || 1;
    Object.assign(this, { least: least === 0 ? 0 : least - room, most: most + room });
    const rough = (this.most - this.least) / Math.max(2, (this.bottom - this.top) / 22), power = 10 ** Math.floor(Math.log10(rough));
    const every = Math.max(integers ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
    let before;
    for (let tick = Math.ceil(this.least / every), drawn = 0; tick * every <= this.most && drawn < 20; tick++, drawn++) {
      const value = tick * every || 0, y = Math.round(this.y(value));
      const name = value && Math.abs(value) < 1e-3 ? value.toExponential(1) : compact.format(value);
      Object.assign(this.pen, { fillStyle: colour("rule") }).fillRect(this.left, y, this.width, 1);
      if (name !== before) this.label((before = name), this.left - 6, y, "right");
    }
  }

  // Nothing that is drawn from now on leaves the frame.
  clip() {
    this.pen.beginPath();
    this.pen.rect(this.left, 0, this.width + 2, this.bottom + 2);
    this.pen.clip();
  }

  // Where there are many, only ticks along the top.
  drawMarks(ticks) {
    const { pen } = this, chosen = chosenIncident(), at = shownTime();
    const shown = run.incidents.filter((x) => x.until >= this.from && x.at <= this.to), few = shown.length < this.width / 25;
    const colours = { fault: colour("lost"), restart: colour("undone"), pause: colour("faint") };
    for (const incident of few || ticks ? shown : []) {
      Object.assign(pen, { fillStyle: colours[incident.kind], globalAlpha: few ? 0.45 : clamp(this.width / shown.length, 0.06, 0.8) });
      if (few) this.box(incident.at, incident.at, this.top, this.bottom - this.top, 1);
      else if (incident.kind !== "pause") this.box(incident.at, incident.at, 0, 5, 1);
    }
    Object.assign(pen, { fillStyle: colours[chosen?.kind], globalAlpha: 0.1 });
    if (chosen) this.box(chosen.at, chosen.until, this.top, this.bottom - this.top, 2);
    Object.assign(pen, { fillStyle: colour("ink"), globalAlpha: 1 });
    if (at !== null) for (let y = this.top; y < this.bottom; y += 6) this.box(at, at, y, 3, 1);
  }
}
