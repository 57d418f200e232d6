// Ranks by steps, on a canvas.

function rampColour(stops, share) {
  const place = clamp(share, 0, 1) * (stops.length - 1);
  const index = Math.min(Math.floor(place), stops.length - 2);
  const channel = (stop, at) => parseInt(stop.slice(at, at + 2), 16);
  const mixed = (at) => channel(stops[index], at) + (place - index) * (channel(stops[index + 1], at) - channel(stops[index], at));
  return `rgb(${[1, 3, 5].map((at) => Math.round(mixed(at)))})`;
}

DRAW.heatmap = (host, { rows, columns, measures, named }) => {
  const [left, tall] = [MARGIN.left, clamp(Math.floor(384 / rows.length), 6, 26)];
  const bottom = tall * rows.length;
  let [measure, wide] = [measures[0], 0];
  const [canvas, marker, key] = [el("canvas"), el("div", { class: "marker", hidden: "" }), el("p", { class: "legend" })];
  const plot = el("div", { class: "plot" }, canvas, marker);
  const { buttons } = choices(measures.map((each) => capital(each.name)), (index) => ((measure = measures[index]), redraw()));
  host.append(el("div", { class: "controls" }, buttons), plot, key);

  const redraw = whenSized(plot, (width) => {
    const context = sizedContext(canvas, width, bottom + MARGIN.bottom);
    const [stops, [low, high]] = [themed("heat").split(" "), measure.scale];
    wide = Math.min((width - left - MARGIN.right) / columns.length, 240);
    const edge = (column) => Math.round(left + column * wide);
    const gap = wide > 14 && tall > 10 ? 1 : 0;
    measure.ms.forEach((ms, cell) => {
      if (ms === null) return;
      const [row, column, share] = [Math.floor(cell / columns.length), cell % columns.length, (ms - low) / (high - low || 1)];
      context.fillStyle = rampColour(stops, share);
      context.fillRect(edge(column), row * tall, edge(column + 1) - edge(column) - gap, tall - gap);
      if (wide < 70 || tall < 18) return;
      Object.assign(context, { fillStyle: themed(share > 0.55 ? "card" : "ink"), textAlign: "center" });
      context.fillText(write(ms, "time"), edge(column + 0.5), (row + 0.5) * tall);
    });
    Object.assign(context, { fillStyle: themed("muted"), textAlign: "right" });
    const every = 2 ** Math.ceil(Math.log2(Math.ceil(20 / tall)));
    const tick = (text, row) => context.fillText(text, left - 8, Math.max((row + 0.5) * tall, 6));
    // The ranks that findings name get a label of their own, and others make room for it.
    const marked = [];
    const isFree = (row) => marked.every(([, other]) => Math.abs(other - row) * tall >= 13);
    for (const rank of named) {
      const row = rows.findIndex(([first, last]) => first <= rank && rank <= last);
      if (row >= 0 && isFree(row)) marked.push([rank, row]);
    }
    rows.forEach(([first], row) => row % every === 0 && isFree(row) && tick(first, row));
    context.save();
    Object.assign(context, { fillStyle: themed("alert"), font: `700 ${context.font}` });
    for (const [rank, row] of marked) tick(rank, row);
    context.restore();
    context.textAlign = "center";
    const stride = tickStep(70 / wide, 1, 1);
    columns.forEach(([first], column) => column % stride || context.fillText(first, edge(column + 0.5), bottom + 14));
    context.fillText("Step", edge(columns.length / 2), bottom + 33);
    context.rotate(-Math.PI / 2);
    context.fillText("Rank", -Math.max(bottom / 2, 18), 8);
    const ramp = el("i", { class: "ramp", style: { background: `linear-gradient(90deg, ${stops})` } });
    key.replaceChildren(el("span", {}, `${capital(measure.name)}: ${write(low, "time")}`, ramp, `${write(high, "time")} or more`));
  });

  const within = (row, column) => [clamp(row, 0, rows.length - 1), clamp(column, 0, columns.length - 1)];
  explorable(plot, {
    at: (x, y) => (x < left || x > left + wide * columns.length || y > bottom ? null : within(Math.floor(y / tall), Math.floor((x - left) / wide))),
    move: (cell, across, down) => (cell ? within(cell[0] + down, cell[1] + across) : [0, 0]),
    show(cell) {
      marker.hidden = cell === null;
      if (cell === null) return;
      const [row, column] = cell;
      const [x, y, index] = [left + column * wide, row * tall, row * columns.length + column];
      Object.assign(marker.style, { left: `${x}px`, top: `${y}px`, width: `${wide}px`, height: `${tall}px` });
      const whose = (each) => (each.owners && each.ms[index] !== null ? ` on rank ${each.owners[index]}` : "");
      const values = measures.map((each) => [each.name, write(each.ms[index], "time") + whose(each)]);
      return [x + wide, y, `${capital(spanText("rank", rows[row]))}, ${spanText("step", columns[column])}`, values];
    },
  });
};
