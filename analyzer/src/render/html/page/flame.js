// The flame graph. The last of `path` fills the width, below its callers.

const flameSection = document.getElementById("flame");

function showFlame(path, about) {
  const boxes = [];
  const describe = (node) => `${node.name}  ${about}${size(node.bytes)}`;
  const add = (path, left, width) => {
    const node = path.at(-1);
    const box = element("button", { textContent: describe(node) });
    box.onclick = () => showFlame(path, about);
    box.style = `top: ${26 * (path.length - 1)}px; left: ${left}%; width: ${width}%`;
    if (node.code !== null) {
      box.style.background = `color-mix(in srgb, ${node.colour ?? "var(--neutral)"} 60%, transparent)`;
    }
    box.onpointerenter = box.onfocus = () => {
      const code = element("code", {}, node.code ?? "");
      flameSection.querySelector(".detail").replaceChildren(`${describe(node)}  `, code);
    };
    boxes.push([box, path.length]);
  };
  const addWithChildren = (path, left, width) => {
    add(path, left, width);
    for (const child of path.at(-1).children) {
      const share = (width * child.bytes) / path.at(-1).bytes;
      addWithChildren([...path, child], left, share);
      left += share;
    }
  };
  path.slice(0, -1).forEach((_, at) => add(path.slice(0, at + 1), 0, 100));
  addWithChildren(path, 0, 100);

  const area = flameSection.querySelector(".boxes");
  area.style.height = `${26 * boxes.reduce((most, [, level]) => Math.max(most, level), 0)}px`;
  area.replaceChildren(...boxes.map(([box]) => box));
}

offer(flameSection, DATA.flames, ({ root, about }) => showFlame([root], about));
