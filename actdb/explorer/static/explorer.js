// The server makes all the HTML. This waits for slow panels, keeps the store's screen fresh, and handles keys.

const GROUPS = ".prompt, .picture";  // Tab stops once in each, and the arrow keys move within it
const LIVE_MILLISECONDS = 2000;

async function fetchElement(address, selector) {
  const response = await fetch(address);
  const found = new DOMParser().parseFromString(await response.text(), "text/html").querySelector(selector);
  if (!found) throw new Error(response.statusText);
  return found;
}

function prepare(root) {
  for (const group of root.querySelectorAll(GROUPS)) {
    const links = [...group.querySelectorAll("a")];
    const stop = group.querySelector("[aria-current]") ?? links[0];
    for (const link of links) link.setAttribute("tabindex", link === stop ? 0 : -1);
  }
  if (document.activeElement === document.body) root.querySelector(".prompt [aria-current]")?.focus();
}

async function follow(panel) {
  const address = `/jobs/${panel.dataset.job}`;
  panel.querySelector("button").onclick = () => fetch(`${address}/cancel`, { method: "POST" });
  try {
    let next = await fetchElement(address, "section");
    while (next.dataset.job) {
      // The button stays, so that it keeps the focus.
      for (const name of ["progress", "span"]) panel.querySelector(name).replaceWith(next.querySelector(name));
      next = await fetchElement(address, "section");
    }
    panel.replaceWith(next);
    prepare(next);
  } catch {
    panel.querySelector("p").textContent = "The explorer does not answer. Start it again, and open the new address.";
  }
}

async function refresh(main) {
  const next = document.hidden ? null : await fetchElement(location.href, "main").catch(() => null);
  if (next && !main.querySelector("[data-job]")) {
    await Promise.all([...next.querySelectorAll("[data-job]")].map(follow));
    if (next.textContent !== main.textContent) {
      const focused = [...main.querySelectorAll("a")].indexOf(document.activeElement);
      main.replaceChildren(...next.childNodes);
      main.querySelectorAll("a")[focused]?.focus();
    }
  }
  setTimeout(refresh, LIVE_MILLISECONDS, main);
}

function neighbour(link, links, key) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step) return links[links.indexOf(link) + step];
  const from = link.getBoundingClientRect(), sign = key === "ArrowDown" ? 1 : -1;
  let best, least = Infinity;
  for (const other of links) {
    const to = other.getBoundingClientRect(), distance = Math.hypot(to.x - from.x, to.y - from.y);
    if (sign * (to.y - from.y) > 1 && distance < least) [best, least] = [other, distance];
  }
  return best;
}

document.addEventListener("keydown", (event) => {
  const target = event.target, group = target.closest(GROUPS);
  if (target.matches("input, select, textarea")) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) target.form.requestSubmit();
  } else if (group && event.key.startsWith("Arrow") && !event.altKey && !event.metaKey) {
    const next = neighbour(target, [...group.querySelectorAll("a")], event.key);
    event.preventDefault();
    if (next) {
      target.setAttribute("tabindex", -1);
      next.setAttribute("tabindex", 0);
      next.focus();
    }
  } else if (!event.metaKey && event.ctrlKey === event.altKey) {  // both at once are AltGr, which some keys need
    [...document.querySelectorAll("a[data-key]")].find((link) => link.dataset.key === event.key)?.click();
  }
});

function showFields(by) {
  for (const label of document.querySelectorAll("[data-only-with]")) {
    label.hidden = !label.dataset.onlyWith.split(" ").includes(by.value.split(":")[0]);
  }
}

// The cookie has the token now, so the address that is kept or shared need not.
const address = new URL(location.href);
address.searchParams.delete("token");
history.replaceState(null, "", address);

const by = document.querySelector("select[name=by]");
if (by) {
  showFields(by);
  const { n, at, id, pos } = Object.fromEntries([...by.form.elements].map((field) => [field.name, field]));
  by.onchange = () => {
    showFields(by);
    n.value = 0;
    if (at && /^(probe|feature):/.test(by.value)) at.value = "";  // each has a place of its own
  };
  if (pos) id.onchange = () => { pos.value = ""; };
}
prepare(document);
document.querySelectorAll("[data-job]").forEach(follow);
const live = document.querySelector("[data-live]");
if (live) setTimeout(refresh, LIVE_MILLISECONDS, live);
