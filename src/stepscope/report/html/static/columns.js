// Stacked columns, by step or by rank.

DRAW.columns = (host, data) => {
  const { noun, spans, stacks, longest, owners, bands = [], rules = [], pins = [] } = data;
  const totals = spans.map((_, index) =>
    stacks.every((each) => each.values[index] === null) ? null : stacks.reduce((sum, each) => sum + each.values[index], 0),
  );
  const top = data.top || Math.max(...totals) || 1;
  const hollow = (index) => totals[index] === null && longest?.[index];
  const spiked = (index) => totals[index] !== null && longest?.[index] > 1.15 * totals[index];
  // A log covers every step. Traced steps and ranks may be far apart, and stand side by side.
  const edges = longest ? spans.map(([first, last]) => [first - 0.5, last + 0.5]) : spans.map((_, i) => [i - 0.5, i + 0.5]);
  const across = linearAxis(edges[0][0], edges.at(-1)[1], capital(noun), { least: 1 });
  if (!longest) across.ticks = (count) => ticks(0, spans.length - 1, 1.6 * count, { least: 1 }).map(([i]) => [i, `${spans[i][0]}`]);

  const plot = el("div", { class: "plot" });
  const keys = stacks.filter((each) => each.values.some(Boolean)).map((each) => [each.colour, each.name]);
  if (spans.some((_, index) => hollow(index))) keys.push(["hollow", "first step, or slowed by the profiler"]);
  if (spans.some((_, index) => spiked(index))) keys.push(["line ink", "longest step of any rank"]);
  if (bands.length) keys.push(["band", "captured"]);
  host.append(plot, legend(keys));

  let f, cursor;
  whenSized(plot, (width) => {
    f = frame(plot, width, 270, across, amountAxis(top, "ms", "Time"));
    const y = (ms) => Math.max(f.y(ms), f.top);
    const stripes = `${host.closest(".panel").id}-stripes`;
    const tile = { id: stripes, width: 6, height: 6, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" };
    f.add("pattern", tile, svg("path", { class: "stripe", d: "M3 0v6" }));
    let labelled = -Infinity;
    for (const [first, last] of bands) {
      const x = f.x(first - 0.5);
      f.add("rect", { class: "band", x, width: Math.max(f.x(last + 0.5) - x, 3), y: 2, height: f.bottom - 2 });
      if (x > labelled + 110 && !rules.some(([at]) => Math.abs(f.x(at) - x) < 120)) f.label((labelled = x), 15, "captured", false);
    }
    edges.forEach(([from, to], index) => {
      const room = f.x(to) - f.x(from);
      const width = room < 5 ? room + 0.3 : Math.min(room * 0.82, 90);
      const x = f.x(from) + (room - width) / 2;
      let below = 0;
      for (const { colour, values } of stacks.filter((each) => each.values[index])) {
        const above = below + values[index];
        const box = { x, width, y: y(above), height: y(below) - y(above) };
        f.add("rect", { class: `solid ${colour}`, ...box });
        if (colour.includes("hatched")) f.add("rect", { fill: `url(#${stripes})`, ...box });
        below = above;
      }
      if (hollow(index)) f.add("rect", { class: "hollow", x, width, y: y(longest[index]), height: f.bottom - y(longest[index]) });
      if (longest && f.y(longest[index]) < f.top) f.add("path", { class: "solid ink", d: `M${x + width / 2} ${f.top - 6}l4 6h-8z` });
      else if (spiked(index)) f.add("path", { class: "line ink", d: `M${x} ${y(longest[index])}h${width}` });
    });
    for (const [at, text] of rules) {
      f.add("line", { class: "rule", x1: f.x(at - 0.5), x2: f.x(at - 0.5), y1: 2, y2: f.bottom });
      f.label(f.x(at - 0.5), 15, text);
    }
    let pinned = -Infinity;
    for (const [index, text] of pins) {
      const [x, level] = [f.x(index), y(totals[index]) - 3];
      f.add("path", { class: "solid ink", d: `M${x} ${level}l4 -7h-8z` });
      if (x > pinned + 70) f.label((pinned = x), level - 2, text);
    }
    cursor = f.add("rect", { class: "cursor", y: f.top, height: f.bottom - f.top, width: 0 });
  });

  explorable(plot, {
    at: (x) => nearest(spans.length, (index) => Math.abs(f.x((edges[index][0] + edges[index][1]) / 2) - x)),
    move: along(spans.length),
    show(index) {
      if (index === null) return cursor.setAttribute("width", 0);
      const [from, to] = edges[index].map(f.x);
      filled(cursor, { x: from, width: to - from }, []);
      const known = stacks.filter((each) => each.values[index] !== null);
      const rows = known.map((each) => [each.name, write(each.values[index], "time"), each.colour]).reverse();
      if (known.length) rows.push(["in all", write(totals[index], "time")]);
      if (longest?.[index]) rows.push(["longest", write(longest[index], "time")]);
      const title = capital(spanText(noun, spans[index]));
      return [to, f.top, owners ? `Rank ${owners[index]}, of ${spanText(noun, spans[index])}` : title, rows];
    },
  });
};
