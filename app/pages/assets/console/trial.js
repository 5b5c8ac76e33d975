// What the ways of trying a model share: a form, its answer and times, and its curl line.
// A subclass gives `request()`, and `present(response, began)`, which returns further times to show.

class Trial {
  #running = null;

  // `subject` has the model's `name`, and the `status` of the version that is chosen.
  constructor(template, subject) {
    this.subject = subject;
    this.slots = stamp(template);
    this.root = this.slots.root;
    this.root.addEventListener("input", () => this.update());
    this.root.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.root.requestSubmit();
    });
    onSubmit(this.root, () => this.#running || this.run());
    this.slots.stop.addEventListener("click", () => this.#running?.abort());
    this.slots.copy.addEventListener("click", () => this.#copyCurl());
  }

  update() {
    try {
      fill(this.slots, { curl: this.request().curl });
    } catch (error) {
      fill(this.slots, { curl: `# ${error.message}` });
    }
  }

  async run() {
    const { signal } = (this.#running = new AbortController());
    this.#showRunning(true);
    fill(this.slots, { error: "", times: "" });
    try {
      const { path, body } = this.request();
      const began = secondsNow();
      const times = await this.present(await call("POST", path, { body: body(), signal }), began);
      const all = { "Round trip": formatSeconds(secondsNow() - began), ...times };
      this.slots.times.append(
        ...Object.entries(all).map(([name, value]) => stamp("time", { name, value }).root),
      );
    } catch (error) {
      this.failed();
      if (!signal.aborted) fill(this.slots, { error: explain(error, "api") });
    }
    this.#running = null;
    this.#showRunning(false);
    this.update();
  }

  failed() {
    this.slots.answer.replaceChildren();
  }

  #showRunning(isRunning) {
    const { submit, stop, answer } = this.slots;
    if (document.activeElement === stop) submit.focus();
    submit.ariaDisabled = answer.ariaBusy = isRunning; // `disabled` would drop the focus
    stop.hidden = !isRunning;
  }

  // The clipboard API is missing on plain HTTP, and there the line is left selected.
  async #copyCurl() {
    getSelection().selectAllChildren(this.slots.curl);
    if (!navigator.clipboard) return;
    await navigator.clipboard.writeText(this.slots.curl.textContent);
    notify("Copied.", "good");
  }
}
