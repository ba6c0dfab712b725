// The listed tensors, out of the page: all of them, and not just one page.

const CSV_COLUMNS = [
  ...["name", "state", "why", "category", "shape", "dtype", "values", "estimated"],
  ...["relative_update", "max_delta", "mean_delta", "value_update_rate", "cosine", "max_abs_after"],
  ...(run.history ? ["check", "last_moving"] : []),
];

// navigator.clipboard is missing over plain HTTP, which is how a cluster serves TensorBoard.
function copyNames(tensors) {
  const write = (event) => {
    event.clipboardData.setData("text/plain", tensors.map(({ name }) => `${name}\n`).join(""));
    event.preventDefault();
  };
  addEventListener("copy", write);
  const copied = document.execCommand("copy");
  removeEventListener("copy", write);
  return copied;
}

function csvField(value) {
  if (typeof value !== "string") return value ?? "";
  // A spreadsheet would run a name that starts like a formula.
  return `"${value.replace(/^[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
}

function downloadCsv(tensors) {
  const rows = tensors.map((tensor) => {
    const words = { state: run.states[tensor.state], check: run.labels[shown] };
    const row = { ...tensor, ...words, last_moving: run.labels[tensor.lastMoving] };
    return CSV_COLUMNS.map((key) => csvField(row[key]));
  });
  const text = [CSV_COLUMNS, ...rows].map((row) => `${row.join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  html("a", { href, download: "tensors.csv" }).click();
  URL.revokeObjectURL(href);
}
