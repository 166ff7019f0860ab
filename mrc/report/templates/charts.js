for (const figure of document.querySelectorAll("figure")) {
  const readings = JSON.parse(figure.querySelector("script").textContent);
  const chart = figure.querySelector(".chart");
  const svg = chart.firstElementChild;
  const switches = [...figure.querySelectorAll(".legend button")];
  const rings = svg.appendChild(document.createElementNS(svg.namespaceURI, "g"));
  const isOn = ([series]) => series === null || switches[series].ariaPressed === "true";
  let current = -1;

  function show(position) {
    current = position;
    const [common, all] = readings[position] ?? ["", []];
    const marks = all.filter(isOn);
    const texts = marks.map(([series, , , value]) => `${switches[series]?.textContent ?? ""} ${value}`.trim());
    const values = [...new Set(texts)].join(", ");
    figure.querySelector("output").textContent = common && values ? `${common}: ${values}` : values;
    rings.innerHTML = common ? marks.map(([, x, y]) => `<circle class="ring" cx="${x}" cy="${y}" r="5"/>`).join("") : "";
  }

  function point(event) {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distances = readings.map(([, marks]) =>
      Math.min(...marks.filter(isOn).map(([, x, y]) => Math.hypot(x - at.x, y - at.y))),
    );
    show(distances.indexOf(Math.min(...distances)));
  }

  chart.addEventListener("pointermove", point);
  chart.addEventListener("pointerdown", point);
  chart.addEventListener("keydown", (event) => {
    const shown = [...readings.keys()].filter((position) => readings[position][1].some(isOn));
    const next = shown.find((position) => position > current) ?? shown.at(-1);
    const previous = shown.findLast((position) => position < current) ?? shown[0];
    const keys = { ArrowRight: next, ArrowDown: next, ArrowLeft: previous, ArrowUp: previous };
    const chosen = { ...keys, Home: shown[0], End: shown.at(-1) }[event.key];
    if (chosen === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    show(chosen);
  });
  switches.forEach((button, series) =>
    button.addEventListener("click", () => {
      const wasOn = isOn([series]);
      button.ariaPressed = String(!wasOn);
      for (const part of svg.querySelectorAll(`[data-series="${series}"]`)) part.classList.toggle("off", wasOn);
      show(current);
    }),
  );
}
