// Joins the parts: which comparison is shown, and what a click in one part does to the others.

const MOST_CATEGORY_COLUMNS = 16;
const HEAT_FIGURES = ["relative_update", "max_delta", "mean_delta", "value_update_rate"];

let shown = run.detailed.at(-1);

function redrawHeatMap() {
  const by = $("#columns").value;
  $("#heatmap-title").textContent = `Layer by ${by}`;
  drawHeatMap(view.tensors, by, $("#figure").value, listTensors);
}

const redrawCurves = () => drawCurves(shown, showComparison);

function redrawHistory() {
  redrawCurves();
  drawTimeline(showComparison);
  markTimeline(shown);
}

/** Shows the nearest comparison whose tensors are in the page. */
function showComparison(wanted) {
  const distance = (comparison) => Math.abs(comparison - wanted);
  shown = run.detailed.reduce((best, next) => (distance(next) <= distance(best) ? next : best));
  updateTable({ tensors: readTensors(shown) });
  redrawHeatMap();
  $("#categories .content").replaceChildren($(`#categories-${shown}`).content.cloneNode(true));
  if (run.history) {
    $("#step").value = run.detailed.indexOf(shown);
    $("#step").setAttribute("aria-valuetext", run.labels[shown]);
    $("#step-label").textContent = run.labels[shown];
    markCurves(shown);
    markTimeline(shown);
  }
}

function setUpHeatMap() {
  const option = (key) => html("option", { value: key }, FIGURES[key].title);
  const ownCategories = run.names.some((_, id) => word(run.kind, id) !== word(run.category, id));
  $("#figure").append(...HEAT_FIGURES.map(option));
  $("#columns-label").hidden = !ownCategories || run.category.words.length > MOST_CATEGORY_COLUMNS;
  $("#figure").onchange = $("#columns").onchange = redrawHeatMap;
}

function setUpFindings() {
  for (const button of document.querySelectorAll("[data-cause]")) {
    const cause = run.causes[button.dataset.cause];
    button.hidden = !cause.tensors.length;
    button.onclick = () => {
      showComparison(cause.at);
      listTensors(cause.rule, cause.tensors);
    };
  }
}

function setUpHistory() {
  $("#step").oninput = () => showComparison(run.detailed[$("#step").value]);
  drawCurveLegend(redrawCurves);
  redrawHistory();
}

$("#explorer").hidden = false;
setUpTable();
setUpHeatMap();
setUpFindings();
if (run.history) setUpHistory();
showComparison(shown);

// Where most of a model is frozen and nothing is wrong, as with adapters, what moved comes first.
const counts = countStates(view.tensors);
if (!run.causes.length && worstState(counts) === FROZEN && counts[FROZEN] > counts[MOVING]) {
  updateTable({ sortKey: "max_delta", descending: true });
}

let drawnWidth = $("main").clientWidth;
addEventListener("resize", () => {
  if ($("main").clientWidth === drawnWidth) return;
  drawnWidth = $("main").clientWidth;
  hideTip();
  redrawHeatMap();
  if (run.history) redrawHistory();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") hideTip();
});
