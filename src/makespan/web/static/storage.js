// Browsers may refuse storage, to a file for one. Values then last as long as the page.

const fallback = new Map();

export function stored(name) {
  try {
    return localStorage.getItem(`makespan.${name}`) ?? fallback.get(name);
  } catch {
    return fallback.get(name);
  }
}

export function store(name, value) {
  try {
    localStorage.setItem(`makespan.${name}`, value);
  } catch {
    fallback.set(name, value);
  }
}
