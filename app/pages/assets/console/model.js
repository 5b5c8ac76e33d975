// One model: a line that opens on its traffic, its versions and the tabs that try it.

const USUAL_OPTIONS = JSON.parse(byId("models").dataset.usualOptions);

function stateOf({ state, reason }) {
  return reason === "loading" ? reason : state.toLowerCase();
}

function batchingNote({ reason, batched, batching }) {
  if (!batching) return reason === "loading" ? "" : reason;
  if (batched)
    return `${batching.proved ? "Batched" : "Batched where proved safe"}: ${batching.reason}`;
  return `Not batched: ${batching.proved === false ? batching.reason : "its config or --max-batch says so"}`;
}

function unusualOptions(options) {
  const unusual = Object.entries(options ?? {}).filter(
    ([name, value]) => value !== (USUAL_OPTIONS[name] ?? null),
  );
  return unusual.map(([name, value]) => `${name}=${value}`).join(" ");
}

function versionRow(name, version) {
  const row = stamp("version", { number: `Version ${version}` });
  row.root.ariaLabel = `Version ${version}`;
  row.promote.addEventListener("click", () => manage(offerPromotion, name, version));
  row.remove.addEventListener("click", () => manage(offerToRemoveVersion, name, version));
  return row;
}

function showVersion(row, model, status) {
  const { version } = status;
  showState(row.state, stateOf(status));
  fill(row, {
    role: version === model.default ? "default" : model.staged.includes(version) ? "staged" : "",
    options: unusualOptions(status.options),
    note: batchingNote(status),
    promote: isRollback(model, version) ? "Roll back" : "Promote",
  });
  row.role.dataset.role = row.role.textContent;
  row.promote.hidden = version === model.default;
}

class ModelPanel {
  #slots = stamp("model");
  #workbench;
  #versions;
  #model;
  #spans;

  constructor(name) {
    this.root = this.#slots.root;
    this.#workbench = new Workbench(name);
    this.#versions = new KeptList(this.#slots.versions, (version) => versionRow(name, version));
    fill(this.#slots, { name });
    this.#slots.workbench.replaceWith(this.#workbench.root);
    this.#slots.add.addEventListener("click", () => uploader.offerVersionOf(name));
    this.#slots.remove.addEventListener("click", () => manage(offerToRemoveModel, name));
    this.root.addEventListener("toggle", () => this.#showInside());
  }

  update(model, spans) {
    [this.#model, this.#spans] = [model, spans];
    const staged = model.staged.map((version) => `version ${version} staged`);
    const serving = [
      model.default && `version ${model.default}`,
      ...(tasksOf(model, model.default) ?? []),
      ...staged,
    ];
    const { errors } = addCounts(spans);
    showState(
      this.#slots.state,
      !model.default && model.versions.length ? "staged" : stateOf(model),
    );
    drawRate(this.#slots.spark, spans);
    fill(this.#slots, {
      serving: serving.filter(Boolean).join(" · ") || model.reason,
      failures: errors ? counted(errors, "error") : "",
      rate: model.versions.length ? `${recentRate(spans)}/s` : "",
    });
    this.#showInside();
  }

  openAt(version) {
    this.root.open = true;
    this.#showInside();
    this.#workbench.choose({ version });
  }

  #showInside() {
    if (!this.root.open) return;
    const model = this.#model;
    const newestFirst = model.details.toReversed();
    this.#versions
      .keep(newestFirst.map(({ version }) => version))
      .forEach((row, at) => showVersion(row, model, newestFirst[at]));
    fill(this.#slots, { reason: model.details.length ? "" : model.reason });
    this.#slots.charts.hidden = !model.versions.length;
    drawCharts(this.#slots, this.#spans);
    this.#workbench.update(model);
  }
}
