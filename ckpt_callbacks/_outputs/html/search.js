// Which tensors a query finds.

const BRACES = /(\{[^{}]*\})/;

/** Where a piece of a pattern can end, given where it can start. Braces are as in findings. */
function pieceEnds(piece, text, starts) {
  if (piece === "*") {
    return starts.length ? Array.from({ length: text.length + 1 }, (_, at) => at).slice(Math.min(...starts)) : [];
  }
  const choices = BRACES.test(piece) ? piece.slice(1, -1).split(",") : [piece];
  const ends = new Set();
  for (const choice of choices) {
    const range = BRACES.test(piece) && /^(\d+)(?:-(\d+))?$/.exec(choice);
    for (const at of starts) {
      const digits = range && !/\d/.test(text[at - 1] ?? "") && /^\d+/.exec(text.slice(at))?.[0];
      if (digits && +range[1] <= +digits && +digits <= +(range[2] ?? range[1])) ends.add(at + digits.length);
      else if (!range && text.startsWith(choice, at)) ends.add(at + choice.length);
    }
  }
  return [...ends];
}

function matcher(word) {
  const pieces = word.split(/(\{[^{}]*\}|\*)/).filter(Boolean);
  const plain = pieces.filter((piece) => piece !== "*" && !BRACES.test(piece));
  const follow = (text) => (starts, piece) => pieceEnds(piece, text, starts);
  return (text) =>
    text.includes(word) ||
    (plain.every((piece) => text.includes(piece)) && ["*", ...pieces].reduce(follow(text), [0]).length > 0);
}

function searchedText(tensor) {
  const { name, category, dtype, why, state } = tensor;
  // "From zero" is said of healthy tensors, and those who search for zero want the others.
  const words = [name, category, dtype, run.states[state], state === MOVING ? "" : why];
  if (run.history && tensor.lastMoving < 0) words.push("never");
  return (tensor.searched ??= words.join("\n").toLowerCase());
}

/** Every word must occur, in any case. Failing that, a pasted list of names finds each of them. */
function search(tensors, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const having = (some, matchers) =>
    tensors.filter((tensor) => matchers[some]((matches) => matches(searchedText(tensor))));
  const found = having("every", words.map(matcher));
  const names = words.filter((word) => /[^.]\.[^.]/.test(word));
  return found.length || names.length < 2 ? found : having("some", names.map(matcher));
}
