// The page's markup is all in its templates. What the server says is only ever set as text.

const TONES = { READY: "good", idle: "good", busy: "warn", UNAVAILABLE: "bad" };

function byId(id) {
  return document.getElementById(id);
}

// A copy of a template: its root, and its elements by their data-slot.
function stamp(id) {
  const root = byId(id).content.firstElementChild.cloneNode(true);
  const slots = [...root.querySelectorAll("[data-slot]")].map((slot) => [slot.dataset.slot, slot]);
  return { root, ...Object.fromEntries(slots) };
}

// Text that has not changed is left alone, so that a refresh does not undo a selection.
function fill(slots, texts) {
  for (const [name, text] of Object.entries(texts)) {
    if (slots[name].textContent !== String(text)) slots[name].textContent = text;
  }
}

function showState(badge, state) {
  badge.textContent = state.toLowerCase();
  badge.className = `badge ${TONES[state] ?? "quiet"}`;
}

function formatBytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.floor(Math.log2(count || 1) / 10);
  return `${Number((count / 1024 ** power).toPrecision(3))} ${units[power]}`;
}
