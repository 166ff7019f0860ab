(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("explorer-data").textContent);
  const usd = (amount) => "$" + (amount >= 1 ? amount.toFixed(2) : amount.toPrecision(3));

  function update() {
    const gpuPrice = (data.usd_per_gpu_hour * byId("gpu-input").value) / 100;
    const tierPrice = (data.usd_per_gb_month * byId("tier-input").value) / 100;
    const costs = data.points.map(
      (point) => (point.gpu_hours * gpuPrice + point.gb_months * tierPrice + point.other_usd) / data.million_tokens,
    );
    const chosen = Number(byId("size-input").value);
    const cheapest = costs.indexOf(Math.min(...costs));
    byId("size").textContent = data.points[chosen].size;
    byId("gpu-price").textContent = usd(gpuPrice);
    byId("tier-price").textContent = usd(tierPrice);
    byId("hit-ratio").textContent = (100 * data.points[chosen].hit_ratio).toFixed(1) + "%";
    byId("cost").textContent = usd(costs[chosen]);
    byId("cheapest").textContent = data.points[cheapest].size;
    return cheapest;
  }

  byId("size-input").value = update();
  update();
  byId("explorer").addEventListener("input", update);
})();
