// Scales, ticks and the frame that the SVG charts share.

const MARGIN = { left: 64, right: 16, top: 22, bottom: 42 };

function tickStep(span, count, least = 0) {
  const rough = span / Math.max(count, 1) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  return Math.max(least, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
}

// Each is [value, text], in units of `size`.
function ticks(low, high, count, { size = 1, least = 0 } = {}) {
  const step = tickStep((high - low) / size, count, least);
  const decimals = clamp(-Math.floor(Math.log10(step) + 1e-9), 0, 12);
  const found = [];
  for (let index = Math.ceil(low / size / step) + 0; index * step * size <= high * (1 + 1e-9); index++) {
    found.push([index * step * size, fixed(index * step, decimals)]);
  }
  return found;
}

function linearAxis(low, high, title, options) {
  high = high > low ? high : low + 1;
  return { title, share: (value) => (value - low) / (high - low), ticks: (count) => ticks(low, high, count, options) };
}

function amountAxis(top, format, title) {
  const size = format === "bytes" ? 1024 ** bytePower(top) : 1;
  const step = size * tickStep(top / size, 6);
  const high = step * Math.ceil((1.01 * top) / step);
  const axis = linearAxis(0, high, format === "bytes" ? `Memory (${BYTE_UNITS[bytePower(top)]})` : `${title} (ms)`);
  return { ...axis, ticks: () => ticks(0, high, high / step, { size }) };
}

function logAxis(least, most, title) {
  const [low, high] = [Math.log10(least) - 0.3, Math.log10(most) + 0.3];
  const factors = high - low < 2.5 ? [1, 2, 5] : [1];
  const marks = [];
  for (let power = Math.floor(low); power <= high; power++) {
    marks.push(...factors.map((factor) => [factor * 10 ** power, fixed(factor * 10 ** power, clamp(-power, 0, 12))]));
  }
  const share = (value) => (Math.log10(value) - low) / (high - low);
  const shown = marks.filter(([value]) => share(value) >= 0 && share(value) <= 1);
  return { title, low: 10 ** low, share, ticks: () => shown };
}

function frame(plot, width, height, across, up) {
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const x = (value) => left + (right - left) * across.share(value);
  const y = (value) => bottom - (bottom - top) * up.share(value);
  const root = svg(
    "svg",
    { height, "aria-hidden": true },
    up.ticks(5).map(([value, text]) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, text),
    ]),
    across.ticks((right - left) / 70).map(([value, text]) => [
      svg("line", { class: "grid", x1: x(value), x2: x(value), y1: bottom, y2: bottom + 5 }),
      svg("text", { x: x(value), y: bottom + 18, "text-anchor": "middle" }, text),
    ]),
    svg("line", { class: "grid", x1: left, x2: right, y1: bottom, y2: bottom }),
    svg("text", { x: (left + right) / 2, y: height - 5, "text-anchor": "middle" }, across.title),
    svg("text", { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, up.title),
  );
  plot.replaceChildren(root);
  const add = (...parts) => root.appendChild(svg(...parts));
  const label = (at, level, text, strong = true) => {
    const flipped = at > right - 7 * text.length;
    const place = { x: at + (flipped ? -6 : 6), y: level, "text-anchor": flipped ? "end" : "start" };
    return add("text", { class: strong ? "strong" : null, ...place }, text);
  };
  return { x, y, left, right, top, bottom, add, label };
}

function capital(text) {
  return text[0].toUpperCase() + text.slice(1);
}
