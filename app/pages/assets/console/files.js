// The files of one upload, by their paths within the model's folder.

const USUAL_MODEL_FILES = JSON.parse(byId("upload").dataset.usualModelFiles);
const HIDDEN = /(^|\/)\./;
// A downloaded folder may hold the same weights several times over, for other frameworks.
const FOREIGN_WEIGHTS =
  /^[^/]*\.safetensors$|(pytorch|openvino)_model[^/]*$|\.(h5|msgpack|ot|pt|pth|ckpt|gguf|tflite)$/;
const LABELS = /(label|class|synset)[^/]*\.txt$/i;

function isModelFile(path) {
  return /\.onnx$/i.test(path);
}

// These two give pairs of a path and a file.

function pickedFiles(files) {
  return [...files].map((file) => [file.webkitRelativePath || file.name, file]);
}

async function droppedFiles({ items }) {
  const found = [...items]
    .filter((item) => item.kind === "file")
    .map((item) =>
      item.webkitGetAsEntry()
        ? filesUnder(item.webkitGetAsEntry())
        : pickedFiles([item.getAsFile()]),
    );
  return (await Promise.all(found)).flat();
}

async function filesUnder(entry) {
  if (HIDDEN.test(entry.name)) return [];
  if (entry.isFile)
    return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
  const reader = entry.createReader();
  const children = [];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length;)
    children.push(...some);
  return (await Promise.all(children.map(filesUnder))).flat();
}

class Parcel {
  files = new Map();
  #folder = "";

  get models() {
    return [...this.files.keys()].filter(isModelFile);
  }

  // Files add up, but a model's folder or a second model begins again.
  add(found) {
    const pairs = found.filter(([path]) => !HIDDEN.test(path));
    const hasModel = pairs.some(([path]) => isModelFile(path));
    const top = pairs[0]?.[0].split("/")[0];
    const isModelsFolder = hasModel && pairs.every(([path]) => path.startsWith(`${top}/`));
    if (isModelsFolder || (hasModel && this.models.length)) this.clear();
    if (isModelsFolder) this.#folder = top;
    for (const [path, file] of pairs) {
      const within = isModelsFolder ? path.slice(top.length + 1) : path;
      if (!(hasModel && FOREIGN_WEIGHTS.test(within))) this.files.set(within, file);
    }
  }

  clear() {
    this.files.clear();
    this.#folder = "";
  }

  get obviousModel() {
    const { models } = this;
    return models.length === 1
      ? models[0]
      : USUAL_MODEL_FILES.find((path) => models.includes(path));
  }

  // Leaves out the other models, with the data that is named after them.
  keepOnly(model) {
    const others = this.models.filter((path) => path !== model);
    for (const path of this.files.keys()) {
      if (others.some((other) => path.startsWith(other))) this.files.delete(path);
    }
  }

  get name() {
    const title = this.#folder || this.models[0].replace(/^.*\/|\.onnx$/gi, "");
    return title.match(/[A-Za-z0-9][\w.-]*/g)?.join("-") ?? "model";
  }

  get form() {
    const form = new FormData();
    for (const [path, file] of this.files) form.append("file", file, path);
    return form;
  }

  get bytes() {
    return sum([...this.files.values()].map(({ size }) => size));
  }

  async unusedLabels() {
    const config = (await this.files.get("config.pbtxt")?.text()) ?? "";
    return [...this.files.keys()].filter((path) => LABELS.test(path) && !config.includes(path));
  }
}
