// The tab: a choice of runs above the same page that `ckpt-callbacks report --html` writes.

const POLL_MS = 5000;
const CHOICE = "parameter-updates-runs";
const STYLE = `
  body { display: flex; flex-direction: column; height: 100vh; margin: 0; font: 14px system-ui, sans-serif; }
  nav { display: flex; flex-wrap: wrap; align-items: center; gap: 6px 16px; padding: 8px 16px; }
  nav { border-bottom: 1px solid #8886; }
  select, button { max-width: min(420px, 70vw); padding: 3px 8px; font: inherit; }
  iframe { flex: 1; width: 100%; border: 0; }`;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const run = element("select", { id: "run" });
const other = element("select", { id: "other" });
const follow = element("input", { id: "follow", type: "checkbox", checked: true });
const reload = element("button", { id: "reload" }, "Reload");
const status = element("span", { id: "status", role: "status" });
const frame = element("iframe", { id: "page", title: "Parameter updates" });

let runs = [];
let shownVersion = null;
let scrolledTo = 0;
let searched;
let isLoading = false;

const chosen = () => [run.value, other.value];
const version = () => JSON.stringify(chosen().map((name) => runs.find((each) => each.name === name)));

function offer(select, names, fallback) {
  if (JSON.stringify([...select.options].map(({ value }) => value)) === JSON.stringify(names)) return;
  const kept = names.includes(select.value) ? select.value : fallback;
  select.replaceChildren(...names.map((name) => new Option(name || "nothing", name)));
  select.value = kept;
}

async function listRuns() {
  runs = await (await fetch("./runs")).json();
  const names = runs.map(({ name }) => name);
  const newest = runs.reduce((a, b) => (b.modified > a.modified ? b : a), runs[0]);
  const [first, second] = JSON.parse(sessionStorage.getItem(CHOICE) ?? "[]");
  offer(run, names, names.includes(first) ? first : newest?.name);
  offer(other, ["", ...names], names.includes(second) ? second : "");
}

function show() {
  shownVersion = version();
  sessionStorage.setItem(CHOICE, JSON.stringify(chosen()));
  searched = frame.contentDocument.querySelector("#search")?.value;
  [isLoading, status.textContent] = [true, "Loading…"];
  frame.contentWindow.location.replace(`${document.baseURI}page?${new URLSearchParams({ run: run.value, other: other.value })}`);
}

function afterLoading() {
  const page = frame.contentWindow;
  [isLoading, status.textContent] = [false, ""];
  const search = page.document.querySelector("#search");
  if (search && searched) Object.assign(search, { value: searched }).dispatchEvent(new Event("input"));
  page.scrollTo(0, scrolledTo);
  page.addEventListener("scroll", () => (scrolledTo = page.scrollY));
  // A reload would take away the search or the step that somebody has just chosen.
  for (const event of ["click", "input", "keydown"]) page.addEventListener(event, () => (follow.checked = false));
}

/** Lists the runs again, and reloads the page if `shouldLoad(isStale)` says so. */
async function refresh(shouldLoad) {
  try {
    await listRuns();
  } catch {
    status.textContent = "TensorBoard does not answer.";
    return;
  }
  if (isLoading) return;
  const isStale = version() !== shownVersion;
  if (shouldLoad(isStale)) show();
  else status.textContent = isStale ? "There are newer checks." : "";
}

const followRun = () => refresh((isStale) => isStale && follow.checked);

/** TensorBoard tells a plugin of its own reload button through a message channel. */
function onHostReload(listener) {
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = ({ data }) => JSON.parse(data).type === "experimental.DataReloaded" && listener();
  parent.postMessage("experimental.bootstrap", location.origin, [port2]);
}

async function poll() {
  const started = performance.now();
  // TensorBoard hides a tab that is not in front, which leaves it no width.
  if (!document.hidden && innerWidth) await followRun();
  setTimeout(poll, Math.max(POLL_MS, 10 * (performance.now() - started)));
}

function followTheme() {
  const host = parent.document.body;
  const apply = () => {
    document.documentElement.style.colorScheme = host.classList.contains("dark-mode") ? "dark" : "light";
  };
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

export function render() {
  const label = (...content) => element("label", {}, ...content);
  const choices = [label("Run ", run), label("Compare with ", other)];
  document.head.append(element("style", {}, STYLE));
  document.body.append(element("nav", {}, ...choices, label(follow, " Follow"), reload, status), frame);
  followTheme();
  frame.onload = afterLoading;
  reload.onclick = () => refresh(() => true);
  follow.onchange = followRun;
  // It may also be TensorBoard's timer, which must not disturb somebody at work in the page.
  onHostReload(() => refresh((isStale) => isStale && !document.hasFocus()));
  run.onchange = other.onchange = () => {
    scrolledTo = 0;
    show();
  };
  refresh(() => true).then(() => setTimeout(poll, POLL_MS));
}
