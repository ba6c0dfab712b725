// What the two heat maps share: shades, cells, the legend and the keyboard.

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const sum = (counts) => counts.reduce((a, b) => a + b, 0);
const worstState = (counts) => counts.findIndex(Boolean);

/** A state takes over a cell that it has to itself. One NaN is enough. */
const takesOver = (state, counts) =>
  state === NON_FINITE || (state !== MOVING && counts[state] === sum(counts));

/** Maps a value to a shade from 0 to 1. */
function colourScale(values, figure) {
  if (FIGURES[figure].format === percent) return { ends: ["0%", "100%"], shade: (value) => value };
  const [low, high] = decadesOf(values);
  return {
    ends: [power10(low), power10(high)],
    shade: (value) => (value > 0 ? (Math.log10(value) - low) / (high - low) : 0),
  };
}

const neverMark = () => html("i", { class: "never", "data-state": "frozen" });

function drawLegend(section, scale, figure, cells) {
  const present = (state) => cells.some((cell) => cell.counts[state]);
  const states = [FROZEN, IDLE, NON_FINITE, ...[FLAGGED].filter(present)];
  section
    .querySelector(".legend")
    .replaceChildren(
      html(
        "span",
        { title: FIGURES[figure].help },
        `Median ${FIGURES[figure].title.toLowerCase()} ${scale.ends[0]}`,
        html("span", { class: "ramp" }),
        scale.ends[1],
      ),
      ...states.map((state) => html("span", {}, stateBadge(state), MEANINGS[run.states[state]])),
      ...(cells.some((cell) => cell.never) ? [html("span", {}, neverMark(), "a part never moved")] : []),
    );
}

function describe({ counts, never }) {
  const parts = counts.map((count, state) => count && `${grouped(count)} ${run.states[state]}`);
  return [...parts, never && `${grouped(never)} never moved`].filter(Boolean).join(", ");
}

/** One stop for the Tab key; the arrow keys move between cells and skip the empty ones. */
function makeNavigable(grid) {
  let current = grid.flat().find(Boolean);
  if (current) current.tabIndex = 0;
  grid.forEach((nodes, row) =>
    nodes.forEach((node, column) => {
      node?.addEventListener("focus", () => {
        current.tabIndex = -1;
        node.tabIndex = 0;
        current = node;
      });
      node?.addEventListener("keydown", (event) => {
        if (event.key === "Enter" || event.key === " ") node.click();
        else if (event.key in ARROWS) neighbour(grid, row, column, ARROWS[event.key])?.focus();
        else return;
        event.preventDefault();
      });
    }),
  );
}

function neighbour(grid, row, column, [down, right]) {
  if (right) {
    const ahead = right > 0 ? grid[row].slice(column + 1) : grid[row].slice(0, column).reverse();
    return ahead.find(Boolean);
  }
  const rows = down > 0 ? grid.slice(row + 1) : grid.slice(0, row).reverse();
  const nodes = rows.find((candidates) => candidates.some(Boolean)) ?? [];
  return nodes[column] ?? nodes.slice(0, column).findLast(Boolean) ?? nodes.find(Boolean);
}

function cellNode(cell, scale, { title, details, onclick }, ...content) {
  const state = worstState(cell.counts);
  const node = html(
    "td",
    {
      class: "cell",
      "data-state": takesOver(state, cell.counts) ? run.states[state] : null,
      // No figure means that the weights started at zero: as large a move as there is.
      "--shade": cell.value == null ? Number(cell.counts[MOVING] > 0) : scale.shade(cell.value),
      onclick,
    },
    ...content,
  );
  const label = [`${title}: ${describe(cell)}`, node.textContent];
  node.setAttribute("aria-label", label.filter(Boolean).join("; "));
  return withTip(node, () => [html("strong", {}, title), details()].flat());
}

/** As many of the columns' labels as there is room for. */
function stepHeadings(labels) {
  const span = Math.ceil(labels.length / Math.max($("#timeline").clientWidth / 120, 2));
  return labels.flatMap((text, index) => {
    const colspan = Math.min(span, labels.length - index);
    return index % span ? [] : html("th", { scope: "col", colspan }, colspan === span ? text : "");
  });
}

function mapTable(headings, grid, from, to) {
  const heading = (scope, text) => html("th", { scope, title: text }, html("bdi", {}, text));
  const corner = heading("col", run.prefix ? `${run.prefix}.` : "layer");
  const rows = grid.slice(from, to).map((nodes, offset) => {
    const label = run.layer.words[from + offset];
    const cells = nodes.map((node) => node ?? html("td"));
    return html("tr", {}, heading("row", label), cells);
  });
  return html(
    "table",
    { role: "grid", "aria-label": "Heat map", "--columns": grid[0]?.length },
    html("thead", {}, html("tr", {}, corner, headings)),
    html("tbody", {}, rows),
  );
}
