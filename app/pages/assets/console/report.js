// The form that leads to a version's report, and the dialog that shows it.

const VERSUS = "versus:"; // begins the names of the second configuration's fields

class ReportForm {
  #otherSizes;

  constructor(subject) {
    this.subject = subject;
    this.slots = stamp("report-form");
    this.root = this.slots.root;
    this.#otherSizes = new Sizes(subject.status.example, subject.sizes);
    this.slots.otherSizes.append(this.#otherSizes.root);
    onSubmit(this.root, () => this.#show());
  }

  update() {}

  #query() {
    const { sizes } = this.subject;
    const spelled = (of) => sizes.inputs.map((input) => `${input.name}:${of.shapeOf(input)}`);
    const fields = [...queryOf(this.root)];
    const shapes = spelled(sizes);
    const differences = [
      ...fields
        .filter(([name]) => name.startsWith(VERSUS))
        .map(([name, value]) => `${name.slice(VERSUS.length)}:${value}`),
      ...spelled(this.#otherSizes)
        .filter((shape) => !shapes.includes(shape))
        .map((shape) => `shape:${shape}`),
    ];
    return new URLSearchParams([
      ...fields.filter(([name]) => !name.startsWith(VERSUS)),
      ...shapes.map((shape) => ["shape", shape]),
      ...(this.slots.comparison.open ? differences : []).map((difference) => [
        "versus",
        difference,
      ]),
    ]);
  }

  async #show() {
    const { name, status } = this.subject;
    const { submit } = this.slots;
    if (submit.ariaDisabled === "true") return;
    const path = `${modelPath(name, status.version)}/report?${this.#query()}`;
    submit.ariaDisabled = true;
    fill(this.slots, { error: "" });
    try {
      openReport(await (await call("GET", path)).text(), path, name);
    } catch (error) {
      fill(this.slots, { error: explain(error, "api") });
    }
    submit.ariaDisabled = false;
  }
}

// Each gets a dialog of its own, as Chromium leaves a sandboxed frame blank when it is used again.
function openReport(html, path, name) {
  const { root, file, tab, frame } = stamp("report");
  file.href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
  file.download = `${name}.html`;
  tab.href = keys.reading ? file.href : path; // a link cannot carry a key
  frame.srcdoc = html;
  root.addEventListener("close", () => {
    root.remove();
    URL.revokeObjectURL(file.href);
  });
  document.body.appendChild(root).showModal();
}
