// Small charts of a model's traffic.

const RATE_SECONDS = 10;
const SLOW_SHARE = 0.99;

function rateOf(spans) {
  return (
    sum(spans.map(({ requests }) => requests)) / sum(spans.map(({ start, end }) => end - start)) ||
    0
  );
}

function formatRate(rate) {
  return formatFigure(Number(rate.toFixed(1)));
}

// It is only known to within its bucket, so more digits would mislead.
function formatLatency(seconds) {
  return formatSeconds(Number(seconds.toPrecision(2)));
}

function recentRate(spans) {
  return formatRate(rateOf(spans.filter(({ end }) => end > -RATE_SECONDS)));
}

// `layers` pairs each path with what gives its height in a span. Returns the greatest height.
function drawSpans(spans, layers) {
  const peak = Math.max(0, ...layers.flatMap(([, heightOf]) => spans.map(heightOf)));
  const across = (seconds) => Math.max(0, 1 + seconds / WATCHED_SECONDS);
  for (const [path, heightOf] of layers) {
    drawBars(
      path,
      spans.map((span) => [across(span.start), across(span.end), heightOf(span) / peak || 0]),
    );
  }
  return peak;
}

function drawRate(path, spans) {
  return drawSpans(spans, [[path, (span) => rateOf([span])]]);
}

// `slots` are those of a model's panel.
function drawCharts(slots, spans) {
  const all = addCounts(spans);
  const hasAnswered = all.within.at(-1) > 0;
  const peak = (height, format = formatFigure) => (height ? `peak ${format(height)}` : "");
  const latencies = [
    [slots.slowBars, (span) => quantile(span, SLOW_SHARE)],
    [slots.latencyBars, (span) => quantile(span, 0.5)],
  ];
  fill(slots, {
    requests: recentRate(spans),
    requestsPeak: peak(drawRate(slots.requestsBars, spans), formatRate),
    latency: hasAnswered ? `≈ ${formatLatency(quantile(all, 0.5))}` : "–",
    slow: hasAnswered ? `/ ${formatLatency(quantile(all, SLOW_SHARE))}` : "",
    latencyPeak: peak(drawSpans(spans, latencies), formatLatency),
    errors: formatFigure(all.errors),
    errorsPeak: peak(drawSpans(spans, [[slots.errorsBars, (span) => span.errors]])),
    queue: formatFigure(spans.at(-1)?.queue ?? 0),
    queuePeak: peak(drawSpans(spans, [[slots.queueBars, (span) => span.queue]])),
  });
}
