// Uploads the files that are dropped anywhere on the page, or chosen.

function enableUploads({ isInUse, onUploaded, onRefused }) {
  const form = byId("upload");
  const picker = form.querySelector("[type=file]");
  const nameField = byId("upload-name");
  const bar = form.querySelector("progress");
  const status = form.querySelector("[role=status]");
  let lastFiles = [];

  function say(text, tone = "quiet") {
    status.textContent = text;
    status.className = tone;
  }

  function showProgress({ loaded, total }) {
    bar.max = total;
    bar.value = loaded;
    say(loaded < total ? `Sent ${formatBytes(loaded)} of ${formatBytes(total)}` : "Checking and loading…");
  }

  async function upload(files) {
    if (!files.length || picker.disabled) return;
    lastFiles = files;
    form.scrollIntoView({ block: "nearest" });
    const typed = nameField.value.trim();
    const name = typed || nameFromFiles(files);
    // So many files are called model.onnx that a name which nobody typed must not replace a model.
    if (!typed && isInUse(name)) {
      nameField.value = name;
      nameField.select();
      say(`There is a model named ${name}. Change the name, or keep it to add a version.`, "warn");
      bar.hidden = true;
      byId("retry").hidden = false;
      return;
    }
    const body = new FormData();
    for (const file of files) body.append("file", file);
    picker.disabled = byId("retry").hidden = true;
    bar.hidden = false;
    showProgress({ loaded: 0, total: files.reduce((sum, file) => sum + file.size, 0) });
    try {
      const options = { key: keys.managing, body, onProgress: showProgress };
      const { version } = JSON.parse(await call("PUT", `${modelPath(name)}?${queryOf(form)}`, options));
      say(`Serving ${name}, version ${version}.`, "good");
      nameField.value = ""; // or the next file would replace this model
      lastFiles = [];
      onUploaded(name, version);
    } catch (error) {
      say(error.message, "bad");
      bar.hidden = true;
      byId("retry").hidden = false;
      onRefused(error);
    }
    picker.disabled = false;
  }

  function receive({ items, files }) {
    if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
      say("That is a folder. Drop the files that are in it.", "bad");
    } else {
      upload([...files]);
    }
  }

  picker.addEventListener("change", () => {
    upload([...picker.files]);
    picker.value = ""; // so that choosing the same file again is a change
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    upload(lastFiles);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dragging", type === "dragover");
      if (type === "drop") receive(event.dataTransfer);
    });
  }
}

function nameFromFiles(files) {
  const file = files.find(({ name }) => /\.onnx$/i.test(name)) ?? files[0];
  const words = file.name.replace(/\.onnx$/i, "").match(/[A-Za-z0-9][\w.-]*/g);
  return words?.join("-") ?? "model";
}
