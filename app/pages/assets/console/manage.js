// Promoting, rolling back and removing. Each first says what will serve afterwards.

function change(method, path) {
  return call(method, path, { key: keys.managing });
}

function promote(name, version) {
  return change("POST", `${modelPath(name, version)}/promote`);
}

function isRollback(model, version) {
  return !model.staged.includes(version) && Number(version) < Number(model.default);
}

function tasksOf(model, version) {
  return model.details.find((status) => status.version === version && status.state === "READY")
    ?.tasks;
}

// Each of these three gives what it did, or nothing if it was cancelled.

async function offerPromotion(model, version) {
  const { name } = model;
  const [title, answer] = isRollback(model, version)
    ? [`Roll ${name} back to version ${version}?`, "Roll back"]
    : [`Promote version ${version} of ${name}?`, "Promote"];
  let text = `Version ${version} will serve ${name}`;
  text += model.default ? `, in place of version ${model.default}, which is kept.` : ".";
  const tasks = tasksOf(model, version);
  const lost = tasks
    ? (tasksOf(model, model.default) ?? []).filter((task) => !tasks.includes(task))
    : [];
  if (lost.length) text += ` It cannot ${lost.join(" or ")}, as version ${model.default} does.`;
  if (!(await ask(title, text, [answer])).answer) return;
  await promote(name, version);
  return `Version ${version} now serves ${name}.`;
}

async function offerToRemoveVersion(model, version) {
  const { name } = model;
  const isDefault = version === model.default;
  const next = isDefault ? model.previous : model.default;
  const hasStaged = model.staged.some((other) => other !== version);
  const afterwards = next
    ? `Version ${next} will ${isDefault ? "serve" : "go on serving"} ${name}.`
    : `Nothing will serve ${name}${hasStaged ? " until a staged version is promoted" : ""}.`;
  const text = `${afterwards} The files of version ${version} are deleted for good.`;
  if (
    !(await ask(`Remove version ${version} of ${name}?`, text, ["Remove"], { isDangerous: true }))
      .answer
  )
    return;
  if (isDefault && next) await promote(name, next); // first, in case it does not load
  await change("DELETE", modelPath(name, version));
  return `Removed version ${version} of ${name}.`;
}

async function offerToRemoveModel({ name, details }) {
  const text = `Nothing will serve ${name}. The files of its ${counted(details.length, "version")} are deleted for good.`;
  if (!(await ask(`Remove ${name}?`, text, ["Remove"], { isDangerous: true })).answer) return;
  await change("DELETE", modelPath(name));
  return `Removed ${name}.`;
}

async function manage(offer, name, version) {
  try {
    const model = await findModel(name);
    if (!model) throw new Error(`There is no longer a model named ${name}.`);
    const done = await offer(model, version);
    if (done) notify(done, "good");
  } catch (error) {
    notify(explain(error, "admin"), "bad");
  }
  refresh();
}
