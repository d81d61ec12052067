// Above the timeline, its search and switches. Below it, the legend.

import { setParams } from "../route.js";
import { seriesColour } from "../theme.js";
import { html, Swatch, useEffect, useRef, useState } from "../ui.js";
import { OUTCOME_VARIABLES } from "./window.js";

const TYPING_MS = 200;
const LEGEND_ENTRIES = 8;
export const NO_FILTER = { q: null, function: null, outcome: null, job: null, actor: null, critical: null };

export const toggleCritical = (params) => setParams({ critical: params.critical ? null : 1 });
export const toggleWhatIf = (params) =>
  setParams({ whatif: params.whatif ? null : "unlimited", nodes: null, cpus: null, policy: null });

function Search({ text, onNext }) {
  const [typed, setTyped] = useState(text);
  const timer = useRef();
  useEffect(() => setTyped(text), [text]);
  useEffect(() => () => clearTimeout(timer.current), []);
  const onInput = ({ target: { value } }) => {
    setTyped(value);
    clearTimeout(timer.current);
    timer.current = setTimeout(() => setParams({ q: value, task: null }), TYPING_MS);
  };
  const onKeyDown = (event) => {
    if (event.key === "Enter") onNext(event.shiftKey ? -1 : 1);
    if (event.key === "Escape") event.target.blur();
  };
  return html`<input id="search" type="search" placeholder="Search name, id or error  /" aria-label="Search tasks"
    value=${typed} onInput=${onInput} onKeyDown=${onKeyDown} />`;
}

export function Toolbar({ run, params, layout, view, allOpen, onNext }) {
  const choice = (
    name,
    label,
    options,
  ) => html`<select aria-label=${label} value=${params[name] ?? ""} onChange=${(event) => setParams({ [name]: event.target.value })}>
    <option value="">${`Any ${name}`}</option>
    ${[...new Set([...options, params[name]])].filter(Boolean).map((option) => html`<option value=${option}>${option}</option>`)}
  </select>`;
  const flag = (name, label, on = 1) =>
    html`<button aria-pressed=${params[name] === String(on)} onClick=${() => setParams({ [name]: params[name] ? null : on })}>${label}</button>`;
  const later = "Known once the run has ended";
  return html`<div class="toolbar strip">
    <${Search} text=${params.q ?? ""} onNext=${onNext} />
    ${choice("function", "Filter by function", run.functions)}
    ${choice("outcome", "Filter by outcome", [...Object.keys(OUTCOME_VARIABLES), "waiting"])}
    ${run.jobs.length > 1 && choice("job", "Filter by job", run.jobs)}
    <button aria-pressed=${Boolean(params.critical)} disabled=${!layout.has_critical_path} title=${run.live ? later : "C"} onClick=${() => toggleCritical(params)}>Critical path</button>
    <button aria-pressed=${Boolean(params.whatif)} disabled=${!layout.has_critical_path} title=${run.live ? later : "I"} onClick=${() => toggleWhatIf(params)}>What if</button>
    <span class="spacer" />
    <label class="field">Colour by
      <select value=${params.colour ?? "function"} onChange=${(event) => setParams({ colour: event.target.value })}>
        ${["function", "job", "outcome"].map((option) => html`<option>${option}</option>`)}
      </select>
    </label>
    ${flag("charts", "Hide charts", 0)}${flag("compact", "Compact")}
    <button onClick=${() => setParams({ open: allOpen ? "none" : "all", flip: null })}>${allOpen ? "Close all" : "Open all"}</button>
    <span class="joined">
      <button aria-label="Zoom out" onClick=${() => view.zoom(2)}>−</button>
      <button title="Show the whole run (0)" onClick=${() => view.showAll()}>Fit</button>
      <button aria-label="Zoom in" onClick=${() => view.zoom(0.5)}>+</button>
    </span>
  </div>`;
}

export function Legend({ run, params, colourBy }) {
  const names = { function: run.functions, job: run.jobs }[colourBy];
  const entries = names
    ? names.slice(0, LEGEND_ENTRIES).map((name, rank) => [name, seriesColour(rank)])
    : Object.entries(OUTCOME_VARIABLES).map(([name, variable]) => [name, `var(--${variable})`]);
  return html`<div class="legend">
    ${entries.map(
      ([name, colour]) => html`<button aria-pressed=${params[colourBy] === name} title=${`Show only ${name}`}
        onClick=${() => setParams({ [colourBy]: params[colourBy] === name ? null : name })}><${Swatch} colour=${colour} />${name}</button>`,
    )}
    ${names?.length > LEGEND_ENTRIES && html`<span><${Swatch} colour=${seriesColour(null)} />others</span>`}
    ${names?.length === 0 && html`<span><${Swatch} colour=${seriesColour(0)} />${run.name}</span>`}
    <span class="spacer" />
    ${["waiting", "fetching", "running", "blocked", "storing"].map((phase) => html`<span><i class=${`phase ${phase}`} />${phase}</span>`)}
  </div>`;
}
