// Compares a trace's predictions with its stand-in's.

import "./deleting.js";
import { api, element } from "../dooly.js";
import { follow } from "../work.js";

const CLOSE_ENOUGH = 0.1;
const METRICS = { ttft_ms: "TTFT", tpot_ms: "TPOT", session_ms: "Session" };
const form = document.querySelector("#stand-in");

async function predict(config, workload, verb) {
  const route = form.dataset.simulations;
  const work = await follow(route, await api("POST", route, { config, workload }), { box: form.querySelector("#progress"), verb });
  if (work.status !== "done") throw new Error(work.error?.errors[0].message.replaceAll("`", "") ?? `The simulation was ${work.status}.`);
  return work.metrics;
}

function show(body, original, standIn) {
  const digits = { minimumFractionDigits: 1, maximumFractionDigits: 1 };
  const add = (label, before, after) => {
    const change = before && after ? after / before - 1 : null;
    const percent = change?.toLocaleString("en", { ...digits, style: "percent", signDisplay: "exceptZero" });
    const texts = [...[before, after].map((value) => value?.toLocaleString("en", digits)), percent];
    const cells = texts.map((text) => element("td", { className: "num" }, text ?? "–"));
    cells[2].classList.toggle("bad", Math.abs(change) > CLOSE_ENOUGH);
    body.append(element("tr", {}, element("th", { scope: "row" }, label), ...cells));
  };
  body.replaceChildren();
  for (const [metric, label] of Object.entries(METRICS)) {
    if (metric === "session_ms" && !original.sessions) continue;
    for (const rank of ["p50", "p90", "p99"]) add(`${label} ${rank} (ms)`, original[metric][rank], standIn[metric][rank]);
  }
  const hits = [original, standIn].map((metrics) => 100 * metrics.prefix_cache_hit_rate);
  if (hits.some(Boolean)) add("Cache hits (%)", ...hits);
  const rejected = [original, standIn].map((metrics) => metrics.rejected.toLocaleString("en"));
  Object.assign(form.querySelector(".warning"), {
    hidden: !(original.rejected || standIn.rejected),
    textContent: `Too long for this model, and left out: ${rejected[0]} of the original's requests and ${rejected[1]} of the stand-in's. Choose a model that holds more.`,
  });
}

const steering = () => [...form.querySelectorAll("#steering input")].filter(({ value }) => value);
const fetchStandIn = () => api("GET", `${form.dataset.url}?${new URLSearchParams(steering().map(({ name, value }) => [name, value]))}`);

/** Run an action with the form's buttons off, and show why it failed. */
const guarded = (action) => async (event) => {
  event.preventDefault();
  const [buttons, error] = [form.querySelectorAll(".actions button"), form.querySelector(".error")];
  buttons.forEach((button) => (button.disabled = error.hidden = true));
  await action().catch(({ message }) => Object.assign(error, { hidden: false, textContent: message }));
  buttons.forEach((button) => (button.disabled = false));
};

async function compare() {
  const [table, { model, gpu, ...fields }] = [form.querySelector("table"), Object.fromEntries(new FormData(form))];
  const paces = ["concurrency", "rate", "speedup"].filter((name) => name in fields);
  const pace = Object.fromEntries(paces.map((name) => [name, Number(fields[name])]));
  table.hidden = form.querySelector(".warning").hidden = true;
  table.parentElement.classList.remove("outdated");
  const stand_in = await fetchStandIn();
  const original = await predict({ model, gpu }, { id: Number(form.dataset.id), ...pace }, "Simulating the original");
  show(table.tBodies[0], original, await predict({ model, gpu }, { stand_in, ...pace }, "Simulating the stand-in"));
  table.hidden = false;
}

async function download() {
  const href = URL.createObjectURL(new Blob([JSON.stringify(await fetchStandIn())], { type: "application/json" }));
  element("a", { href, download: `stand-in-${form.dataset.id}.json` }).click();
}

form?.addEventListener("input", () => form.querySelector(".scroll").classList.add("outdated"));
form?.addEventListener("submit", guarded(compare));
form?.querySelector("a[download]").addEventListener("click", guarded(download));
