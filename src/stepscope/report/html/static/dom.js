// Builds elements. Strings become text nodes, so no name is ever read as markup.

const DRAW = {};
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child !== null && child !== false && child !== undefined));
  return element;
}

function el(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function button(label, onclick, attributes = {}) {
  return el("button", { type: "button", onclick, ...attributes }, label);
}

// Buttons of which one is pressed. `press` changes which, without calling `choose`.
function choices(labels, choose) {
  const press = (index) => buttons.forEach((each, place) => each.setAttribute("aria-pressed", place === index));
  const buttons = labels.map((label, index) => button(label, () => (press(index), choose(index))));
  press(0);
  return { buttons, press };
}

function legend(entries) {
  return el("p", { class: "legend" }, entries.map(([colour, name]) => el("span", {}, el("i", { class: colour }), name)));
}

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Calls `draw` with the width now, and again when that or the theme changes.
function whenSized(element, draw) {
  let width = 0;
  const redraw = () => (width = element.clientWidth) && draw(width);
  new ResizeObserver(() => element.clientWidth !== width && requestAnimationFrame(redraw)).observe(element);
  document.addEventListener("themed", redraw);
  redraw();
  return redraw;
}

function sizedContext(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  Object.assign(canvas, { width: Math.round(width * ratio), height: Math.round(height * ratio) });
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(ratio, ratio);
  context.font = `12px ${getComputedStyle(document.body).fontFamily}`;
  context.textBaseline = "middle";
  return context;
}
