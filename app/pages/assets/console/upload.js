// Uploads the files that are dropped anywhere on the page, or chosen.
// Every version arrives staged, so that nothing which goes wrong on the way can replace a live one.

const POOLINGS = JSON.parse(byId("upload").dataset.poolings);
const MOST_FILES_NAMED = 6;
const BUSY = "Another upload is under way. Wait for it or cancel it, and then try again.";
const NO_MODEL = "There is no .onnx file yet. Drop one, and it goes with any files that are here.";

class Cancelled extends Error {}

async function insist(...question) {
  const reply = await ask(...question);
  if (!reply.answer) throw new Cancelled();
  return reply;
}

class Uploader {
  #slots = slotsOf(byId("upload"));
  #parcel = new Parcel();
  #running = null;

  constructor() {
    const { root, files, folder, chooseFiles, chooseFolder, cancel, clear } = this.#slots;
    for (const [button, picker] of [
      [chooseFiles, files],
      [chooseFolder, folder],
    ]) {
      button.addEventListener("click", () => picker.click());
      picker.addEventListener("change", () => {
        this.#receive(pickedFiles(picker.files));
        picker.value = ""; // so that choosing the same file again is a change
      });
    }
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        document.body.classList.toggle("dragging", type === "dragover");
        if (type !== "drop") return;
        droppedFiles(event.dataTransfer).then(
          (found) => this.#receive(found),
          (error) => notify(`Those files cannot be read: ${error.message}`, "bad"),
        );
      });
    }
    onSubmit(root, () => this.#running || this.#upload());
    cancel.addEventListener("click", () => this.#running?.abort());
    clear.addEventListener("click", () => {
      this.#reset();
      this.#say("");
    });
  }

  offerVersionOf(name) {
    if (this.#running) return notify(BUSY, "warn");
    this.#reset();
    this.#slots.name.value = name;
    this.#say(`Drop or choose the files of the next version of ${name}.`);
    this.#slots.chooseFiles.focus();
  }

  #receive(found) {
    if (this.#running) return notify(BUSY, "warn");
    this.#parcel.add(found);
    this.#upload();
  }

  async #upload() {
    if (!this.#parcel.models.length) return this.#say(NO_MODEL, "warn");
    const { signal } = (this.#running = new AbortController());
    try {
      const { name, version, serves } = await this.#deploy();
      const labels = await this.#parcel.unusedLabels();
      let text = serves
        ? `Serving ${name}, version ${version}.`
        : `Staged version ${version} of ${name}.`;
      if (labels.length)
        text += ` ${labels.join(", ")} has no effect, as no config.pbtxt names it as an output's label_filename.`;
      this.#reset();
      this.#running = null;
      this.#say(text, labels.length ? "warn" : "good");
      await reveal(name, version);
    } catch (error) {
      this.#running = null;
      if (error instanceof Cancelled || signal.aborted)
        this.#say("Cancelled. What serves has not changed.");
      else this.#say(explain(error, "admin"), "bad");
    }
  }

  async #deploy() {
    const parcel = this.#parcel;
    this.#slots.bar.value = 0;
    this.#say("Preparing…");
    parcel.keepOnly(parcel.obviousModel ?? (await this.#askForModel()));
    const name = this.#slots.name.value.trim() || parcel.name;
    const before = await findModel(name);
    const mayServe = !before || (await this.#askToReplace(before));
    const version = await this.#stage(name);
    const model = await findModel(name);
    this.#running.signal.throwIfAborted();
    const serves =
      model.default === version || (mayServe && (await this.#promote(model, version, before)));
    return { name, version, serves };
  }

  // The yes was to replace what served before. If another version does now, it asks again.
  #promote(model, version, before) {
    const isAsItWas = model.default === (before?.default ?? null);
    return isAsItWas ? promote(model.name, version) : offerPromotion(model, version);
  }

  async #stage(name) {
    const query = queryOf(this.#slots.root);
    query.set("promote", false);
    const { version, isNew } = await this.#send(name, query);
    const status = (await findModel(name)).details.find((status) => status.version === version);
    if (!status.text_reason.includes("option pooling")) return version;
    const { answer, picked } = await this.#askForPooling(name);
    if (answer === "Tensors only") return version;
    if (isNew) await change("DELETE", modelPath(name, version)); // a version's options never change
    if (!answer) throw new Cancelled();
    query.set("pooling", picked);
    return (await this.#send(name, query)).version;
  }

  #send(name, query) {
    const { bar, status } = this.#slots;
    function onProgress({ loaded, total }) {
      Object.assign(bar, { max: total, value: loaded });
      status.textContent =
        loaded < total
          ? `Sent ${formatBytes(loaded)} of ${formatBytes(total)}`
          : "Checking and loading…";
    }
    onProgress({ loaded: 0, total: this.#parcel.bytes });
    return put(`${modelPath(name)}?${query}`, this.#parcel.form, {
      signal: this.#running.signal,
      onProgress,
    });
  }

  async #askForModel() {
    const text = "There are several ONNX files. The others will be left out.";
    return (
      await insist("Which is the model?", text, ["Upload"], { choices: this.#parcel.models.sort() })
    ).picked;
  }

  async #askToReplace({ name, default: live }) {
    const text = live
      ? `Replace it, and these files will serve ${name} in place of version ${live}, which is kept. Stage them, and version ${live} goes on serving until you promote them.`
      : `Nothing serves ${name} now. These files can, or they can be staged until you promote them.`;
    const otherwise = "For a separate model, cancel and type another name.";
    const answers = ["Stage", live ? "Replace" : "Serve"];
    return (
      (await insist(`There is a model named ${name}`, `${text}\n\n${otherwise}`, answers))
        .answer !== "Stage"
    );
  }

  #askForPooling(name) {
    const text =
      "Its files do not say how the states of a text's tokens become one embedding. The model's card does: most use mean or cls.";
    return ask(`How does ${name} pool its tokens?`, text, ["Tensors only", "Use this pooling"], {
      choices: POOLINGS,
    });
  }

  // Or the next model would get this one's name and options.
  #reset() {
    this.#parcel.clear();
    this.#slots.root.reset();
  }

  #say(text, tone = "quiet") {
    const { root, status, sending, waiting, parcel } = this.#slots;
    const paths = [...this.#parcel.files.keys()];
    const more =
      paths.length > MOST_FILES_NAMED ? ` and ${paths.length - MOST_FILES_NAMED} more` : "";
    status.textContent = text;
    status.className = tone;
    parcel.textContent = paths.length
      ? `${paths.slice(0, MOST_FILES_NAMED).join(", ")}${more} (${formatBytes(this.#parcel.bytes)})`
      : "";
    sending.hidden = !this.#running;
    waiting.hidden = Boolean(this.#running) || !paths.length;
    root.scrollIntoView({ block: "nearest" });
  }
}
