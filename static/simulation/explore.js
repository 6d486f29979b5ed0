// The first page: runs the form's comparison whenever it changes, and shows the result in place.

import { api, copy, swap } from "../dooly.js";
import { describeConfigs, showConfigs } from "./config_form.js";
import { changed, form, page, showErrors, spec } from "./fields.js";
import { showPrices } from "./goal_form.js";
import { showWorkload, useUpload } from "./workload_form.js";

const API = "/api/v1/comparisons/";
const TYPING_PAUSE_MS = 350;
const LONGEST_POLL_MS = 1500;
const [results, progress, problem] = ["results", "progress", "problem"].map((id) => document.getElementById(id));
const openedAt = location.pathname;
let current = page.comparison;
let startedHere = null; // The unfinished comparison of this page, which a newer one replaces.
let turn = 0; // Counts edits, so that a late answer to an earlier one is dropped.
let timer;

const isUnfinished = ({ status }) => status === "queued" || status === "running";
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const cancel = ({ id }) => api("POST", `${API}${id}/cancel/`);

function activity({ status, progress }) {
  if (status === "queued") return "Waiting for the worker";
  return progress ? `Simulating: ${Math.floor(100 * progress)}%` : "Preparing. Tracing a model takes about a minute.";
}

async function fetchHtml(url) {
  const response = await fetch(url, { redirect: "error" }).catch(() => null);
  if (!response?.ok) throw new Error("The server did not send the results. Reload the page.");
  return response.text();
}

function showProblem(error) {
  problem.hidden = !error;
  problem.textContent = error?.message ?? "";
  showErrors(error?.errors);
}

/** Do one piece of work. It is handed a function that says whether it is still wanted. */
async function attempt(work) {
  const mine = ++turn;
  const isWanted = () => mine === turn;
  results.ariaBusy = "true";
  let failure = null;
  try {
    await work(isWanted);
  } catch (error) {
    failure = error;
  }
  if (!isWanted()) return;
  showProblem(failure);
  results.classList.toggle("outdated", Boolean(failure));
  results.ariaBusy = null;
  progress.hidden = true;
  if (!failure) showLoad();
}

async function follow(comparison, isWanted) {
  current = comparison;
  showProblem(null);
  for (let wait = 250; isUnfinished(comparison); wait = Math.min(1.2 * wait, LONGEST_POLL_MS)) {
    progress.hidden = false;
    progress.querySelector("progress").value = comparison.progress ?? 0;
    progress.querySelector("span").textContent = activity(comparison);
    await pause(wait);
    if (!isWanted()) return;
    comparison = await api("GET", `${API}${comparison.id}/`);
    if (!isWanted()) return;
  }
  startedHere = null;
  const html = await fetchHtml(`${comparison.url}results/`);
  if (isWanted()) showResults(html);
}

function showResults(html) {
  const ids = (selector) => [...results.querySelectorAll(selector)].map(({ id }) => id);
  const [checked, open, focused] = [ids(":checked[id]"), ids("[open][id]"), ids(":focus[id]")];
  swap(results, html);
  const found = (list) => list.map((id) => document.getElementById(id)).filter(Boolean);
  found(checked).forEach((box) => (box.checked = true));
  found(open).forEach((fold) => (fold.open = true));
  found(focused).forEach((control) => control.focus());
}

// The sweep costs a dozen simulations for each configuration, so it waits until it is nearly in view.
const loadWatcher = new IntersectionObserver(
  async ([{ target, isIntersecting }]) => {
    if (!isIntersecting) return;
    loadWatcher.disconnect();
    try {
      const html = await fetchHtml(`${current.url}load/`);
      if (target.isConnected) swap(target, html);
    } catch (error) {
      target.textContent = error.message;
    }
  },
  { rootMargin: "400px" },
);

function showLoad() {
  loadWatcher.disconnect();
  const target = document.getElementById("load");
  if (target) loadWatcher.observe(target);
}

function run(name = "") {
  describeConfigs();
  return attempt(async (isWanted) => {
    if (startedHere) cancel(startedHere).catch(() => null);
    startedHere = null;
    const comparison = await api("POST", API, { ...spec, name });
    if (!isWanted()) return isUnfinished(comparison) && cancel(comparison);
    if (isUnfinished(comparison)) startedHere = comparison;
    // Back leads to what was opened or saved, not through every edit.
    history[current === page.comparison || current.name ? "pushState" : "replaceState"](null, "", comparison.url);
    await follow(comparison, isWanted);
  });
}

function save(name) {
  if (!results.querySelector("[data-own]") || results.matches(".outdated, [aria-busy]")) return run(name);
  return attempt(async (isWanted) => follow(await api("PATCH", `${API}${current.id}/`, { name }), isWanted));
}

form.addEventListener("spec", ({ detail }) => {
  turn += 1;
  results.ariaBusy = "true";
  showPrices();
  clearTimeout(timer);
  timer = setTimeout(run, detail.typing ? TYPING_PAUSE_MS : 0);
});
form.addEventListener("submit", (event) => event.preventDefault());
results.addEventListener("submit", (event) => {
  if (event.target.id !== "save") return;
  event.preventDefault();
  save(document.getElementById("name").value);
});
results.addEventListener("click", ({ target }) => {
  if (target.id === "share") copy(new URL(current.url, location).href, target);
  if ("rerun" in target.dataset) changed();
});
document.getElementById("cancel").addEventListener("click", () => cancel(current).catch(showProblem));
addEventListener("popstate", () => {
  if (location.pathname !== (current === page.comparison ? openedAt : current.url)) location.reload();
});

// Other pages link here with an upload, or with one configuration.
const query = new URLSearchParams(location.search);
const linked = ["model", "gpu", "engine", "attention_backend", "tensor_parallel_size"].filter((key) => query.get(key));
if (linked.length) {
  const { model, gpu } = spec.configs[0];
  const given = linked.map((key) => [key, key === "tensor_parallel_size" ? Number(query.get(key)) : query.get(key)]);
  Object.assign(spec, { baseline: 0, configs: [{ model, gpu, ...Object.fromEntries(given) }] });
}
document.querySelector("header nav a").setAttribute("aria-current", "page");
showConfigs();
showWorkload();
showPrices();
if (query.has("workload")) useUpload(query.get("workload"));
else if (linked.length) changed();
else if (isUnfinished(current)) attempt((isWanted) => follow(current, isWanted));
else showLoad();
