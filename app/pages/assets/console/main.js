// Keeps the page current.

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000; // after which a server that hangs counts as gone

const panels = new KeptList(byId("models"), (name) => new ModelPanel(name));
const traffic = new Traffic();
const uploader = new Uploader();
let refreshes = Promise.resolve();
let lastHeard = null;

function showModels(models) {
  panels.keep(models.map(({ name }) => name)).forEach((panel, at) => {
    if (!lastHeard && models.length === 1) panel.root.open = true;
    panel.update(models[at], traffic.of(models[at].name));
  });
  byId("no-models").hidden = models.length > 0;
}

function deviceCard(device) {
  const card = stamp("device", {
    id: `Device ${device.id}`,
    target: device.target,
    load: `${Math.round(100 * device.utilisation)}% busy`,
    models: device.models.map(({ name, version }) => `${name}/${version}`).join(", ") || "none",
    weights: formatBytes(device.memory.weight_bytes),
    memory: formatBytes(device.memory.resident_bytes),
    compiles: device.compiles,
    restarts: device.restarts,
  });
  showState(card.state, device.state);
  card.bar.value = device.utilisation;
  return card.root;
}

function showTrouble(error) {
  const reason = error.wantsKey ? "This server needs its API key." : error.message;
  const since = lastHeard ? ` What is shown is from ${lastHeard.toLocaleTimeString()}.` : "";
  fill({ trouble: byId("trouble") }, { trouble: reason + since });
  document.body.classList.add("stale");
  for (const badge of document.querySelectorAll(".state")) showState(badge, "stale");
  if (error.wantsKey) askForApiKey();
}

async function readAndShow() {
  const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
  try {
    const [{ models }, { devices }, metrics] = await Promise.all([
      read("v2/models", options),
      read("v2/devices", options),
      call("GET", "metrics", options).then((response) => response.text()),
    ]);
    document.body.classList.remove("stale");
    traffic.add(metrics, secondsNow());
    showModels(models);
    byId("devices").replaceChildren(...devices.map(deviceCard));
    byId("trouble").textContent = "";
    lastHeard = new Date();
  } catch (error) {
    showTrouble(error);
  }
}

// One after another, so that an old answer never lands on a newer one.
function refresh() {
  return (refreshes = refreshes.then(readAndShow));
}

// Opens a model at a version that has just been uploaded.
async function reveal(name, version) {
  await refresh();
  panels.views.get(name)?.openAt(version);
}

async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

enableKeys();
keepRefreshing();
