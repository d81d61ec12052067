// The timeline's page. All of its state is in the URL.

import { isReport, runPath, useApi } from "../api.js";
import { count, plural, seconds } from "../format.js";
import { useProfileMarks } from "../profiling.js";
import { currentRoute, numberParam, setParams, useRoute } from "../route.js";
import {
  Empty,
  ErrorBox,
  html,
  Loaded,
  useEffect,
  useKeys,
  useLayoutEffect,
  useMemo,
  useRef,
  useState,
} from "../ui.js";
import { Pane } from "./pane.js";
import { TaskDetails, TaskList } from "./task.js";
import { Legend, NO_FILTER, toggleCritical, toggleWhatIf, Toolbar } from "./toolbar.js";
import { Viewport } from "./viewport.js";
import { scenarioOf, WhatIfControls, WhatIfDetails } from "./whatif.js";
import { searchReport } from "./window.js";

const LIVE_REFRESH_MS = 200;
const URL_DELAY_MS = 150;
// With more nodes than this, they start closed.
const OPEN_GROUPS = 40;
const SCROLL_PX = 60;

/** Write to the URL once the user pauses: browsers limit how often it may change. */
function useDelayedParams() {
  const pending = useRef({ changes: {} }).current;
  useEffect(() => () => clearTimeout(pending.timer), []);
  return (changes) => {
    Object.assign(pending.changes, changes);
    clearTimeout(pending.timer);
    pending.timer = setTimeout(() => {
      const due = pending.changes;
      pending.changes = {};
      if (currentRoute().path[2] === "timeline") setParams(due);
    }, URL_DELAY_MS);
  };
}

function useViewport(params, durationS, setLater) {
  const view = useMemo(() => new Viewport(), []);
  const inUrl = () => {
    const digits = Math.min(12, Math.max(0, 4 - Math.floor(Math.log10(view.span))));
    return view.whole
      ? { from: null, to: null }
      : { from: view.from.toFixed(digits), to: view.to.toFixed(digits) };
  };
  useLayoutEffect(() => view.setDuration(durationS), [durationS]);
  useLayoutEffect(() => {
    const [from, to] = [numberParam(params.from), numberParam(params.to)];
    if (inUrl().from == params.from && inUrl().to == params.to) return;
    if (from == null || to == null) view.showAll();
    else view.show(from, to);
  }, [params.from, params.to]);
  useLayoutEffect(() => view.subscribe(() => setLater(inUrl())), []);
  return view;
}

/** A pane's options, which change only when something that it draws does. */
function usePaneOptions(run, layout, params, filter, flipName, more) {
  const path = layout && params.task ? runPath(run.id, `timelines/${layout.id}/links`) : null;
  const latest = useRef();
  latest.current = useApi(path, { id: params.task }).data ?? latest.current;
  const links = params.task && latest.current?.task === params.task ? latest.current : null;
  const allOpen = params.open ? params.open === "all" : layout?.groups.length <= OPEN_GROUPS;
  const flipped = new Set(params[flipName]?.split(",").map(Number));
  const colourBy = ["job", "outcome"].includes(params.colour) ? params.colour : "function";
  const options = useMemo(
    () => ({
      ...{ runId: run.id, live: run.live, layout, filter, colourBy, links, ...more },
      compact: Boolean(params.compact),
      isOpen: (index) => allOpen !== flipped.has(index),
    }),
    [
      layout,
      JSON.stringify([filter, { ...more, initialScroll: 0 }]),
      colourBy,
      links,
      params.compact,
      allOpen,
      params[flipName],
    ],
  );
  const onToggle = (index) =>
    setParams({ [flipName]: (flipped.delete(index) ? [...flipped] : [...flipped, index]).join(",") });
  return { options, onToggle, allOpen };
}

function Matches({ run, state, onSelect }) {
  const show = ({ total, tasks }) => html`<div>
    <h2>${total ? `${plural(total, "task")} ${total === 1 ? "matches" : "match"}` : "No task matches"}</h2>
    ${total > tasks.length && html`<p class="muted">The ${count(tasks.length)} longest:</p>`}
    <${TaskList} run=${run} tasks=${tasks} onSelect=${onSelect} />
  </div>`;
  return html`<${Loaded} state=${state}>${show}<//>`;
}

function Timeline({ run, layout, epoch, onExpired }) {
  const { params } = useRoute();
  const setLater = useDelayedParams();
  const filter = Object.fromEntries(Object.keys(NO_FILTER).map((name) => [name, params[name]]));
  const isFiltered = Object.values(filter).some(Boolean);
  const whatif = useApi(params.whatif ? runPath(run.id, "whatif") : null, scenarioOf(params), {
    version: epoch,
  });
  const prediction = whatif.data?.prediction;
  const view = useViewport(params, Math.max(layout.duration_s, whatif.data?.duration_s ?? 0), setLater);
  const task = useApi(
    params.task ? runPath(run.id, "task") : null,
    { id: params.task },
    { version: run.version },
  );
  const [stepping, setStepping] = useState(0);
  const searched = useApi((isFiltered || stepping) && !isReport ? runPath(run.id, "search") : null, filter, {
    version: run.version,
  });
  const inReport = useMemo(() => isReport && searchReport(filter), [JSON.stringify(filter)]);
  const matches = isReport ? { data: { total: inReport.length, tasks: inReport.slice(0, 50) } } : searched;
  const actual = usePaneOptions(run, layout, params, filter, "flip", {
    showCharts: params.charts !== "0",
    initialScroll: numberParam(params.y),
  });
  const potential = usePaneOptions(run, whatif.data, params, filter, "flip2", {
    endS: prediction?.makespan_s,
  });
  const marks = useProfileMarks(run);

  const select = (id) => setParams({ task: id }, { remember: true });
  const visit = (id) => setParams({ task: id, focus: 1 }, { remember: true });
  const stretch = task.data && [
    task.data.received_s ?? task.data.submit_s,
    task.data.end_s ?? task.data.submit_s,
  ];
  useEffect(() => {
    if (!params.focus || !stretch) return;
    const [from, to] = stretch;
    // A task that can already be seen is left where it is.
    if (to - from < view.span / 200) view.frame(from - 4 * (to - from), to + 4 * (to - from));
    else if (to < view.from || from > view.to) view.pan((from - view.from) / view.span - 0.3);
    setParams({ focus: null });
  }, [params.focus, task.data]);
  useEffect(() => {
    const tasks = matches.data?.tasks;
    if (!stepping || !tasks) return;
    const at = tasks.findIndex((each) => each.task === params.task);
    if (tasks.length) visit(tasks.at(at < 0 && stepping < 0 ? -1 : (at + stepping) % tasks.length).task);
    setStepping(0);
  }, [stepping, matches.data]);

  useKeys((event) => {
    const scroll = (px) =>
      document.querySelectorAll(".pane .scroller").forEach((lanes) => lanes.scrollBy(0, px));
    const actions = [
      ["w + =", () => view.zoom(1 / 1.4)],
      ["s -", () => view.zoom(1.4)],
      ["a ArrowLeft", () => view.pan(-0.15)],
      ["d ArrowRight", () => view.pan(0.15)],
      ["ArrowUp", () => scroll(-SCROLL_PX)],
      ["ArrowDown", () => scroll(SCROLL_PX)],
      ["0", () => view.showAll()],
      ["/", () => document.getElementById("search").focus()],
      ["n", () => setStepping(1)],
      ["p", () => setStepping(-1)],
      ["f", () => stretch && view.frame(...stretch)],
      ["c", () => layout.has_critical_path && toggleCritical(params)],
      ["i", () => layout.has_critical_path && toggleWhatIf(params)],
      ["Escape", () => setParams(params.task ? { task: null } : NO_FILTER)],
    ];
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const action = actions.find(([keys]) => keys.split(" ").includes(key));
    if (!action || (/Up|Down/.test(key) && event.target.closest("aside"))) return false;
    action[1]();
    return true;
  });

  const side = params.task
    ? [
        "Task",
        () => select(null),
        html`<${Loaded} state=${task}>${(data) => html`<${TaskDetails} key=${data.task} run=${run} task=${data} links=${actual.options.links} onSelect=${visit} />`}<//>`,
      ]
    : params.whatif && !params.q
      ? [
          "Prediction",
          () => toggleWhatIf(params),
          !whatif.error &&
            html`<${WhatIfDetails} run=${run} params=${params} layout=${layout} prediction=${prediction} />`,
        ]
      : isFiltered && [
          "Matches",
          () => setParams(NO_FILTER),
          html`<${Matches} run=${run} state=${matches} onSelect=${visit} />`,
        ];
  const shared = { view, onSelect: select, onExpired };
  return html`<div class="timeline">
    <${Toolbar} run=${run} params=${params} layout=${layout} view=${view} allOpen=${actual.allOpen} onNext=${setStepping} />
    <div class="timeline-body">
      <div class=${`panes ${params.whatif ? "both" : ""}`}>
        <${Pane} label="Actual timeline" title=${html`<b>Actual</b> ${seconds(run.live ? layout.duration_s : run.duration_s)}`} marks=${marks}
          onScroll=${(top) => setLater({ y: Math.round(top) || null })} ...${actual} ...${shared} />
        ${
          params.whatif &&
          html`<${WhatIfControls} run=${run} params=${params} layout=${layout} prediction=${prediction} />
          <div class="potential"><${Loaded} state=${whatif}>${() => html`<${Pane} label="Potential timeline"
            title=${html`<b>Predicted</b> ${seconds(prediction.makespan_s)}`} ...${potential} ...${shared} />`}<//></div>`
        }
      </div>
      ${side && html`<aside aria-label=${side[0]}><button class="quiet close" aria-label="Close" onClick=${side[1]}>✕</button>${side[2]}</aside>`}
    </div>
    <${Legend} run=${run} params=${params} colourBy=${actual.options.colourBy} />
  </div>`;
}

export function TimelinePage({ run }) {
  // Goes up when the server has forgotten a layout, which is then asked for again.
  const [epoch, setEpoch] = useState(0);
  const state = useApi(runPath(run.id, "timeline"), null, {
    version: `${run.live}${epoch}`,
    refreshMs: run.live ? LIVE_REFRESH_MS : null,
  });
  const layout = useMemo(() => state.data, [state.data?.id, epoch && state.data]);
  if (!layout) return html`<${Loaded} state=${state} />`;
  if (!layout.tasks && !layout.groups.some((group) => !group.node)) {
    return html`<${Empty} title=${run.live ? "No tasks yet" : "Nothing to draw"}>
      ${run.live ? "They appear here as the program submits them." : "This run has no tasks and no spans."}
    <//>`;
  }
  return html`${state.error && html`<${ErrorBox} error=${state.error} />`}
    <${Timeline} run=${run} layout=${layout} epoch=${epoch} onExpired=${() => setEpoch(epoch + 1)} />`;
}
