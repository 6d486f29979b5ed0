// The selection page: starts a search, follows it, and opens a candidate in a comparison.

import { api } from "../dooly.js";
import { form, page, showErrors, spec } from "../simulation/fields.js";
import { showWorkload, useUpload } from "../simulation/workload_form.js";
import "./space_form.js";

const API = "/api/v1/selections/";
const POLL_MS = 500;
const [results, progress, problem] = ["results", "progress", "problem"].map((id) => document.getElementById(id));
const searched = structuredClone(spec); // What the results on the page belong to.
let running = null;

const isUnfinished = ({ status }) => status === "queued" || status === "running";
const cancel = ({ id }) => api("POST", `${API}${id}/cancel/`);

function showProblem(error) {
  problem.hidden = !error;
  problem.textContent = error?.message ?? "";
  // A list has one control, whichever of its values is at fault.
  showErrors(error?.errors?.map(({ field, message }) => ({ field: field?.replace(/^(space\..*)\.\d+$/, "$1"), message })));
  if (error) (form.querySelector("[aria-invalid]") ?? problem).scrollIntoView({ block: "center" });
}

async function attempt(work) {
  if (results.ariaBusy) return;
  results.ariaBusy = "true";
  showProblem(null);
  await work().catch(showProblem);
  results.ariaBusy = null;
}

async function follow(selection) {
  const { id } = (running = selection);
  progress.hidden = false;
  progress.scrollIntoView({ block: "nearest" });
  while (isUnfinished(selection)) {
    const done = selection.progress ?? 0;
    progress.querySelector("progress").value = done;
    progress.querySelector("span").textContent =
      selection.status === "queued" ? "Waiting for the worker" : `Searching: ${Math.floor(100 * done)}%`;
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    selection = await api("GET", `${API}${id}/`);
    if (running.id !== id) return;
  }
  location.reload();
}

async function search() {
  const selection = await api("POST", API, spec);
  const replaced = page.selection && isUnfinished(page.selection) && running;
  running = selection;
  if (replaced) await cancel(replaced).catch(() => null);
  location.assign(selection.url);
}

async function compare(rank) {
  const { candidates } = await api("GET", `${API}${page.selection.id}/`);
  const configs = [...new Set([1, rank])].map((each) => candidates[each - 1].config);
  const { workload, slo, gpu_prices } = searched;
  location.assign((await api("POST", "/api/v1/comparisons/", { configs, workload, slo, gpu_prices })).url);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(search);
});
form.addEventListener("spec", () => results.classList.toggle("outdated", Boolean(results.querySelector("section"))));
results.addEventListener("click", ({ target }) => {
  if (target.dataset.rank) attempt(() => compare(Number(target.dataset.rank)));
});
results.addEventListener("drawn", ({ target: chart }) => {
  for (const name of ["click", "hover", "unhover"]) chart.removeAllListeners(`plotly_${name}`);
  chart.on("plotly_click", ({ points }) => attempt(() => compare(points[0].customdata)));
  chart.on("plotly_hover", () => chart.classList.add("pointing"));
  chart.on("plotly_unhover", () => chart.classList.remove("pointing"));
});
document.getElementById("cancel").addEventListener("click", () => cancel(running).catch(showProblem));

showWorkload();
const upload = new URLSearchParams(location.search).get("workload");
if (upload) useUpload(upload);
if (page.selection && isUnfinished(page.selection)) follow(page.selection).catch(showProblem);
else if (page.selection && !location.hash && innerWidth <= 980) results.scrollIntoView();
