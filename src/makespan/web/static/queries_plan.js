// A query's plan as a graph, with the result at the top.
import { bytes, count, seconds } from "./format.js";
import { html, useEffect, useMemo, useRef } from "./ui.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y] = [216, 58, 16, 18];
const MOST_CHARACTERS = 30;
export const EXCHANGES = new Set(["Shuffle", "AllGather", "Gather", "Forward"]);

export const sizeOf = (node) => (node.bytes_out == null ? null : (node.bytes_estimated ? "~" : "") + bytes(node.bytes_out));

// A node sits below all that read it, in the column of the first. Loops keep deep plans off the stack.
function layOut({ nodes, roots }) {
  const places = new Map(nodes.map((node) => [node.node, { node, row: 0, column: null, readers: 0 }]));
  for (const node of nodes) for (const child of node.children) places.get(child).readers++;
  const pending = [...roots].reverse();
  let columns = 0;
  let last = null;
  while (pending.length) {
    const place = places.get(pending.pop());
    place.column = last?.node.children.includes(place.node.node) ? last.column : columns++;
    last = place;
    for (const child of [...place.node.children].reverse()) {
      const below = places.get(child);
      below.row = Math.max(below.row, place.row + 1);
      if (--below.readers === 0) pending.push(child);
    }
  }
  const placed = [...places.values()].filter((place) => place.column != null);
  for (const place of placed) {
    place.x = 2 + place.column * (WIDTH + GAP_X);
    place.y = 2 + place.row * (HEIGHT + GAP_Y);
  }
  const rows = placed.reduce((most, place) => Math.max(most, place.row + 1), 0);
  return { places, placed, width: columns * (WIDTH + GAP_X), height: rows * (HEIGHT + GAP_Y) };
}

export function PlanGraph({ query, chosen, choose }) {
  const { places, placed, width, height } = useMemo(() => layOut(query), [query]);
  const frame = useRef();
  useEffect(() => {
    frame.current.querySelector(".chosen")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }, [chosen]);
  const busy = query.nodes.reduce((sum, node) => sum + (node.busy_s ?? 0), 0);
  const flagged = new Set(query.findings.map((finding) => finding.node));
  const link = (reader, source) => {
    const [x, y, top] = [source.x + WIDTH / 2, reader.y + HEIGHT, reader.y + HEIGHT + GAP_Y / 2];
    return html`<path d=${`M${reader.x + WIDTH / 2} ${y}V${top}H${x}V${source.y}`} />`;
  };
  const box = ({ node, x, y }) => {
    const marks = [
      EXCHANGES.has(node.type) && "exchange",
      (flagged.has(node.node) || node.gathered) && "flagged",
      node.node === chosen && "chosen",
    ];
    const size = node.io_bytes ? `${bytes(node.io_bytes)} I/O` : sizeOf(node);
    const rows = node.rows_out == null ? null : `${count(node.rows_out)} rows`;
    const detail = node.detail.length > MOST_CHARACTERS ? `…${node.detail.slice(1 - MOST_CHARACTERS)}` : node.detail;
    return html`<g class=${["plan-node", ...marks].filter(Boolean).join(" ")} transform=${`translate(${x} ${y})`}
      role="button" tabindex="0" onClick=${() => choose(node.node)}
      onKeyDown=${(event) => event.key === "Enter" && choose(node.node)}>
      <title>${node.type} ${node.detail}</title>
      <rect width=${WIDTH} height=${HEIGHT} rx="5" />
      <rect class="share" x="2" y=${HEIGHT - 5} height="3" width=${busy && ((WIDTH - 4) * (node.busy_s ?? 0)) / busy} />
      <text x="8" y="16" class="type">${node.type}</text>
      <text x=${WIDTH - 8} y="16" text-anchor="end">${seconds(node.busy_s)}</text>
      <text x="8" y="32" class="detail">${detail}</text>
      <text x="8" y="48">${[rows, size].filter(Boolean).join(" · ")}</text>
    </g>`;
  };
  const links = placed.flatMap((place) =>
    place.node.children.map((child) => places.get(child).column != null && link(place, places.get(child))));
  return html`<div class="graph" ref=${frame}>
    <svg width=${width} height=${height} aria-label="The query's plan">${links}${placed.map(box)}</svg>
  </div>`;
}
