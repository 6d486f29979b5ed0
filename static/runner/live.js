// Fetches the page again while it holds [data-live], and replaces each [data-part] that changed.

import { api } from "../dooly.js";

const INTERVAL_MS = 1500;

async function refresh() {
  const response = await fetch(location.href).catch(() => null);
  if (!response?.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-part]")) {
    const next = fresh.getElementById(part.id);
    if (next && !next.isEqualNode(part)) part.replaceWith(next);
  }
}

async function watch() {
  if (!document.hidden && document.querySelector("[data-live]")) await refresh().catch(() => null);
  setTimeout(watch, INTERVAL_MS);
}

document.addEventListener("click", async ({ target }) => {
  if (!target.dataset.post) return;
  const problem = document.getElementById("problem");
  problem.textContent = await api("POST", target.dataset.post).then(() => "", (error) => error.message);
  problem.hidden = !problem.textContent;
  await refresh();
});

setTimeout(watch, INTERVAL_MS);
