// A browser that cannot reach the server replaces the page, and what was typed there, with an error of its own.
// So a form with text in it first asks whether the server is there. Nothing is put in the browser's storage.

const PATIENCE = 20_000;
const typedIn = new WeakSet();
const warning = document.getElementById("af-unreachable").content.firstElementChild;
let asking = false;
let cleared;

function hasText(form) {
  return typedIn.has(form) || [...form.querySelectorAll("textarea")].some((area) => area.value);
}

async function isReachable(form) {
  const options = { method: "HEAD", headers: { "X-Agentflow-Probe": "1" }, redirect: "manual", cache: "no-store" };
  try {
    const url = form.getAttribute("action") ?? location.href;
    return (await fetch(url, { ...options, signal: AbortSignal.timeout(PATIENCE) })).status < 500;
  } catch {
    return false;
  }
}

document.addEventListener("input", (event) => event.target.form && typedIn.add(event.target.form));
document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  // After one sending we could no longer say that nothing was recorded.
  if (form === cleared || form.method !== "post" || !form.closest(".af") || !hasText(form)) return;
  event.preventDefault();
  if (asking) return;
  asking = true;
  warning.remove();
  const isThere = await isReachable(form);
  asking = false;
  if (isThere) {
    cleared = form;
    form.requestSubmit(submitter);
  } else {
    const buttons = submitter?.closest(".af-actions");
    if (buttons) buttons.before(warning);
    else form.prepend(warning);
    warning.scrollIntoView({ block: "nearest" });
  }
});
