// The two heat maps: layer by kind for one comparison, and layer by step for a history.

const TENSORS_IN_TIP = 10;
const ROWS_PER_BLOCK = 12;

function median(values) {
  values.sort((a, b) => a - b);
  const middle = (values.length - 1) / 2;
  return values.length ? (values[Math.floor(middle)] + values[Math.ceil(middle)]) / 2 : null;
}

function summarise(tensors, figure) {
  const changed = tensors.filter((tensor) => tensor.state !== FROZEN && tensor[figure] != null);
  return {
    tensors,
    counts: countStates(tensors),
    value: median(changed.map((tensor) => tensor[figure])),
    estimated: changed.some((tensor) => tensor.estimated),
  };
}

function cellText(cell, figure) {
  const state = worstState(cell.counts);
  const [count, total] = [cell.counts[state], sum(cell.counts)];
  if (state === MOVING) {
    if (cell.value == null && cell.tensors[0].why === "from zero") return "from zero";
    return about(cell.estimated, FIGURES[figure].format(cell.value));
  }
  if (count === total) return stateBadge(state);
  // A narrow map drops the word, which the pattern repeats, and keeps the count.
  const share = html("b", {}, `${grouped(count)}/${grouped(total)}`);
  return stateBadge(state, [share, html("span", { class: "word" }, ` ${run.states[state]}`)]);
}

function cellDetails(cell, figure) {
  const gravestFirst = [...cell.tensors].sort((a, b) => a.state - b.state);
  const rows = gravestFirst
    .slice(0, TENSORS_IN_TIP)
    .map((tensor) => [
      html("code", {}, tensor.name.slice(run.prefix && run.prefix.length + 1)),
      about(tensor.estimated, FIGURES[figure].format(tensor[figure])),
      stateBadge(tensor.state),
    ]);
  const hint = `${describe(cell)}. Click or press Enter to list them.`;
  return [tipTable(rows), html("div", { class: "quiet" }, hint)];
}

/** `by` is "kind", "category" or "part". `onPick` gets a label and a cell's or a column's ids. */
function drawHeatMap(tensors, by, figure, onPick) {
  const columns = run[by].words;
  const groups = run.layer.words.map(() => columns.map(() => []));
  for (const tensor of tensors) groups[tensor.layer][run[by].codes[tensor.id]].push(tensor);
  const cells = groups.map((row) => row.map((own) => (own.length ? summarise(own, figure) : null)));
  const filled = cells.flat().filter(Boolean);
  const scale = colourScale(
    filled.map((cell) => cell.value),
    figure,
  );
  const grid = cells.map((row, layer) =>
    row.map((cell, column) => {
      if (!cell) return null;
      const title = `${run.layer.words[layer]} · ${columns[column]}`;
      const details = () => cellDetails(cell, figure);
      const onclick = () =>
        onPick(
          title,
          cell.tensors.map((tensor) => tensor.id),
        );
      return cellNode(cell, scale, { title, details, onclick }, cellText(cell, figure));
    }),
  );
  makeNavigable(grid);
  drawLegend($("#heatmap"), scale, figure, filled);

  // A tall map is cut into as many blocks as fit side by side.
  const maps = $("#heatmap .maps");
  maps.classList.remove("compact", "upright");
  const heading = (name, column) => {
    const ids = groups.flatMap((row) => row[column].map((tensor) => tensor.id));
    const button = html("button", { title: `List ${name} in every layer`, tabindex: -1, onclick: () => onPick(name, ids) }, name);
    return html("th", { scope: "col" }, button);
  };
  const headings = () => columns.map(heading);
  for (let blocks = clamp(Math.floor(grid.length / ROWS_PER_BLOCK), 1, 4); blocks; blocks -= 1) {
    const size = Math.ceil(grid.length / blocks);
    const block = (_, index) => mapTable(headings(), grid, index * size, (index + 1) * size);
    maps.replaceChildren(...Array.from({ length: blocks }, block));
    makeNavigable([[...maps.querySelectorAll("thead button")]]);
    if (maps.scrollWidth <= maps.clientWidth) return;
  }
  // Better patterns without words than a broken layer that is scrolled out of sight.
  maps.classList.add("upright");
  if (maps.scrollWidth > maps.clientWidth) maps.classList.add("compact");
}

function periodDetails({ first, last }, cell) {
  const lines = [
    describe(cell),
    cell.value != null && `Median relative update ${about(cell.estimated, number(cell.value))}`,
    last > first && `The worst from ${run.labels[first]} to ${run.labels[last]}`,
  ];
  return lines.filter(Boolean).map((line) => html("div", {}, line));
}

function markTimeline(shown) {
  const column = run.history.periods.findIndex((period) => shown <= period.last);
  $("#timeline tfoot .shown")?.classList.remove("shown");
  $("#timeline tfoot tr").children[column + 1].classList.add("shown");
}

/** `onPick` gets the comparison behind the chosen cell. */
function drawTimeline(onPick) {
  const { periods, steps } = run.history;
  const cells = periods.flatMap((period) => period.cells);
  const scale = colourScale(
    cells.map((cell) => cell.value),
    "relative_update",
  );
  const grid = run.layer.words.map((label, layer) =>
    periods.map((period) => {
      const cell = period.cells[layer];
      const state = worstState(cell.counts);
      if (state < 0) return null;
      const title = `${label} · ${run.labels[cell.at]}`;
      const details = () => periodDetails(period, cell);
      const share = cell.counts[state] / sum(cell.counts);
      const partly = state !== MOVING && !takesOver(state, cell.counts);
      const part = partly && fill(stateBadge(state, ""), { "--share": share }, []);
      const never = cell.never > 0 && !takesOver(state, cell.counts) && neverMark();
      return cellNode(cell, scale, { title, details, onclick: () => onPick(cell.at) }, never, part);
    }),
  );
  const headings = stepHeadings(
    periods.map(({ first }) => (steps ? grouped(steps[first]) : `#${first + 1}`)),
  );
  makeNavigable(grid);
  drawLegend($("#timeline"), scale, "relative_update", cells);
  const marks = html(
    "tr",
    {},
    html("th"),
    periods.map(() => html("td")),
  );
  const table = mapTable(headings, grid, 0, grid.length);
  table.append(html("tfoot", { "aria-hidden": true }, marks));
  $("#timeline .maps").replaceChildren(table);
}
