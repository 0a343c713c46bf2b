function showScope(isLive) {
  const [shown, all] = [data.episodes.length, data.trends.episodes];
  const sample = ` The list and the audit cover ${isLive ? "the newest" : "a random sample of"} ${shown.toLocaleString("en")}; the charts cover all.`;
  const ids = " No tokenizer was given, so tokens appear as ids.";
  byId("scope").textContent = `${counted(all, "episode")}.${shown < all ? sample : ""}${data.hasText ? "" : ids}`;
}

let arrivals = 0;

// Number episodes as they first reach the page. Row numbers would put all of one store before the next.
function numberArrivals(episodes) {
  const known = new Map(data?.episodes.map(({ id, arrival }) => [id, arrival]));
  for (const episode of [...episodes].sort((a, b) => b.age - a.age)) episode.arrival = known.get(episode.id) ?? arrivals++;
}

// Show all but the list and the group. Turns get their own pieces, so a group on view outlives its data.
function show(given, isLive) {
  numberArrivals(given.episodes);
  data = given;
  const pieces = data.pieces.map(([text, ids, image]) => ({ text, ids, image, thumbnail: data.images[image] }));
  for (const turn of data.episodes.flatMap((episode) => episode.rows).flatMap((row) => row.turns)) {
    turn.pieces = turn.pieces.map((piece) => pieces[piece]);
  }
  showScope(isLive);
  showCharts();
  flagRows();
  keepingFolds(byId("audit"), showAudit);
  scaleColours();
  addFinishes();
}

setUpColours();
byId("filters").oninput = () => data && showList();
const embedded = JSON.parse(byId("data").textContent);
if (embedded) {
  show(embedded, false);
  showList();
} else follow();
