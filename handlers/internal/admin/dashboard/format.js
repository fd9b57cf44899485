// Figures as people read them. A value that is not known is a dash.

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const known = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

function scaled(value, units) {
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit < units.length - 1; unit++) value /= 1000;
  return `${digits.format(value)}\u00a0${units[unit]}`;
}

export const count = known((n) => (Math.abs(n) < 10000 ? Math.round(n).toLocaleString("en") : compact.format(n)));
export const rate = known((n) => `${compact.format(Math.round(n * 10) / 10)}/s`);
export const percent = known((share) => `${Math.floor(share * 1000 + 1e-6) / 10}%`);
export const bytes = known((n) => scaled(Math.round(n), ["B", "kB", "MB", "GB", "TB", "PB"]));
export const byteRate = known((n) => `${bytes(n)}/s`);
export const latency = known((seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"]));
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}\u00a0${unit}`;
}

export function date(unixSeconds) {
  const time = new Date(unixSeconds * 1000);
  return Number.isNaN(time.getTime()) ? String(unixSeconds) : time.toLocaleString();
}
