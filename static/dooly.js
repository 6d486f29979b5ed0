// What every page shares: charts, copy buttons and calls to the API.

const dark = matchMedia("(prefers-color-scheme: dark)");
const figures = new WeakMap();
let plotly;

function loadPlotly() {
  plotly ??= new Promise((resolve, reject) => {
    const script = document.createElement("script");
    script.src = new URL("plotly/plotly.min.js", import.meta.url);
    script.onload = () => resolve(window.Plotly);
    script.onerror = reject;
    document.head.append(script);
  });
  return plotly;
}

function theme(css) {
  const axis = { gridcolor: css("--line"), linecolor: css("--line"), zeroline: false, automargin: true };
  axis.title = { font: { size: 12 }, standoff: 6 };
  return {
    layout: {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: css("--font"), size: 12, color: css("--muted") },
      colorway: [0, 1, 2, 3, 4, 5, 6, 7].map((index) => css(`--c${index}`)),
      margin: { l: 8, r: 12, t: 8, b: 8 },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hoverlabel: { bgcolor: css("--surface"), font: { color: css("--text") }, namelength: -1 },
      xaxis: axis,
      yaxis: axis,
    },
  };
}

async function draw(element) {
  if (!figures.has(element)) figures.set(element, element.querySelector("script").textContent);
  const Plotly = await loadPlotly();
  if (!element.isConnected || !element.clientWidth) return;
  const style = getComputedStyle(document.documentElement);
  const css = (name) => style.getPropertyValue(name).trim();
  const { data, layout = {} } = JSON.parse(figures.get(element), (key, value) =>
    key.endsWith("color") && String(value).startsWith("--") ? css(value) : value,
  );
  if (layout.height) element.style.height = `${layout.height}px`;
  const size = { width: element.clientWidth, height: element.clientHeight };
  await Plotly.react(element, data, { ...layout, ...size, template: theme(css) }, { displayModeBar: false });
  element.dispatchEvent(new Event("drawn", { bubbles: true }));
}

// A chart is drawn when it first has a size, in a task of its own, and again when that changes.
const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => setTimeout(draw, 0, target)));
dark.addEventListener("change", () => document.querySelectorAll(".chart").forEach(draw));

export async function copy(text, button) {
  const label = (button.dataset.label ??= button.textContent);
  if (navigator.clipboard) {
    button.textContent = await navigator.clipboard.writeText(text).then(() => "Copied", () => "Could not copy");
    setTimeout(() => (button.textContent = label), 1500);
  } else {
    prompt("Copy this:", text); // Browsers give no clipboard to a plain-HTTP site.
  }
}

function addCopyButton(command) {
  const box = Object.assign(document.createElement("div"), { className: "copyable" });
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Copy" });
  button.addEventListener("click", () => copy(command.textContent, button));
  command.replaceWith(box);
  box.append(command, button);
}

function activate(root) {
  root.querySelectorAll(".chart").forEach((chart) => resized.observe(chart));
  root.querySelectorAll("pre.command").forEach(addCopyButton);
}

/** Replace what an element holds with HTML that the server rendered. */
export function swap(element, html) {
  for (const chart of element.querySelectorAll(".chart")) {
    resized.unobserve(chart);
    window.Plotly?.purge(chart);
  }
  element.innerHTML = html;
  activate(element);
}

/** A field of a request in the page's words: its control's label, or else the end of its path. */
function nameOf(field) {
  const controls = [...document.querySelectorAll("[data-field]")];
  const control = controls.find((each) => [field, field.replace(/\.\d+$/, "")].includes(each.dataset.field));
  const label = control?.closest("label")?.firstChild ?? control?.querySelector("legend");
  const last = field.split(".").findLast((part) => Number.isNaN(Number(part)));
  const plain = ["config", "configs", "space", "engine_args"].includes(last) ? "" : last;
  const [, index] = field.match(/^configs\.(\d+)/) ?? [];
  return [index && `Configuration ${"ABCDEFGH"[index]}`, label?.textContent.trim() || plain].filter(Boolean).join(", ");
}

const inWords = ({ field, message }) => [field && nameOf(field), message].filter(Boolean).join(": ");

/** Call the API. A failure throws an Error whose `errors` lists each field and its cause. */
export async function api(method, url, body) {
  const headers = { "X-CSRFToken": document.body.dataset.csrf };
  if (body !== undefined && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(url, { method, headers, body }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok) return answer;
  const error = new Error(answer?.errors?.map(inWords).join("\n") ?? `The server answered ${response.status} ${response.statusText}.`);
  throw Object.assign(error, answer);
}

const links = [...document.querySelectorAll("header nav a")];
const here = ({ pathname }) => (pathname === "/" ? location.pathname === "/" : location.pathname.startsWith(pathname));
links.findLast(here)?.setAttribute("aria-current", "page");
activate(document);
