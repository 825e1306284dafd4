// Numbers and times in words. A time is in seconds from the run's first launch.

let inUtc = false;
const grouped = new Intl.NumberFormat("en");
const hundredths = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const precise = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const whole = (value) => grouped.format(Math.round(value));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function amount(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e15)) return value.toExponential(3);
  return Number.isFinite(value) ? precise.format(value) : "not finite";
}

// In the one unit of all the times that are shown with `largest`.
function inUnit(seconds, largest = seconds) {
  const [scale, unit] = largest < 600 ? [1, "s"] : largest < 7200 ? [60, "min"] : [3600, "h"];
  return `${hundredths.format(seconds / scale)} ${unit}`;
}

const zoneOffset = (unix) => (inUtc ? 0 : -60 * new Date(unix * 1000).getTimezoneOffset() || 0);

// As 2027-01-15 08:00:00.000, in the chosen zone.
function stamp(unix) {
  return new Date(Math.round(1000 * clamp(unix + zoneOffset(unix), 0, 2 ** 37))).toISOString().replace("T", " ").slice(0, 23);
}

const dated = (at) => stamp(run.began + at).slice(0, 19);

function zoneName() {
  const minutes = zoneOffset(Date.now() / 1000) / 60, size = Math.abs(minutes);
  const rest = size % 60 ? `:${String(size % 60).padStart(2, "0")}` : "";
  return minutes ? `UTC${minutes < 0 ? "-" : "+"}${Math.floor(size / 60)}${rest}` : "UTC";
}

// Ascending numbers, as 3, 8-15 and 40 more.
function listed(numbers, most) {
  const runs = [];
  let index = 0;
  while (index < numbers.length && runs.length < most) {
    const first = index++;
    while (numbers[index] === numbers[index - 1] + 1) index++;
    runs.push(index - first > 2 ? `${numbers[first]}-${numbers[index - 1]}` : numbers.slice(first, index).join(", "));
  }
  return runs.join(", ") + (index < numbers.length ? ` and ${whole(numbers.length - index)} more` : "");
}
