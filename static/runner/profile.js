// The "Profile this" button, wherever and whenever it appears.

import { api } from "../dooly.js";

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches("[data-profile]")) return;
  event.preventDefault();
  const config = JSON.parse(form.querySelector("script").textContent);
  event.submitter.disabled = true;
  try {
    location.assign((await api("POST", form.action, { config })).url);
  } catch (error) {
    form.querySelector("[role=alert]").textContent = error.message;
  }
  event.submitter.disabled = false;
});
