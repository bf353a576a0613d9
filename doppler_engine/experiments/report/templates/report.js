"use strict";

const collator = new Intl.Collator(undefined, { numeric: true });

function sortKey(cell) {
  if ("number" in cell.dataset) return { rank: 0, number: Number(cell.dataset.number) };
  const text = cell.title || cell.textContent;
  return { rank: text ? 1 : 2, text };
}

function sortBy(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

  const body = table.tBodies[0];
  const entries = Array.from(body.rows, (row) => ({ row, ...sortKey(row.cells[heading.cellIndex]) }));
  // In either direction, numbers come before text and empty cells come last.
  entries.sort((a, b) => a.rank - b.rank || sign * (a.rank ? collator.compare(a.text, b.text) : a.number - b.number));
  // Emptying the body at once is far faster than moving thousands of rows within it.
  body.replaceChildren();
  for (const { row } of entries) body.append(row);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}

function filterQuestions() {
  const column = document.querySelector("#filter-configuration").selectedIndex;
  const questions = Array.from(document.querySelectorAll(".question"));
  const passes = (question, state) =>
    state === "all" || question.querySelector(".marks").children[column].dataset.states.split(" ").includes(state);
  for (const choice of document.querySelectorAll(".filter input")) {
    choice.nextElementSibling.textContent = questions.filter((question) => passes(question, choice.value)).length;
    if (choice.checked) for (const question of questions) question.hidden = !passes(question, choice.value);
  }
}

for (const filter of document.querySelectorAll(".filter")) {
  filter.addEventListener("change", filterQuestions);
  filterQuestions();
}
