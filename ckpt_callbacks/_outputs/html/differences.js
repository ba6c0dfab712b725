// The page on two runs: each layer's pace in B against A, and both runs' curves.

const FULL_SHADE = 10;

function ratioText(ratio) {
  if (ratio == null) return "moves in neither run";
  const factor = Math.max(ratio, 1 / ratio);
  if (factor >= run.still / 2) return `all or a part moves only in ${ratio > 1 ? "B" : "A"}`;
  return `${factor.toPrecision(3)} times as fast in ${ratio > 1 ? "B" : "A"}`;
}

function ratioCell(label, period, ratio) {
  const title = `${label} · ${run.noun}${grouped(period.from)} to ${grouped(period.to)}`;
  const factor = ratio == null ? 1 : Math.max(ratio, 1 / ratio);
  const node = html(
    "td",
    {
      class: `cell ratio ${ratio == null ? "neither" : ratio > 1 ? "faster" : "slower"}`,
      "aria-label": `${title}: ${ratioText(ratio)}`,
      "--shade": Math.min(Math.log(factor) / Math.log(FULL_SHADE), 1),
    },
    factor >= 2 && (ratio > 1 ? "▲" : "▼"),
  );
  return withTip(node, () => [html("strong", {}, title), html("div", {}, ratioText(ratio))]);
}

function drawRatios() {
  $("#timeline").hidden = !run.periods.length;
  const grid = run.layer.words.map((label, layer) =>
    run.periods.map((period) => ratioCell(label, period, period.ratios[layer])),
  );
  makeNavigable(grid);
  const headings = stepHeadings(run.periods.map((period) => grouped(period.to)));
  $("#timeline .maps").replaceChildren(mapTable(headings, grid, 0, grid.length));
}

function redraw() {
  const draw = () => drawCurves(null, () => {});
  run.history.curves = run.groups[$("#group").value].curves;
  drawCurveLegend(draw);
  draw();
  drawRatios();
}

$("#explorer").hidden = false;
$("#group").append(...run.groups.map(({ name }, value) => html("option", { value }, name)));
$("#group").onchange = redraw;
redraw();
onNewWidth(redraw);
