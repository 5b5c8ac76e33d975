// The form that leads to a version's report, and the dialog that shows it.

class ReportForm {
  constructor(subject) {
    this.subject = subject;
    this.slots = stamp("report-form");
    this.root = this.slots.root;
    onSubmit(this.root, () => this.#show());
  }

  update() {}

  async #show() {
    const { name, status, sizes } = this.subject;
    const { submit } = this.slots;
    if (submit.ariaDisabled === "true") return;
    const query = queryOf(this.root);
    for (const input of sizes.inputs) query.append("shape", `${input.name}:${sizes.shapeOf(input)}`);
    const path = `${modelPath(name, status.version)}/report?${query}`;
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
