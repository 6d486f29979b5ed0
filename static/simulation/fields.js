// Ties form controls to the spec. The spec is the truth, so what the form cannot show survives an edit.

export const page = JSON.parse(document.getElementById("form-data").textContent);
export const spec = page.spec;
export const form = document.getElementById("form");

/** Say that the spec has changed. While someone is typing, the run waits for a pause. */
export function changed({ typing = false } = {}) {
  form.dispatchEvent(new CustomEvent("spec", { detail: { typing } }));
}

export function read(object, path) {
  return path.split(".").reduce((inner, key) => inner?.[key], object);
}

export function write(object, path, value) {
  const keys = path.split(".");
  const last = keys.pop();
  const parent = keys.reduce((inner, key) => (inner[key] ??= {}), object);
  if (value === undefined) delete parent[last];
  else parent[last] = value;
}

/** Text that is no number is sent as it is, for the server to refuse by name. */
export function valueOf(control) {
  if (control.type === "checkbox") return control.checked;
  const text = control.value.trim();
  if (!text) return undefined;
  if ("truth" in control.dataset) return text === "true";
  if ("json" in control.dataset && text.startsWith("{")) return JSON.parse(text);
  const numeric = control.inputMode || "number" in control.dataset;
  return numeric && Number.isFinite(Number(text)) ? Number(text) : text;
}

export const asText = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));

/** `field` is the path by which the API's errors name this control. */
export function show(control, value, field) {
  control.dataset.field = field;
  const text = "json" in control.dataset ? asText(value) : typeof value === "object" ? "" : String(value ?? "");
  if (control.type === "checkbox") control.checked = value;
  else if (control.options && ![...control.options].some((option) => option.value === text)) {
    control.add(new Option(text, text, false, true));
  } else control.value = text;
}

export function onEdit(control, store) {
  control.addEventListener("input", () => {
    store(valueOf(control));
    changed({ typing: control.type === "text" });
  });
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Mark the controls that the errors name, and clear the rest. */
export function showErrors(errors = []) {
  form.querySelectorAll(".field-error").forEach((note) => note.remove());
  form.querySelectorAll("[aria-invalid]").forEach((control) => control.removeAttribute("aria-invalid"));
  for (const { field, message } of errors) {
    const control = [...form.querySelectorAll("[data-field]")].find(
      (each) => each.dataset.field === field && !each.closest("[hidden]"),
    );
    if (!control) continue;
    control.setAttribute("aria-invalid", "true");
    control.after(element("small", { className: "field-error bad" }, message));
    for (let fold = control; (fold = fold.parentElement.closest("details")); ) fold.open = true;
  }
}
