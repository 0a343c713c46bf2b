function showScope() {
  const [shown, all] = [data.episodes.length, data.trends.episodes];
  const sample = ` The list and the audit cover a random sample of ${shown.toLocaleString("en")}; the charts cover all.`;
  const ids = " No tokenizer was given, so tokens appear as ids.";
  byId("scope").textContent = `${counted(all, "episode")}.${shown < all ? sample : ""}${data.hasText ? "" : ids}`;
}

showScope();
showCharts();
flagRows();
showAudit();
setUpColours();
setUpList();
