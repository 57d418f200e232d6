// Speed against arithmetic intensity, under the device's two limits.

DRAW.roofline = (host, { points, roofs, gb_per_s }) => {
  const slope = gb_per_s && roofs.length ? gb_per_s / 1000 : null;
  const xs = [...points.map((point) => point.flops_per_byte), ...(slope ? roofs.map(([, peak]) => peak / slope) : [])];
  const ys = [...points.map((point) => point.tflops_per_s), ...roofs.map(([, peak]) => peak)];
  const across = logAxis(Math.min(...xs), Math.max(...xs), "Arithmetic intensity (FLOP/byte)");
  const up = logAxis(Math.min(...ys), Math.max(...ys), "Speed (TFLOP/s)");
  const radius = (point) => Math.max(3, 20 * Math.sqrt(point.time_ms / points[0].time_ms));
  const plot = el("div", { class: "plot" });
  host.append(plot);

  let f, cursor;
  const centre = (point) => [f.x(point.flops_per_byte), f.y(point.tflops_per_s)];
  whenSized(plot, (width) => {
    f = frame(plot, width, 340, across, up);
    for (const [cx, cy, r] of points.map((point) => [...centre(point), radius(point)])) {
      f.add("circle", { class: "dot compute", cx, cy, r });
    }
    const first = slope ? Math.max(across.low, up.low / slope) : across.low;
    let level = -Infinity;
    for (const [dtypes, peak] of [...roofs].sort((a, b) => b[1] - a[1])) {
      const rise = slope ? `M${f.x(first)} ${f.y(first * slope)}L${f.x(peak / slope)} ${f.y(peak)}` : `M${f.left} ${f.y(peak)}`;
      f.add("path", { class: "line ink", d: `${rise}H${f.right}` });
      level = Math.max(f.y(peak) - 6, level + 15);
      f.label(f.right, level, `${dtypes}: ${figure(peak)} TFLOP/s`);
    }
    if (slope) f.label(f.x(first) + 14, Math.min(f.y(first * slope) + 12, f.bottom - 6), `memory: ${figure(gb_per_s)} GB/s`);
    cursor = f.add("circle", { class: "cursor", r: 0 });
  });

  explorable(plot, {
    at(x, y) {
      const distance = (index) => Math.hypot(centre(points[index])[0] - x, centre(points[index])[1] - y);
      const index = nearest(points.length, distance);
      return distance(index) < 30 ? index : null;
    },
    move: along(points.length),
    show(index) {
      if (index === null) return cursor.setAttribute("r", 0);
      const point = points[index];
      const [cx, cy] = centre(point);
      filled(cursor, { cx, cy, r: radius(point) + 3 }, []);
      const rows = [
        ["shapes", `${point.shapes} ${point.dtype}`],
        ["time", `${write(point.time_ms, "time")} in ${write(point.calls, "count")} calls`],
        ["speed", `${figure(point.tflops_per_s)} TFLOP/s at ${figure(point.flops_per_byte)} FLOP/byte`],
        ["of its roof", write(point.share_of_roof, "percent")],
      ];
      return [cx, cy, point.name, rows];
    },
  });
};
