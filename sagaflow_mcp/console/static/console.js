// The console works without this file. It adds local times, live pages and a shortcut.
"use strict";

const POLL_MILLISECONDS = 1500;
const byId = (id) => document.getElementById(id);
let submitting = false;

function showLocalTimes() {
  for (const time of document.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const today = at.toDateString() === new Date().toDateString();
    time.textContent = at.toLocaleString([], today ? { timeStyle: "short" } : { dateStyle: "medium", timeStyle: "short" });
    time.title = time.dateTime;
  }
}

// A page with an Approve button never moves by itself: a click must land on what was read.
function mayReplace(live) {
  return !live.hasAttribute("data-hold") && !live.querySelector("input:checked, details[open]") &&
    !live.contains(document.activeElement) && getSelection().isCollapsed;
}

async function poll() {
  try {
    const response = await fetch(location.href, { headers: { "X-Shown-Version": document.body.dataset.version } });
    byId("offline").hidden = response.ok;
    if (response.status === 200 && !submitting) {
      const latest = new DOMParser().parseFromString(await response.text(), "text/html");
      document.title = latest.title;
      byId("count").replaceWith(latest.getElementById("count"));
      document.body.dataset.version = latest.body.dataset.version ?? "";
      const replace = mayReplace(byId("live"));
      byId("changed").hidden = replace;
      if (replace) byId("live").replaceWith(latest.getElementById("live"));
      showLocalTimes();
    }
  } catch {
    byId("offline").hidden = submitting;
  }
  pollLater();
}

function pollLater() {
  if (document.body.dataset.version) setTimeout(poll, POLL_MILLISECONDS * (document.hidden ? 4 : 1));
}

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (submitting) return event.preventDefault();
  submitting = true;
  event.submitter?.setAttribute("aria-busy", "true");
});

addEventListener("pageshow", () => {
  submitting = false;
  document.querySelector("[aria-busy]")?.removeAttribute("aria-busy");
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});

showLocalTimes();
pollLater();
