// A run's Polars queries: the list, and for the chosen one its findings, plan and ranks.
import { runPath, useApi } from "./api.js";
import { bytes, count, seconds } from "./format.js";
import { PlanGraph, sizeOf } from "./queries_plan.js";
import { RankTimeline } from "./queries_ranks.js";
import { runHref, setParams, useRoute } from "./route.js";
import { Card, Empty, Facts, Finding, html, Loaded, Table } from "./ui.js";

export function QueriesPage({ run }) {
  const { params } = useRoute();
  const listed = useApi(runPath(run.id, "queries"), {}, { version: run.version });
  return html`<${Loaded} state=${listed}>${(queries) => {
    if (!queries.length) {
      return html`<${Empty} title="No queries">
        <code>makespan run</code> records a program's lazy Polars queries, and <code>makespan import</code> reads the
        logs of cudf-polars.
      <//>`;
    }
    const chosen = params.query ?? queries[0].query;
    return html`<div class="stack">
      ${queries[0].queries_in_run > 1 && html`<${QueryList} queries=${queries} chosen=${chosen} />`}
      <${Query} key=${chosen} run=${run} id=${chosen} chosenNode=${params.node} />
    </div>`;
  }}<//>`;
}

function QueryList({ queries, chosen }) {
  const total = queries[0].queries_in_run;
  const name = (row) => html`<button aria-pressed=${row.query === chosen}
    onClick=${() => setParams({ query: row.query, node: null })}>${row.name ?? row.query}</button>`;
  const columns = [
    { key: "name", label: "Query", render: name },
    { key: "engine", label: "Engine" },
    { key: "duration_s", label: "Time", numeric: true, render: (row) => seconds(row.duration_s) },
    { key: "result_rows", label: "Rows", numeric: true },
    { label: "Remarks", render: (row) => row.error ?? row.note ?? "" },
  ];
  const title = total > queries.length ? `The ${count(queries.length)} longest of ${count(total)} queries` : "Queries";
  return html`<${Card} title=${title}>
    <div class="query-list"><${Table} columns=${columns} rows=${queries} sort="-duration_s" /></div>
  <//>`;
}

function Query({ run, id, chosenNode }) {
  const state = useApi(runPath(run.id, `queries/${encodeURIComponent(id)}`), {}, { version: run.version });
  return html`<${Loaded} state=${state}>${(query) => {
    const choose = (node) => setParams({ query: id, node });
    const node = query.nodes.find((candidate) => candidate.node === chosenNode);
    const task = query.task && html`<a href=${runHref(run.id, "timeline", { task: query.task })}>${query.task}</a>`;
    return html`
      <${Card} title=${query.name ?? query.query}>
        <${Facts} items=${[
          ["Engine", query.engine],
          ["Time", seconds(query.duration_s)],
          ["Rows", query.result_rows == null ? null : count(query.result_rows)],
          ["Spent on tracing", query.overhead_s == null ? null : seconds(query.overhead_s)],
          ["In task", task],
          ["Error", query.error],
          ["Note", query.note],
          ...query.gathered.map((reason) => ["Gathered on one rank", reason]),
        ]} />
        ${query.findings.map((finding) => html`<${Finding} finding=${finding}>
          <button onClick=${() => choose(finding.node)}>Show in the plan</button>
        <//>`)}
      <//>
      <${Card} title="Ranks"><${RankTimeline} query=${query} chosen=${chosenNode} choose=${choose} /><//>
      ${query.nodes.length > 0 && html`<${Card} title="Plan">
        <div class="query-plan">
          <${PlanGraph} query=${query} chosen=${chosenNode} choose=${choose} />
          <aside>${node ? html`<${NodeFacts} node=${node} />` : html`<p class="muted">
            Rows flow upwards. A node's bar is its share of the busy time, and ~ marks an estimate. Choose a node for
            its details.</p>`}</aside>
        </div>
      <//>`}`;
  }}<//>`;
}

function NodeFacts({ node }) {
  const known = (value, format) => (value == null ? null : format(value));
  const shares = node.rows_by_rank.map(({ rank, rows }) => `${rank}: ${count(rows)}`);
  return html`<h3>${node.type}</h3>
    <${Facts} items=${[
      ["Busy", known(node.busy_s, seconds)],
      ["Rows in", known(node.rows_in, count)],
      ["Rows out", known(node.rows_out, count)],
      ["Chunks", known(node.chunks, count)],
      ["Size", sizeOf(node)],
      ["I/O", known(node.io_bytes, bytes)],
      ["Sent", known(node.sent_bytes, bytes)],
      ["Received", known(node.received_bytes, bytes)],
      ["Rows by rank", shares.length > 1 ? shares.join("; ") : null],
      ["Strategy", node.decision],
      ...Object.entries(node.properties),
      ["Gathered because", node.gathered],
    ]} />`;
}
