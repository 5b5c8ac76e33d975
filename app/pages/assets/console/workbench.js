// The tabs in which a model is tried: those of its tasks, its tensors and its report.

const TABS = {
  Chat: { task: "generate", View: ChatTrial },
  Complete: { task: "generate", View: CompletionTrial },
  Embed: { task: "embed", View: EmbedTrial },
  Rerank: { task: "rerank", View: RerankTrial },
  Classify: { task: "classify", View: ClassifyTrial },
  Tensors: { View: TensorTrial },
  Report: { View: ReportForm },
};

class Workbench {
  #slots = stamp("workbench");
  #tabs = new KeptList(this.#slots.tabs, (title) => this.#makeTab(title));
  #versions = new KeptList(this.#slots.version, (version) => ({ root: new Option("", version) }));
  #views = new Map(); // by title, each made when it is first shown
  #chosen = {}; // the `tab` and the `version`, once the user has chosen them
  #subject;
  #example;
  #model;

  constructor(name) {
    this.root = this.#slots.root;
    this.#subject = { name };
    this.#slots.version.addEventListener("change", ({ target }) =>
      this.choose({ version: target.value }),
    );
  }

  choose(choice) {
    Object.assign(this.#chosen, choice);
    this.update(this.#model);
  }

  update(model) {
    if (model.default !== this.#model?.default) delete this.#chosen.version; // follow a promotion
    this.#model = model;
    const ready = model.details.filter(({ state }) => state === "READY").reverse();
    this.root.hidden = !ready.length;
    if (!ready.length) return;
    const numbered = (number) => ready.find(({ version }) => version === number);
    const status = numbered(this.#chosen.version) ?? numbered(model.default) ?? ready[0];
    this.#showVersions(ready, status);
    this.#follow(status);

    const isDefault = status.version === model.default;
    const tasks = isDefault ? status.tasks : [];
    const titles = Object.keys(TABS).filter(
      (title) => !TABS[title].task || tasks.includes(TABS[title].task),
    );
    const shown = titles.includes(this.#chosen.tab) ? this.#chosen.tab : titles[0];
    this.#tabs.keep(titles).forEach(({ radio }, at) => (radio.checked = titles[at] === shown));
    fill(this.#slots, { note: shown === "Tensors" ? whyNoText(status, isDefault) : "" });
    this.#show(shown);
  }

  #makeTab(title) {
    const tab = stamp("tab", { title });
    tab.radio.name = `tabs of ${this.#subject.name}`;
    tab.radio.addEventListener("change", () => this.choose({ tab: title }));
    return tab;
  }

  #showVersions(ready, status) {
    this.#versions.keep(ready.map(({ version }) => version)).forEach((option) => {
      const { value } = option.root;
      fill(option, {
        root: `Version ${value}${value === this.#model.default ? " (default)" : ""}`,
      });
    });
    this.#slots.version.value = status.version;
    this.#slots.version.hidden = ready.length < 2;
  }

  // What was typed is kept, unless this version takes other inputs.
  #follow(status) {
    this.#subject.status = status;
    const example = JSON.stringify(status.example);
    if (example === this.#example) return;
    this.#example = example;
    this.#subject.sizes = new Sizes(status.example);
    this.#views.delete("Tensors");
    this.#views.delete("Report");
  }

  #show(title) {
    if (!this.#views.has(title)) this.#views.set(title, new TABS[title].View(this.#subject));
    const view = this.#views.get(title);
    const place = (parent, child) => parent.firstChild === child || parent.replaceChildren(child);
    place(this.#slots.view, view.root);
    if (view.slots.sizes) place(view.slots.sizes, this.#subject.sizes.root);
    view.update();
  }
}

function whyNoText({ tasks, text_reason, example }, isDefault) {
  if (tasks.length)
    return isDefault
      ? ""
      : "Text goes to the default version. Promote this one to try it with text.";
  return example.inputs.some(({ name }) => name === "input_ids")
    ? `It takes no text: ${text_reason}.`
    : "";
}
