// Chooses the theme, draws every panel, and follows links to them.

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  document.getElementById("theme").textContent = dark ? "Light" : "Dark";
  document.dispatchEvent(new Event("themed"));
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
setTheme(prefersDark.matches);
document.getElementById("theme").hidden = false;
document.getElementById("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));

// A notebook's frame has no address of its own to change.
function remember(hash, isNew) {
  if (location.protocol !== "about:") history[isNew ? "pushState" : "replaceState"](null, "", hash);
}

const appliers = new Map();
const panelData = JSON.parse(document.getElementById("data").textContent);
for (const host of document.querySelectorAll("[data-draw]")) {
  const { id } = host.closest(".panel");
  try {
    appliers.set(id, DRAW[host.dataset.draw](host, panelData[id]));
  } catch (error) {
    host.replaceChildren(el("p", { class: "note" }, "This panel could not be drawn. The figures are in stepscope report --json."));
    console.error(id, error);
  }
}
for (const element of document.querySelectorAll("[data-tip]")) tipped(element, () => [element.dataset.tip]);

function follow(hash) {
  const [id, query] = hash.slice(1).split("?");
  const target = document.getElementById(id || "verdict");
  if (!target) return;
  document.querySelector(".shown")?.classList.remove("shown");
  target.classList.add("shown");
  appliers.get(id)?.(new URLSearchParams(query));
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const hash = event.target.closest("a")?.getAttribute("href");
  if (!hash || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  remember(hash, true);
  follow(hash);
});
addEventListener("hashchange", () => follow(location.hash));
if (location.hash) follow(location.hash);

function markSection() {
  const sections = [...document.querySelectorAll("main > section")];
  const atEnd = scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 2;
  const current = sections.findLast((each) => atEnd || each.getBoundingClientRect().top < 160) ?? sections[0];
  for (const link of document.querySelectorAll("nav a")) {
    if (link.getAttribute("href") === `#${current.id}`) link.setAttribute("aria-current", "true");
    else link.removeAttribute("aria-current");
  }
}

addEventListener("scroll", markSection, { passive: true });
addEventListener("wheel", hideTip, { passive: true });
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
markSection();
