// A click on a heading sorts, and the box above a table filters.

for (const section of document.querySelectorAll("section.table")) {
  const body = section.querySelector("tbody");
  const headings = [...section.querySelectorAll("th")];

  headings.forEach((heading, column) => {
    const isFigure = heading.classList.contains("figure");
    const value = (row) => Number(row.cells[column].dataset.value ?? -Number.MAX_VALUE);
    const text = (row) => row.cells[column].textContent;
    const compare = isFigure
      ? (a, b) => Math.sign(value(a) - value(b))
      : (a, b) => text(a).localeCompare(text(b), "en", { numeric: true });
    heading.onclick = () => {
      const before = heading.getAttribute("aria-sort");
      const descends = before ? before === "ascending" : isFigure;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", descends ? "descending" : "ascending");
      body.append(...[...body.rows].sort((a, b) => (descends ? compare(b, a) : compare(a, b))));
    };
  });

  section.querySelector("input")?.addEventListener("input", ({ target }) => {
    const words = target.value.toLowerCase().split(" ");
    for (const row of body.rows) {
      const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
      row.hidden = !words.every((word) => text.includes(word));
    }
  });
}
