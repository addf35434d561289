// Text from the trace reaches the page only through textContent.

const DATA = JSON.parse(document.getElementById("data").textContent);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function unitFor(bytes) {
  const names = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  const power = names.findIndex((_, power) => bytes / 1024 ** power < 999.5);
  return [names.at(power), 1024 ** power];
}

function size(bytes) {
  const [name, unit] = unitFor(bytes);
  const value = bytes / unit;
  return `${value.toFixed(unit === 1 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2)} ${name}`;
}

// Shows `section` if there is anything to choose, and calls `show` with each choice.
function offer(section, choices, show) {
  if (choices.length === 0) return;
  section.hidden = false;
  const select = section.querySelector("select");
  select.append(...choices.map((choice) => element("option", { textContent: choice.name })));
  select.onchange = () => show(choices[select.selectedIndex]);
  select.onchange();
}
