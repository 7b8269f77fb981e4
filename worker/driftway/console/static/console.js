// Conveniences only: every page works without this script.
"use strict";

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme === system ? "" : root.dataset.theme);
}

async function load(address, selector) {
  const response = await fetch(address).catch(() => null);
  if (!response?.ok) return null;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return page.querySelector(selector);
}

// Slow counts finish after the page has loaded. Refresh the content until they have.
async function awaitCounts() {
  while (document.querySelector("[data-counting]")) {
    await new Promise((wake) => setTimeout(wake, 700));
    const fresh = await load(location.href, "main");
    if (!fresh) return location.reload();
    const focused = document.activeElement.getAttribute("href");
    document.querySelector("main").replaceWith(fresh);
    if (focused) fresh.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus();
  }
}

// Continue a search that reached its time limit, until the page is full.
async function finishSearch() {
  for (let next; (next = document.querySelector("[data-unfinished]")); ) {
    const found = document.getElementById("found");
    const rows = [...found.querySelectorAll("tbody tr")];
    if (rows.length >= Number(found.dataset.size)) return;
    next.textContent = "Searching…";
    const more = await load(next.href, "#found");
    if (!more) return location.assign(next.href);
    if (rows.length && !more.querySelector("tbody")) {
      more.firstElementChild.replaceWith(found.firstElementChild);
    } else {
      more.querySelector("tbody")?.prepend(...rows);
    }
    if (!found.querySelector("[rel=first]")) more.querySelector("[rel=first]").remove();
    found.replaceWith(more);
  }
}

function openLinkedEvent() {
  document.getElementById(location.hash.slice(1))?.closest("details")?.setAttribute("open", "");
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  openLinkedEvent();
  awaitCounts();
  finishSearch();
});
addEventListener("hashchange", openLinkedEvent);

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.getElementById("search")?.focus();
  }
});

// Disable the button, so that a double click does not perform an action twice.
addEventListener("submit", (event) => {
  if (event.target.method === "post") event.target.querySelector("button").disabled = true;
});
addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("button:disabled")) button.disabled = false;
});
