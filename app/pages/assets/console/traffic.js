// Each model's recent traffic, from the differences between readings of /metrics.

const WATCHED_SECONDS = 180;
const SHORTEST_SPAN_SECONDS = 1; // in a shorter one, a single request would be a peak
const WATCHED_SERIES =
  /^(ipuserve_request_seconds_bucket|nv_inference_request_failure|nv_inference_pending_request_count)\{(.*)\} (\S+)$/gm;

// For each version: its `model`, its `queue`, and its counts of `errors` and of answers `within` each bound.
function parseMetrics(text) {
  const versions = new Map();
  for (const [, series, labelText, number] of text.matchAll(WATCHED_SERIES)) {
    const labels = [...labelText.matchAll(/(\w+)="((?:\\.|[^"\\])*)"/g)];
    const { model, version, le } = Object.fromEntries(
      labels.map(([, name, value]) => [name, value.replace(/\\(.)/g, "$1")]),
    );
    const key = `${model}/${version}`;
    if (!versions.has(key))
      versions.set(key, { model, queue: 0, errors: 0, bounds: [], within: [] });
    const counts = versions.get(key);
    if (le) {
      counts.bounds.push(le === "+Inf" ? Infinity : Number(le));
      counts.within.push(Number(number));
    } else {
      counts[series.endsWith("failure") ? "errors" : "queue"] += Number(number);
    }
  }
  return versions;
}

// Counts start again from 0 when a version is loaded anew.
function countsSince(before, now) {
  if (!before || now.errors < before.errors || now.within.at(-1) < before.within.at(-1)) return now;
  return {
    ...now,
    errors: now.errors - before.errors,
    within: now.within.map((count, at) => count - before.within[at]),
  };
}

// Of several versions, or of several spans of time.
function addCounts(parts) {
  const total = (of) => sum(parts.map(of));
  const bounds = parts[0]?.bounds ?? [];
  const within = bounds.map((_, at) => total((part) => part.within[at]));
  const errors = total((part) => part.errors);
  return {
    bounds,
    within,
    errors,
    requests: errors + (within.at(-1) ?? 0),
    queue: total((part) => part.queue),
  };
}

// The latency that this share of the answers stayed under, interpolated within its bucket.
function quantile({ bounds, within }, share) {
  const rank = share * within.at(-1);
  if (!rank) return 0;
  const at = within.findIndex((count) => count >= rank);
  const [lower, below] = at ? [bounds[at - 1], within[at - 1]] : [0, 0];
  if (bounds[at] === Infinity) return lower;
  return lower + ((bounds[at] - lower) * (rank - below)) / (within[at] - below);
}

class Traffic {
  #last = null;
  #spans = []; // between two readings: `start`, `end`, and the counts of the `models` by name

  add(metrics, end) {
    if (this.#last && end - this.#last.end < SHORTEST_SPAN_SECONDS) return;
    const versions = parseMetrics(metrics);
    if (this.#last) {
      const news = [...versions].map(([key, now]) =>
        countsSince(this.#last.versions.get(key), now),
      );
      const models = new Map(
        [...Map.groupBy(news, ({ model }) => model)].map(([name, parts]) => [
          name,
          addCounts(parts),
        ]),
      );
      this.#spans = [...this.#spans, { start: this.#last.end, end, models }].filter(
        (span) => span.end > end - WATCHED_SECONDS,
      );
    }
    this.#last = { versions, end };
  }

  // The model's counts in each span, whose `start` and `end` are in seconds from the last reading.
  of(name) {
    const now = this.#last?.end;
    return this.#spans
      .filter(({ models }) => models.has(name))
      .map(({ start, end, models }) => ({
        start: start - now,
        end: end - now,
        ...models.get(name),
      }));
  }
}
