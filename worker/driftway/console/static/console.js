// Conveniences, and the live view of a run's stream. Everything else works without this script.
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

// Going back to a form loads it again. With its own address it is then the same form, which the
// server does not act on twice.
function pinForm() {
  const form = document.querySelector("form[data-pinned]");
  if (form) history.replaceState(null, "", form.getAttribute("action"));
}

// Make `old` look like `fresh` with the fewest changes, so that focus, scroll positions, opened
// details and what has been typed all stay as they are.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element)) return void (old.nodeValue = fresh.nodeValue);
  if (old.matches("input, textarea, select")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  // A link's address is part of its key, so that a focused button never becomes another action.
  const key = (node) => [node.nodeName, node.id, node.getAttribute?.("href"), node.classList?.[0]].join();
  const unused = [...old.childNodes];
  const wanted = [...fresh.childNodes].map((node) => {
    const at = unused.findIndex((each) => key(each) === key(node));
    if (at < 0) return node;
    const [kept] = unused.splice(at, 1);
    morph(kept, node);
    return kept;
  });
  for (const node of unused) node.remove();
  // Moving an element would take its focus, so the other nodes move around the one that has it.
  const focused = wanted.findIndex((node) => node.contains(document.activeElement));
  if (focused >= 0) {
    const inOrder = wanted.filter((node) => node.parentNode === old).every((node, at) => node === old.childNodes[at]);
    if (!inOrder) {
      wanted[focused].before(...wanted.slice(0, focused));
      return wanted[focused].after(...wanted.slice(focused + 1));
    }
  }
  wanted.forEach((node, at) => node === old.childNodes[at] || old.insertBefore(node, old.childNodes[at] ?? null));
}

// Refresh the page if the server says that it is due. Return why that failed, if it did.
async function refresh(tab) {
  const options = { headers: { "driftway-tab": tab }, signal: AbortSignal.timeout(15_000) };
  try {
    const response = await fetch(location.href, options);
    if (response.status === 204) return "";
    if (response.status === 401) return "Your sign-in has ended. Reload to sign in.";
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) return page.querySelector("main [role=alert]").textContent;
    morph(document.getElementById("main"), page.getElementById("main"));
    document.title = page.title;
    return "";
  } catch {
    return "The console does not answer.";
  }
}

async function stayLive() {
  const tab = Math.random().toString(36).slice(2);
  const stale = document.getElementById("stale");
  while (document.querySelector("[data-live]")) {
    const soon = document.querySelector("[data-counting]");
    await new Promise((wake) => setTimeout(wake, soon ? 700 : 2000));
    if (document.hidden) continue;
    const problem = await refresh(tab);
    stale.hidden = !problem;
    stale.textContent = problem && `This page is not updating. ${problem}`;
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

// If the sign-in has ended, a posted form leads to the sign-in page and then back to the form.
// What was typed is kept only for that trip.
function keepForm(form) {
  const typed = [...form.querySelectorAll("[name]:not([type=hidden])")];
  const fields = typed.map((field) => [field.name, field.value, field.checked]);
  try {
    sessionStorage.setItem("form", JSON.stringify({ action: form.action, fields }));
  } catch {
    // It is over the storage quota. The sign-in page still says that it was not sent.
  }
}

function restoreForm() {
  const kept = JSON.parse(sessionStorage.getItem("form"));
  if (!kept) return;
  if (document.querySelector(".gate")) {
    return sessionStorage.setItem("form", JSON.stringify({ ...kept, unsent: true }));
  }
  sessionStorage.removeItem("form");
  const form = document.querySelector("main form[method=post]");
  if (!kept.unsent || form?.action !== kept.action) return;
  for (const [name, value, checked] of kept.fields) {
    Object.assign(form.elements.namedItem(name) ?? {}, { value, checked });
  }
}

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Consecutive items from one source share a row, so that a model's tokens read as text.
function addStreamItem(list, item) {
  const call = `${item.generation}.${item.step}`;
  let row = list.lastElementChild;
  if (row?.dataset.call !== call || row.dataset.attempt !== String(item.attempt)) {
    for (const earlier of list.querySelectorAll(`[data-call="${call}"]`)) {
      if (Number(earlier.dataset.attempt) < item.attempt) earlier.classList.add("superseded");
    }
    row = list.appendChild(element("li"));
    Object.assign(row.dataset, { call, attempt: item.attempt });
    const body = element("div");
    if (item.activity) {
      const about = ` step ${item.step} · attempt ${item.attempt}`;
      body.append(element("strong", "", item.activity), element("span", "quiet", about));
    }
    body.append(element("p", "items"));
    row.append(element("span", "kind", item.source), body);
  }
  const isText = /^".*"$/s.test(item.value); // A long value is cut short, and is no longer JSON.
  const shown = isText ? element("span", "", JSON.parse(item.value)) : element("code", "", item.value);
  row.querySelector(".items").append(shown);
}

function followStream(card) {
  const list = card.querySelector("ul");
  const note = card.querySelector(".age");
  const most = Number(card.dataset.most);
  let events, ended, cursor = "", count = 0, state = "", pending = [];

  function draw() {
    const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
    for (const item of pending.splice(0).slice(-most)) {
      addStreamItem(list, item);
      if (++count <= most) continue;
      const oldest = list.querySelector(".items");
      oldest.firstChild.remove();
      if (!oldest.firstChild) list.firstChild.remove();
    }
    card.hidden = !count;
    const all = count < most ? "" : ` · the latest ${most.toLocaleString("en")} items`;
    note.textContent = state + all;
    if (atEnd) list.scrollTop = list.scrollHeight;
  }

  function setState(text) {
    state = text;
    draw();
  }

  // A browser has six connections to a host, so a hidden tab gives its own back.
  function connect() {
    events?.close();
    if (document.hidden || ended) return;
    events = new EventSource(`${card.dataset.source}&after=${cursor}`);
    events.onopen = () => setState("Live");
    events.onerror = () =>
      setState(events.readyState === EventSource.CLOSED ? "Disconnected. Reload" : "Reconnecting");
    events.onmessage = (event) => {
      cursor = event.lastEventId;
      if (pending.push(JSON.parse(event.data)) === 1) requestAnimationFrame(draw);
    };
    events.addEventListener("end", () => {
      ended = true;
      events.close();
      setState("The run has closed");
    });
  }

  document.addEventListener("visibilitychange", connect);
  connect();
}

function openLinkedEvent() {
  document.getElementById(location.hash.slice(1))?.closest("details")?.setAttribute("open", "");
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  openLinkedEvent();
  restoreForm();
  stayLive();
  pinForm();
  finishSearch();
  document.querySelectorAll("#stream").forEach(followStream);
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
  if (event.target.method !== "post") return;
  event.target.querySelector("button").disabled = true;
  if (event.target.closest("#main")) keepForm(event.target);
});
addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("button:disabled")) button.disabled = false;
});
