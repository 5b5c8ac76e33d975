// Figures as people read them.

function formatFigure(value) {
  return value.toLocaleString(
    "en",
    value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 },
  );
}

function formatBytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.floor(Math.log2(count || 1) / 10);
  return `${formatFigure(count / 1024 ** power)} ${units[power]}`;
}

function formatSeconds(seconds) {
  if (!seconds) return "0";
  if (seconds < 1e-3) return `${formatFigure(seconds * 1e6)} µs`;
  return seconds < 1 ? `${formatFigure(seconds * 1e3)} ms` : `${formatFigure(seconds)} s`;
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

function secondsNow() {
  return performance.now() / 1000;
}
