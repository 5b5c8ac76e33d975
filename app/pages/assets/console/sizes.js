// A field for each open dimension of a model's inputs. Its tensors and its report share them.

class Sizes {
  root = stamp("sizes").root;
  #dimensions = new Map();
  #shapes = new Map(); // of the inputs whose rank is not declared

  // With a `base`, the fields start empty, and an empty one means the same as there.
  constructor({ sizes, inputs }, base = null) {
    this.inputs = inputs;
    this.base = base;
    for (const [name, size] of Object.entries(sizes))
      this.#dimensions.set(name, this.#add("size", name, size));
    for (const { name, axes } of inputs) {
      if (!axes) this.#shapes.set(name, this.#add("shape", `shape of ${name}`, 1));
    }
    this.root.hidden = !this.root.children.length;
  }

  #add(template, name, value) {
    const { root, field } = stamp(template, { name });
    Object.assign(field, this.base ? { placeholder: "the same", required: false } : { value });
    this.root.append(root);
    return field;
  }

  shapeOf({ name, axes }) {
    if (!axes)
      return (
        this.#shapes.get(name).value.match(/\d+/g)?.map(Number) ??
        this.base?.shapeOf({ name }) ??
        []
      );
    return axes.map((terms) =>
      sum(terms.map((term) => (typeof term === "string" ? this.#sizeOf(term) : term))),
    );
  }

  #sizeOf(name) {
    const field = this.#dimensions.get(name);
    if (!field.validity.valid) throw new Error(`${name} must be a whole number.`);
    return field.value ? field.valueAsNumber : this.base.#sizeOf(name);
  }
}
