// Keeps the lists of models and devices current.

const REFRESH_MS = 2000;
const MOST_MODELS_OPENED = 3; // a longer list starts closed

let panels = null; // by path; they are kept, so that a refresh disturbs no form
let justUploaded = null;

function showModels(models) {
  const opensNewest = !panels && models.length <= MOST_MODELS_OPENED;
  const before = panels ?? new Map();
  panels = new Map();
  for (const model of models) {
    const { name, details } = model;
    for (const status of details.length ? details.toReversed() : [model]) {
      const path = modelPath(name, status.version);
      const panel = before.get(path) ?? new VersionPanel(name, status.version);
      if ((opensNewest && status === details.at(-1)) || path === justUploaded) panel.root.open = true;
      if (path === justUploaded) justUploaded = null;
      panel.update(status);
      panels.set(path, panel);
    }
  }
  for (const [path, panel] of before) {
    if (!panels.has(path)) panel.root.remove();
  }
  const list = byId("models");
  [...panels.values()].forEach(({ root }, position) => {
    if (list.children[position] !== root) list.insertBefore(root, list.children[position]);
  });
  byId("no-models").hidden = panels.size > 0;
}

function deviceRow(device) {
  const row = stamp("device");
  showState(row.state, device.state);
  row.bar.value = device.utilisation;
  fill(row, {
    id: device.id,
    target: device.target,
    load: `${Math.round(100 * device.utilisation)}%`,
    models: device.models.map(({ name, version }) => `${name}/${version}`).join(", "),
    weights: formatBytes(device.memory.weight_bytes),
    memory: formatBytes(device.memory.resident_bytes),
    compiles: device.compiles,
    restarts: device.restarts,
  });
  return row.root;
}

function offerKeys(error) {
  if (error.wantsKey) byId("keys").hidden = false;
}

async function refresh() {
  try {
    const [{ models }, { devices }] = await Promise.all([read("v2/models"), read("v2/devices")]);
    showModels(models);
    byId("devices").replaceChildren(...devices.map(deviceRow));
    byId("trouble").textContent = "";
  } catch (error) {
    byId("trouble").textContent = error.message;
    offerKeys(error);
  }
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

byId("show-keys").addEventListener("click", (event) => {
  event.preventDefault();
  byId("keys").toggleAttribute("hidden");
});

byId("keys").addEventListener("submit", (event) => {
  event.preventDefault();
  for (const [role, key] of new FormData(event.target)) sessionStorage.setItem(role, key.trim());
  event.target.hidden = true;
  refresh();
});

for (const field of byId("keys").querySelectorAll("input")) {
  field.value = sessionStorage.getItem(field.name);
}

enableUploads({
  isInUse: (name) => [...(panels?.values() ?? [])].some((panel) => panel.name === name),
  onRefused: offerKeys,
  onUploaded(name, version) {
    justUploaded = modelPath(name, version);
    refresh();
  },
});

keepRefreshing();
