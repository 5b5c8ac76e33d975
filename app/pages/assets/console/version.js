// One version of a model: a line that opens on its tensors, a curl line and the report's form.

class VersionPanel {
  #slots = stamp("version");
  #form = this.#slots.root.querySelector("form");
  #inputs = null; // each with the field that holds its shape, if that is dynamic
  #description = null; // the request for them
  #isReady = false;

  constructor(name, version) {
    this.name = name;
    this.path = modelPath(name, version);
    this.root = this.#slots.root;
    fill(this.#slots, { name, version: version ? `version ${version}` : "" });
    this.root.addEventListener("toggle", () => this.#describe());
    this.#form.addEventListener("input", ({ target }) => {
      this.#followShape(target);
      this.#showCurl();
    });
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#showReport();
    });
    this.#slots.copy.addEventListener("click", () => this.#copyCurl());
  }

  update(status) {
    showState(this.#slots.state, status.state);
    fill(this.#slots, { note: noteOn(status) });
    this.#isReady = status.state === "READY";
    if (!this.#isReady) this.#inputs = this.#description = null; // it may return from other files
    this.#form.hidden = !this.#inputs;
    if (this.#inputs) this.#showCurl();
    else this.#describe();
  }

  #describe() {
    if (!this.root.open || !this.#isReady) return;
    this.#description ??= read(this.path).then(
      (metadata) => this.#showTensors(metadata),
      () => (this.#description = null), // the next refresh asks again
    );
  }

  #showTensors({ inputs, outputs }) {
    this.#slots.outputs.replaceChildren(...outputs.map((output) => tensorRow(output).root));
    this.#slots.inputs.replaceChildren();
    this.#inputs = inputs.filter((input) => !input.optional).map((input) => {
      const row = tensorRow(input);
      this.#slots.inputs.append(row.root);
      return { ...input, field: input.shape.includes(-1) ? shapeField(input, row.shape) : null };
    });
    this.#form.hidden = false;
    this.#showCurl();
  }

  // Inputs that are declared alike, as token ids and their mask are, follow until they are edited.
  #followShape(field) {
    const edited = this.#inputs.find((input) => input.field === field);
    if (!edited) return;
    edited.isEdited = true;
    for (const other of this.#inputs) {
      if (!other.isEdited && `${other.shape}` === `${edited.shape}`) other.field.value = field.value;
    }
  }

  #tensors() {
    return this.#inputs.map(({ name, datatype, shape, field }) => ({
      name,
      datatype,
      shape: field ? sizesIn(field) : shape,
    }));
  }

  #showCurl() {
    const url = new URL(`${this.path}/infer`, location).href;
    fill(this.#slots, { curl: curlLine(url, this.#tensors(), Boolean(keys.reading)), copy: "Copy" });
  }

  // The clipboard API is missing on plain HTTP, and there the line is left selected.
  async #copyCurl() {
    getSelection().selectAllChildren(this.#slots.curl);
    if (!navigator.clipboard) return;
    await navigator.clipboard.writeText(this.#slots.curl.textContent);
    fill(this.#slots, { copy: "Copied" });
  }

  async #showReport() {
    const query = queryOf(this.#form);
    for (const { name, field } of this.#inputs) {
      if (field) query.append("shape", `${name}:${sizesIn(field)}`);
    }
    const path = `${this.path}/report?${query}`;
    this.#slots.submit.disabled = true;
    fill(this.#slots, { error: "" });
    try {
      openReport(await call("GET", path), path, this.name);
    } catch (error) {
      fill(this.#slots, { error: error.message });
    }
    this.#slots.submit.disabled = false;
  }
}

function noteOn({ reason, batched, batching }) {
  if (!batching) return reason;
  if (batched) return `${batching.proved ? "Batched" : "Batched where proved safe"}: ${batching.reason}`;
  return `Not batched: ${batching.proved === false ? batching.reason : "its config or --max-batch says so"}`;
}

function tensorRow({ name, datatype, shape }) {
  const row = stamp("tensor");
  fill(row, { name, datatype, shape: `[${shape.join(", ")}]` });
  return row;
}

// Puts a field in the place of a dynamic shape.
function shapeField({ name, shape }, declared) {
  const field = stamp("shape").root;
  field.value = shape.map((size) => (size < 0 ? 1 : size)).join(",");
  field.ariaLabel = `Shape of ${name}`;
  field.title = `Sizes for ${declared.textContent}, where -1 is any size`;
  declared.replaceWith(field);
  return field;
}

function sizesIn(field) {
  return (field.value.match(/\d+/g) ?? []).map(Number);
}

// A link cannot carry a bearer key, so with one the new tab shows the copy that was fetched.
function openReport(html, path, name) {
  const file = byId("report-file");
  URL.revokeObjectURL(file.href);
  file.href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
  file.download = `${name}.html`;
  byId("report-tab").href = keys.reading ? file.href : path;
  byId("report").querySelector("iframe").srcdoc = html;
  byId("report").showModal();
}
