// The view lives in the URL's fragment, `#/path?name=value`, which works in a saved report too.

import { useEffect, useState } from "./vendor/hooks.js";

const listeners = new Set();
let current = parse();

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

function parse() {
  const [, path, query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash);
  return {
    path: path.split("/").filter(Boolean).map(decode),
    params: Object.fromEntries(new URLSearchParams(query)),
  };
}

function announce() {
  current = parse();
  for (const listener of listeners) listener(current);
}
addEventListener("hashchange", announce);

/** `?name=value&…`, without the parameters that are null or empty. */
export function queryString(params) {
  const given = Object.entries(params ?? {}).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const href = (path, params) => `#/${path.map(encodeURIComponent).join("/")}${queryString(params)}`;
export const runHref = (runId, page, params) => href(page ? ["runs", runId, page] : ["runs", runId], params);
export const currentRoute = () => current;

/** Change some parameters; null removes one. Only with `remember` does Back return to the view before. */
export function setParams(changes, { remember = false } = {}) {
  // Read afresh: after Back, the URL changes before its event arrives.
  const { path, params } = parse();
  const target = href(path, { ...params, ...changes });
  if (target === location.hash) return;
  history[remember ? "pushState" : "replaceState"](null, "", target);
  announce();
}

export function useRoute() {
  const [, setRoute] = useState(current);
  useEffect(() => {
    listeners.add(setRoute);
    setRoute(current);
    return () => listeners.delete(setRoute);
  }, []);
  return current;
}

/** A parameter as a finite number, or null. */
export function numberParam(text) {
  return text && Number.isFinite(Number(text)) ? Number(text) : null;
}
