// The page's markup is all in its templates. What the server says is only ever set as text.

const TONES = { ready: "good", idle: "good", busy: "warn", unavailable: "bad" };

function byId(id) {
  return document.getElementById(id);
}

// An element, as `root`, and those within it by their data-slot.
function slotsOf(root) {
  const slots = [...root.querySelectorAll("[data-slot]")].map((slot) => [slot.dataset.slot, slot]);
  return { root, ...Object.fromEntries(slots) };
}

// The slots of a new copy of a template.
function stamp(id, texts = {}) {
  const slots = slotsOf(byId(id).content.firstElementChild.cloneNode(true));
  fill(slots, texts);
  return slots;
}

// Text that has not changed is left alone, so that a refresh does not undo a selection.
function fill(slots, texts) {
  for (const [name, text] of Object.entries(texts)) {
    if (slots[name].textContent !== String(text)) slots[name].textContent = text;
  }
}

// No state is known while the server is silent.
function showState(badge, lastState) {
  const state = document.body.classList.contains("stale") ? "stale" : lastState;
  badge.textContent = state;
  badge.className = `state badge ${TONES[state] ?? "quiet"}`;
}

// Views that outlast a refresh, which so disturbs no focus and nothing that was typed.
class KeptList {
  views = new Map();

  constructor(parent, makeView) {
    this.parent = parent;
    this.makeView = makeView;
  }

  // Gives the views of these keys, in order.
  keep(keys) {
    const before = this.views;
    this.views = new Map(keys.map((key) => [key, before.get(key) ?? this.makeView(key)]));
    for (const [key, view] of before) {
      if (!this.views.has(key)) view.root.remove();
    }
    const views = [...this.views.values()];
    views.forEach(({ root }, position) => {
      const there = this.parent.children[position];
      if (there !== root) this.parent.insertBefore(root, there);
    });
    return views;
  }
}

function onSubmit(form, act) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

// Draws a bar for each [left, right, height], in an SVG path. All are shares of the picture.
function drawBars(path, bars) {
  const outlines = bars.map(([left, right, height]) => `M${left} 1v${-height}H${right}V1z`);
  path.setAttribute("d", outlines.join(""));
}
