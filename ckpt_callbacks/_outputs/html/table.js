// The table of tensors. Only one page of rows is ever in the document, which keeps it quick.

const PAGE_ROWS = 50;
const byName = new Intl.Collator("en", { numeric: true }).compare;

const figureColumn = (key) => ({
  key,
  ...FIGURES[key],
  descending: key !== "cosine",
  cell: (tensor) => about(tensor.estimated, FIGURES[key].format(tensor[key])),
});

const COLUMNS = [
  { key: "name", title: "Name", text: true, cell: (tensor) => breakable(tensor.name) },
  {
    key: "state",
    title: "State",
    text: true,
    cell: (tensor) => [stateBadge(tensor.state), tensor.why && html("small", {}, tensor.why)],
  },
  run.history && {
    key: "lastMoving",
    title: "Last moving",
    help: "The latest comparison, up to this one, in which it was moving",
    cell: (tensor) => (tensor.lastMoving < 0 ? "never" : (run.labels[tensor.lastMoving] ?? "-")),
  },
  { key: "category", title: "Category", text: true, cell: (tensor) => tensor.category },
  {
    key: "values",
    title: "Shape",
    help: "Sorts by the number of values",
    descending: true,
    cell: (tensor) => [tensor.shape, " ", html("span", { class: "quiet" }, tensor.dtype)],
  },
  ...["relative_update", "max_delta", "mean_delta", "value_update_rate"].map(figureColumn),
  ...["cosine", "max_abs_after"].map(figureColumn),
].filter(Boolean);

const view = {
  tensors: [],
  sortKey: "state",
  descending: false,
  state: null,
  picked: null, // { label, ids }: the tensors of a cell or of a finding
  page: 0,
  rows: [], // all that are listed, on every page
};

function breakable(name) {
  return html(
    "code",
    {},
    name.split(/(?<=\.)/).flatMap((part) => [part, html("wbr")]),
  );
}

/** Ties keep model order, and undefined figures come last in both directions. */
function sortTensors() {
  const { sortKey: key, descending } = view;
  const order = key === "name" || key === "category" ? byName : (a, b) => a - b;
  view.tensors.sort(
    (a, b) =>
      (a[key] == null) - (b[key] == null) ||
      order(a[key], b[key]) * (descending ? -1 : 1) ||
      a.layer - b.layer ||
      a.id - b.id,
  );
}

function updateTable(changes) {
  Object.assign(view, { page: 0 }, changes);
  if ("tensors" in changes || "sortKey" in changes) sortTensors();
  const picked = view.tensors.filter((tensor) => !view.picked || view.picked.ids.has(tensor.id));
  const found = search(picked, $("#search").value);
  const rows = found.filter((tensor) => view.state == null || tensor.state === view.state);
  view.rows = rows;
  const start = view.page * PAGE_ROWS;
  const page = rows.slice(start, start + PAGE_ROWS);

  const cell = (column, tensor) =>
    html("td", { class: column.text && "text" }, column.cell(tensor));
  const row = (tensor) =>
    html(
      "tr",
      {},
      COLUMNS.map((column) => cell(column, tensor)),
    );
  $("#tensors tbody").replaceChildren(...page.map(row));
  $("#tensors thead tr").childNodes.forEach((heading, index) => {
    const direction = view.descending ? "descending" : "ascending";
    heading.setAttribute("aria-sort", COLUMNS[index].key === view.sortKey ? direction : "none");
  });
  updateFilters(countStates(found));
  const hidden = found.length - rows.length;
  $("#shown").textContent =
    (rows.length
      ? `${grouped(start + 1)}–${grouped(start + page.length)} of ${grouped(rows.length)}`
      : "No tensor matches.") + (hidden ? ` (${grouped(hidden)} in other states)` : "");
  // A button that is really disabled would drop the keyboard's focus.
  $("#previous").setAttribute("aria-disabled", start === 0);
  $("#next").setAttribute("aria-disabled", start + PAGE_ROWS >= rows.length);
  $("#copy").textContent = "Copy names";
}

// The buttons are updated in place, so that the one just pressed keeps the keyboard's focus.
function updateFilters(counts) {
  const [all, ...others] = $("#tensors .legend").children;
  const picked = others.pop();
  all.textContent = `All ${grouped(sum(counts))}`;
  all.setAttribute("aria-pressed", view.state == null);
  others.forEach((button, state) => {
    button.lastChild.textContent = grouped(counts[state]);
    button.setAttribute("aria-pressed", view.state === state);
    button.hidden = !counts[state] && view.state !== state;
  });
  picked.hidden = !view.picked;
  picked.textContent = `Only ${view.picked?.label} ✕`;
}

function listTensors(label, ids) {
  $("#search").value = "";
  updateTable({ picked: { label, ids: new Set(ids) }, state: null });
  $("#picked").focus({ preventScroll: true });
  $("#tensors").scrollIntoView();
  hideTip();
}

function setUpTable() {
  const heading = ({ key, title, help, text, descending = false }) => {
    const onclick = () =>
      updateTable({
        sortKey: key,
        descending: view.sortKey === key ? !view.descending : descending,
      });
    const button = html("button", { title: help, onclick }, title);
    return html("th", { scope: "col", class: text && "text" }, button);
  };
  const filter = (_, state) => {
    const onclick = () => updateTable({ state: view.state === state ? null : state });
    return html("button", { onclick }, stateBadge(state), html("span"));
  };
  const unpick = () => {
    updateTable({ picked: null });
    $("#search").focus();
  };
  const turn = (pages) => (event) => {
    if (event.target.getAttribute("aria-disabled") === "true") return;
    updateTable({ page: view.page + pages });
    event.target.scrollIntoView({ block: "nearest" });
  };
  $("#tensors thead").append(html("tr", {}, COLUMNS.map(heading)));
  $("#tensors .legend").append(
    html("button", { onclick: () => updateTable({ state: null }) }),
    ...run.states.map(filter),
    html("button", { id: "picked", title: "Show all tensors again", onclick: unpick }),
  );
  $("#search").oninput = () => updateTable({ picked: null });
  $("#previous").onclick = turn(-1);
  $("#next").onclick = turn(1);
  $("#download").onclick = () => downloadCsv(view.rows);
  $("#copy").onclick = () => {
    const copied = copyNames(view.rows);
    $("#copy").textContent = copied ? `Copied ${grouped(view.rows.length)}` : "Cannot copy";
  };
}
