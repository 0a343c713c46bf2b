// The list of episodes, with its search, filters and order.

const PAGE = 100;
const ORDERS = {
  oldest: () => 0,
  newest: (episode) => -episode.arrival,
  best: (episode) => -(episode.reward ?? -Number.MAX_VALUE),
  worst: (episode) => episode.reward ?? Number.MAX_VALUE,
  longest: (episode) => -episode.sampled,
};

let chosen = null;

const query = () => byId("search").value.trim().toLowerCase();
const isFlagged = (episode) => episode.rows.some((row) => row.flags.length);

function searchText(episode) {
  const rowText = (row) => row.turns.map(turnText).join("");
  return (episode.searchText ??= [episode.info, ...episode.rows.map(rowText)].join("\n").toLowerCase());
}

function within(value, name) {
  const [low, high] = [byId(`min-${name}`).value, byId(`max-${name}`).value];
  if (value === null) return low === "" && high === "";
  // Rewards are float32, in which 0.1 is not the 0.1 that was typed.
  const [own, least, most] = [value, low || -Infinity, high || Infinity].map(name === "reward" ? Math.fround : Number);
  return least <= own && own <= most;
}

function matching() {
  const [text, finish, key] = [query(), byId("finish").value, ORDERS[byId("sort").value]];
  return data.episodes
    .filter((episode) => within(episode.reward, "reward") && within(episode.version, "version"))
    .filter((episode) => (!finish || episode.finish === finish) && (!byId("flagged").checked || isFlagged(episode)))
    .filter((episode) => !text || searchText(episode).includes(text))
    .sort((a, b) => key(a) - key(b));
}

// The start of the episode's last reply.
function preview(episode) {
  const row = episode.rows.at(-1);
  const turn = row.turns.findLast((turn) => isSampled(row, turn)) ?? row.turns.at(-1);
  const start = row.runs.find((run) => overlaps(turn, run))?.[0] ?? turn.start;
  let position = turn.start;
  const pieces = turn.pieces.filter((piece) => (position += piece.ids.length) > start);
  return turnText({ pieces: pieces.slice(0, 40) });
}

function listItem(episode) {
  const mark = isFlagged(episode) ? "⚠ " : "";
  const item = element(
    "button",
    { "aria-current": episode === chosen, onclick: () => (choose(episode), reveal()) },
    element("div", {}, element("b", {}, `${mark}${episode.rows[0].number}`), ` ${describeReward(episode)} · ${describeReply(episode)}`),
    element("div", { class: "soft" }, preview(episode)),
  );
  item.episode = episode;
  return item;
}

function appendItems(episodes, count = PAGE) {
  byId("list").append(...episodes.slice(0, count).map(listItem));
  if (episodes.length <= count) return;
  const more = element("button", { id: "more" }, `Show more (${number(episodes.length - count)} left)`);
  more.onclick = () => (more.remove(), appendItems(episodes.slice(count)));
  byId("list").append(more);
}

function choose(episode, row = null, span = [0, 0]) {
  chosen = episode;
  for (const item of byId("list").children) item.setAttribute("aria-current", item.episode === episode);
  showGroup({ episode, row, span, query: query() });
}

function reveal() {
  const target = document.querySelector(".target");
  if (target) target.scrollIntoView({ block: "center" });
  else document.querySelector(".reply.chosen h3").scrollIntoView({ block: "nearest" });
}

function fillList(episodes, count) {
  byId("matches").textContent = `${number(episodes.length)} of ${counted(data.episodes.length, "episode")}`;
  byId("list").replaceChildren();
  appendItems(episodes, count);
}

function showList() {
  const episodes = matching();
  fillList(episodes);
  if (episodes.length) choose(episodes[0]);
}

function addFinishes() {
  const known = new Set([...byId("finish").options].map((option) => option.value));
  for (const finish of new Set(data.episodes.map((episode) => episode.finish))) {
    if (!known.has(finish)) byId("finish").append(new Option(finish));
  }
}
