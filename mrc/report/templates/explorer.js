// The fields hold the state. A slider only writes to its field, and follows what is typed there.
for (const explorer of document.querySelectorAll(".explorer")) {
  const data = JSON.parse(explorer.querySelector("script").textContent);
  const form = explorer.querySelector("form");
  const fields = form.elements;
  const listPrices = { gpu: data.usd_per_gpu_hour, tier: data.usd_per_gb_month };
  const stops = () => data.policies[fields.policy.selectedIndex].stops;
  const say = (part, text) => explorer.querySelectorAll(`.${part}`).forEach((element) => (element.textContent = text));
  const tidy = (number) => Number(number.toPrecision(5));
  // The report's own price is shown rounded, and counts in full.
  const price = (name) =>
    fields[name].valueAsNumber === tidy(listPrices[name]) ? listPrices[name] : fields[name].valueAsNumber;

  // As `usd` in formats.py.
  function usd(amount) {
    if (amount < 5e-7) return "$0.00";
    const digits = amount >= 999.995 ? 0 : Math.max(2, 2 - Number(amount.toExponential(2).split("e")[1]));
    return "$" + amount.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  }

  function cost(point) {
    return (point.gpu_hours * price("gpu") + point.gb_months * price("tier") + point.other_usd) / data.million_tokens;
  }

  const cheapest = () => [data.no_cache, ...data.table].reduce((best, row) => (cost(row) < cost(best) ? row : best));

  // The point of the typed size, the stop at or above it, and what to say of it. Without a point, why there is none.
  function typedSize() {
    const [all, text] = [stops(), fields.size.value.trim()];
    const [, digits, unit] = /^(\d{1,3}(?:,\d{3})+(?:\.\d*)?|\d*\.?\d+)\s*([a-z]+)$/i.exec(text) ?? [];
    const named = all.find((stop) => stop.size.replace(" ", "").toLowerCase() === text.replace(" ", "").toLowerCase());
    const typed = digits?.replaceAll(",", "") * data.units[unit?.toLowerCase()];
    const bytes = named?.capacity_bytes ?? Math.floor(typed / data.block_bytes) * data.block_bytes;
    if (Number.isNaN(bytes)) return { remark: "Type a size with its unit, such as 512 GiB or 1.5 TB." };
    const position = named ? all.indexOf(named) : all.findIndex((stop) => stop.capacity_bytes >= bytes);
    const [low, high] = [all[position - 1], all[position]];
    if (high?.capacity_bytes === bytes) return { point: high, position, remark: "" };
    if (!low) return { remark: `Under ${fields.policy.value}, sizes go from ${all[0].size} to ${all.at(-1).size}.` };
    const share = (bytes - low.capacity_bytes) / (high.capacity_bytes - low.capacity_bytes);
    const between = (key) => [key, low[key] + share * (high[key] - low[key])];
    const point = Object.fromEntries(["hit_ratio", "gpu_hours", "gb_months", "other_usd"].map(between));
    return { point, position, remark: `Interpolated between ${low.size} and ${high.size}.` };
  }

  function update() {
    const { point, position, remark } = typedSize();
    fields.size.ariaInvalid = String(!point);
    fields.size_slider.max = stops().length - 1;
    fields.size_slider.value = position ?? fields.size_slider.value;
    fields.size_slider.ariaValueText = fields.size.value;
    let hasPrices = true;
    for (const [name, listPrice] of Object.entries(listPrices)) {
      const [isPrice, slider] = [price(name) >= 0, fields[`${name}_slider`]];
      fields[name].ariaInvalid = String(!isPrice);
      hasPrices &&= isPrice;
      slider.disabled = !listPrice;
      if (isPrice) [slider.value, slider.ariaValueText] = [(100 * price(name)) / listPrice, usd(price(name))];
    }
    const best = hasPrices ? cheapest() : null;
    say("remark", hasPrices ? remark : "Type each price as a number, from 0 up.");
    say("hit-ratio", point ? `${(100 * point.hit_ratio).toFixed(1)}%` : "-");
    say("cost", point && hasPrices ? usd(cost(point)) : "-");
    say("cheapest", !best ? "-" : best.policy ? best.size : "no cache");
    say("cheapest-note", !best ? "" : `${best.policy ? `under ${best.policy}, ` : ""}at ${usd(cost(best))}`);
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    const name = target.name.replace("_slider", "");
    if (target === fields.size_slider) fields.size.value = stops()[target.value].size;
    else if (target.type === "range") fields[name].value = tidy((listPrices[name] * target.value) / 100);
    update();
  });
  addEventListener("pageshow", update);

  for (const [name, listPrice] of Object.entries(listPrices)) fields[name].value = tidy(listPrice);
  const start = cheapest().policy ? cheapest() : data.table[0];
  fields.policy.selectedIndex = Math.max(0, data.policies.findIndex(({ name }) => name === start?.policy));
  fields.size.value = start?.size ?? data.start ?? stops()[stops().length >> 1].size;
  update();
}
