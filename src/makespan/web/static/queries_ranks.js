// When each rank worked on each node of a query.
import { bytes, seconds } from "./format.js";
import { EXCHANGES } from "./queries_plan.js";
import { html } from "./ui.js";

const LANE_PX = 18;

// Spans that overlap go in lanes of their own, the longest on top.
function inLanes(spans) {
  const ends = [];
  const ordered = [...spans].sort((a, b) => a.start_s - b.start_s || b.finish_s - a.finish_s);
  const placed = ordered.map((span) => {
    const free = ends.findIndex((end) => end <= span.start_s);
    const lane = free < 0 ? ends.length : free;
    ends[lane] = span.finish_s;
    return { ...span, lane };
  });
  return { placed, lanes: Math.max(ends.length, 1) };
}

export function RankTimeline({ query, chosen, choose }) {
  if (!query.duration_s || !query.ranks.length) return html`<p class="muted">No times were recorded.</p>`;
  const nodes = new Map(query.nodes.map((node) => [node.node, node]));
  const share = (time) => `${Math.min(Math.max((100 * time) / query.duration_s, 0), 100)}%`;
  const bar = (span) => {
    const node = nodes.get(span.node);
    const name = node.type === "Stage" && node.stage != null ? `Stage ${node.stage}` : node.type;
    const length = span.finish_s - span.start_s;
    const series = EXCHANGES.has(node.type) ? 1 : ["Stage", "Sink"].includes(node.type) ? 0 : 2;
    return html`<button class=${span.sampled ? "sampled" : null} aria-pressed=${span.node === chosen}
      title=${`${name}: ${seconds(length)}${span.sampled ? " (sampled)" : ""}`} onClick=${() => choose(span.node)}
      style=${{ left: share(span.start_s), width: share(length), top: `${span.lane * LANE_PX}px`,
        "--colour": `var(--series-${series})` }}>${name}</button>`;
  };
  const row = (rank) => {
    const { placed, lanes } = inLanes(rank.spans);
    const moved = rank.sent_bytes != null && `sent ${bytes(rank.sent_bytes)}, got ${bytes(rank.received_bytes)}`;
    return html`<div><strong>Rank ${rank.rank}</strong> <span class="muted">busy ${seconds(rank.busy_s)}</span>
        <div class="muted">${moved}</div></div>
      <div class="rank-lanes" style=${{ minHeight: `${lanes * LANE_PX}px` }}>${placed.map(bar)}</div>`;
  };
  const sampled = query.ranks.some((rank) => rank.spans.some((span) => span.sampled));
  return html`<div class="query-ranks">
    ${query.ranks.map(row)}
    <span class="muted">${sampled && "Dashed spans are sampled."}</span>
    <div class="axis muted">${[0, 0.25, 0.5, 0.75, 1].map((part) => html`<span>${seconds(part * query.duration_s)}</span>`)}</div>
  </div>`;
}
