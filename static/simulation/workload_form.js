// The workload: a preset, length distributions, or an upload.

import { api } from "../dooly.js";
import { changed, element, onEdit, page, read, show, spec, write } from "./fields.js";

const SHAPE = /^(input_tokens|output_tokens|prefix_tokens|num_prefixes)/; // What a preset decides.
const PACES = { speedup: 1, rate: page.syntheticDefaults.rate, concurrency: 32 };
const PREVIEW_ROWS = 4;
const section = document.getElementById("workload");
const [pace, file, uploads, preview, problem] = ["pace", "file", "uploads", "preview", "upload-problem"].map((id) =>
  document.getElementById(id),
);
let wantsUpload = Boolean(spec.workload.id);
let lastSynthetic = page.syntheticDefaults;

// The object that holds the pace and, in a synthetic workload, the lengths.
const source = () => spec.workload.synthetic ?? spec.workload;

function showKind() {
  const { synthetic } = spec.workload;
  const kind = wantsUpload ? "upload" : synthetic && (synthetic.preset ?? "custom");
  section.querySelectorAll("[name=kind]").forEach((radio) => (radio.checked = radio.value === kind));
}

function showDuration() {
  const sustained = source().sustained ?? page.syntheticDefaults.sustained;
  section.querySelector("[data-key=sustained]").checked = sustained;
  section.querySelector("[data-key=num_requests]").placeholder = sustained ? "until steady" : page.batchRequests;
}

export function showWorkload() {
  const { synthetic, id, concurrency } = spec.workload;
  if (synthetic && concurrency) spec.workload = { synthetic: { ...synthetic, concurrency, rate: undefined } };
  if (synthetic) lastSynthetic = source();
  pace.value = Object.keys(PACES).find((key) => source()[key] !== undefined) ?? (id ? "speedup" : "rate");
  pace.options[0].hidden = !id;

  const states = wantsUpload ? ["upload", ...(id ? ["id", pace.value] : [])] : synthetic ? ["synthetic", pace.value] : ["inline"];
  for (const part of section.querySelectorAll("[data-when]")) {
    part.hidden = !part.dataset.when.split(" ").some((state) => states.includes(state));
  }
  for (const control of section.querySelectorAll("[data-key]")) {
    const { key } = control.dataset;
    show(control, read(source(), key), `workload.${synthetic ? "synthetic." : ""}${key}`);
  }
  section.querySelector("[data-key=rate]").placeholder = synthetic ? PACES.rate : "";
  showDuration();
  for (const group of section.querySelectorAll("[data-length]")) {
    const kind = synthetic?.[group.dataset.length]?.distribution ?? "fixed";
    group.querySelector("select").value = kind;
    for (const field of group.querySelectorAll("[data-parameter]")) {
      field.hidden = !(page.distributions[kind] ?? ["fixed"]).includes(field.dataset.parameter);
    }
  }
  showKind();
}

function update() {
  showWorkload();
  changed();
}

function chooseKind(kind) {
  wantsUpload = kind === "upload";
  if (wantsUpload) {
    showWorkload();
    listUploads();
    if (uploads.value) useUpload(uploads.value);
    return;
  }
  const { prefix_tokens, num_prefixes } = page.syntheticDefaults;
  const shape = kind === "custom" ? { preset: undefined } : { prefix_tokens, num_prefixes, ...page.presets[kind], preset: kind };
  spec.workload = { synthetic: structuredClone({ ...lastSynthetic, ...shape }) };
  if (kind === "custom") document.getElementById("lengths").open = true;
  update();
}

function chooseDistribution(key, distribution) {
  const old = source()[key];
  const mean = Math.round(Number(old?.mean ?? (old?.max ? (old.min + old.max) / 2 : old))) || page.syntheticDefaults[key];
  const half = Math.ceil(mean / 2);
  const lengths = {
    fixed: mean,
    uniform: { distribution, min: half, max: 2 * mean - half },
    exponential: { distribution, mean },
  };
  source()[key] = lengths[distribution] ?? { distribution, mean, std: half };
  delete source().preset;
  update();
}

function showProblem(error) {
  problem.hidden = !error;
  problem.firstElementChild.textContent =
    error?.question?.text ?? error?.errors?.map((cause) => cause.message).join(" ") ?? error?.message;
  problem.lastElementChild.hidden = !error?.question;
}

async function listUploads() {
  const { results } = await api("GET", "/api/v1/workloads/").catch(() => ({ results: [] }));
  const listed = new Set([...uploads.options].map((option) => option.value));
  uploads.append(...results.filter(({ id }) => !listed.has(String(id))).map(({ id, name }) => new Option(name, id)));
}

function showUpload(upload) {
  if (![...uploads.options].some(({ value }) => value === String(upload.id))) uploads.add(new Option(upload.name, upload.id), 1);
  uploads.value = upload.id;
  const number = (value) => value?.toLocaleString("en", { maximumFractionDigits: 2 }) ?? "–";
  const span = upload.duration_s === null ? "with no arrival times" : `over ${number(Math.round(upload.duration_s))} s`;
  const link = element("a", { href: `/workloads/${upload.id}/` }, "Details");
  preview.querySelector("p").replaceChildren(`${number(upload.num_requests)} requests ${span}. `, link);
  const rows = upload.preview.slice(0, PREVIEW_ROWS).map((row) => {
    const cells = [row.arrival_s, row.input_tokens, row.output_tokens];
    return element("tr", {}, ...cells.map((value) => element("td", { className: "num" }, number(value))));
  });
  preview.querySelector("tbody").replaceChildren(...rows);
  preview.hidden = false;
}

async function adopt(request) {
  showProblem(null);
  try {
    const upload = await request;
    showUpload(upload);
    if (!wantsUpload) return;
    const { id, concurrency, duration_s } = upload;
    spec.workload = concurrency ? { id, concurrency } : duration_s === null ? { id, rate: PACES.rate } : { id };
    update();
  } catch (error) {
    showProblem(error);
  }
}

export function useUpload(id) {
  wantsUpload = true;
  showWorkload();
  return adopt(api("GET", `/api/v1/workloads/${encodeURIComponent(id)}/`));
}

section.querySelectorAll("[name=kind]").forEach((radio) => radio.addEventListener("input", () => chooseKind(radio.value)));
for (const group of section.querySelectorAll("[data-length]")) {
  const select = group.querySelector("select");
  select.addEventListener("input", () => chooseDistribution(group.dataset.length, select.value));
}
for (const control of section.querySelectorAll("[data-key]")) {
  onEdit(control, (value) => {
    write(source(), control.dataset.key, value);
    if (SHAPE.test(control.dataset.key)) delete source().preset;
    showKind();
    showDuration();
  });
}
pace.addEventListener("input", () => {
  for (const key of [...Object.keys(PACES), "burstiness"]) delete source()[key];
  source()[pace.value] = PACES[pace.value];
  update();
});
uploads.addEventListener("input", () => uploads.value && useUpload(uploads.value));
file.addEventListener("change", async () => {
  if (!file.files.length) return;
  const body = new FormData();
  body.append("file", file.files[0]);
  section.ariaBusy = "true";
  await adopt(api("POST", "/api/v1/workloads/", body));
  section.ariaBusy = null;
  file.value = "";
});
if (page.uploadIsDeleted) {
  showProblem({ message: "This trace has been deleted. The results stay, but a new run needs another workload." });
  listUploads();
} else if (spec.workload.id) {
  api("GET", `/api/v1/workloads/${spec.workload.id}/`).then(showUpload, showProblem).then(listUploads);
}
