// Adds a model, and shows the page again when a trace has ended.

import { api } from "../dooly.js";

const form = document.getElementById("add-model");
const problem = document.getElementById("add-error");
const question = document.getElementById("add-question");

async function readConfig(file) {
  // Python writes Infinity, which JSON lacks. The server turns it into the same large number.
  const text = (await file.text()).replace(/"(?:\\.|[^"\\])*"|Infinity/g, (found) => (found === "Infinity" ? "3.4e38" : found));
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${file.name} is not valid JSON: ${error.message}`);
  }
}

form?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { name, weight_format } = form.elements;
  event.submitter.disabled = true;
  try {
    const body = { name: name.value, weight_format: weight_format.value };
    for (const input of form.querySelectorAll("[type=file]")) {
      if (input.files.length) body[input.name] = await readConfig(input.files[0]);
    }
    await api("POST", form.action, body);
    location.reload();
  } catch (error) {
    const inWords = ({ field, message }) => (field?.endsWith("_config") ? `${field}.json: ${message}` : message);
    problem.textContent = error.errors?.map(inWords).join(" ") ?? error.message;
    problem.hidden = Boolean(error.question);
    if (error.question) {
      question.firstElementChild.textContent = error.question.text;
      question.hidden = false;
    }
    event.submitter.disabled = false;
  }
});

// The answer was about the name and the files that were there.
form?.addEventListener("input", ({ target }) => {
  if (question.contains(target)) return;
  question.hidden = true;
  form.elements.weight_format.value = "";
});

async function watch(url) {
  const model = await api("GET", url).catch(() => null);
  const typing = form?.elements.name.value;
  if (model && model.status !== "pending" && !typing) location.reload();
  else setTimeout(watch, 2000, url);
}

const tracer = document.getElementById("tracer");

async function followInstall(asked) {
  const engine = await asked.catch((error) => ({ status: "installing", message: error.message }));
  const isBusy = engine.status === "installing";
  tracer.querySelector("[role=status]").textContent = isBusy ? `Installing. ${engine.message}` : engine.message;
  tracer.querySelectorAll("button").forEach((button) => (button.disabled = isBusy));
  if (engine.status === "installed" && !form?.elements.name.value) location.reload();
  else if (engine.status === "installed") tracer.hidden = true;
  else if (isBusy) setTimeout(() => followInstall(api("GET", tracer.dataset.url)), 1000);
}

tracer?.querySelector("button")?.addEventListener("click", () => followInstall(api("POST", `${tracer.dataset.url}install/`)));
if (tracer?.dataset.status === "installing") followInstall(api("GET", tracer.dataset.url));

form?.reset();
document.querySelectorAll("[data-pending]").forEach((row) => watch(row.dataset.pending));
