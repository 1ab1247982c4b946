// Keeps a run's page current. The server draws everything; this swaps in the regions that have changed.

const HEADER = "X-Agentflow-Pulse";
const RETRY_PACE = 5000;
const marker = document.getElementById("af-pulse");
const offline = document.getElementById("af-offline");
const drawn = new Map([...document.querySelectorAll("[data-live]")].map((region) => [region.id, fingerprint(region)]));
let timer;
let latest = 0;

function fingerprint(region) {
  // The CSRF token is masked afresh in every response.
  return region.innerHTML.replace(/(name="csrfmiddlewaretoken" value=")[^"]*/g, "$1");
}

function isEdited(field) {
  if (field.options) return field.selectedIndex !== Math.max(0, [...field.options].findIndex((one) => one.defaultSelected));
  return field.value !== field.defaultValue;
}

function isInUse(region) {
  const fields = [...region.querySelectorAll("input:not([type=hidden]), select, textarea")];
  const selection = getSelection();
  return (
    fields.some((field) => field === document.activeElement || isEdited(field)) ||
    (!selection.isCollapsed && selection.containsNode(region, true)) ||
    region.matches(":has(:is(a, button, summary):active)")
  );
}

function swap(region, fresh) {
  const focused = region.contains(document.activeElement) && document.activeElement.closest("[id]");
  const opened = [...region.querySelectorAll("details[id][open]")].map((one) => one.id);
  drawn.set(region.id, fingerprint(fresh));
  region.replaceChildren(...fresh.childNodes);
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
  const heir = focused && document.getElementById(focused.id);
  if (heir) (heir.querySelector(":scope > summary") ?? heir).focus({ preventScroll: true });
}

async function refresh(pulse = marker.dataset.pulse) {
  clearTimeout(timer);
  const turn = ++latest;
  let pace = RETRY_PACE;
  try {
    if (!document.hidden) {
      const response = await fetch(location.href, { headers: { [HEADER]: pulse }, redirect: "error" });
      if (!response.ok) throw new Error(response.statusText);
      const text = await response.text();
      if (turn !== latest) return;
      if (text) update(new DOMParser().parseFromString(text, "text/html"));
    }
    offline.hidden = true;
    pace = Number(marker.dataset.pace);
  } catch {
    offline.hidden = false;
  }
  if (turn === latest) timer = setTimeout(refresh, pace);
}

function update(page) {
  Object.assign(marker.dataset, page.getElementById(marker.id).dataset);
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (!fresh || fingerprint(fresh) === drawn.get(region.id)) continue;
    if (isInUse(region)) marker.dataset.pulse = "behind";
    else swap(region, fresh);
  }
}

document.addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-choose]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  getSelection().removeAllRanges();
  history.pushState(null, "", link.href.split("#")[0]);
  await refresh("chosen");
  const inspector = document.getElementById("af-inspector");
  const { top, bottom } = inspector.getBoundingClientRect();
  if (top > innerHeight - 100 || bottom < 100) inspector.scrollIntoView();
});
addEventListener("popstate", () => refresh("chosen"));
document.addEventListener("visibilitychange", () => refresh());
timer = setTimeout(refresh, Number(marker.dataset.pace));
