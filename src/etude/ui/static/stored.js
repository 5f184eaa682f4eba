// Keeps what was typed in the browser's storage, apart for each project. Gradio supplies `element`.
const project = element.querySelector("#frame").dataset.project;

// What is `lasting` is also found by another browser tab, such as the one that a new link opens.
function remember(name, value, lasting = false) {
  try {
    for (const store of lasting ? [sessionStorage, localStorage] : [sessionStorage]) {
      store.setItem(`etude-${project}-${name}`, JSON.stringify(value));
    }
  } catch {
    // Storage is full or turned off. The page works without it, until it is reloaded.
  }
  return value;
}

function recall(name) {
  try {
    const key = `etude-${project}-${name}`;
    return JSON.parse(sessionStorage.getItem(key) ?? localStorage.getItem(key));
  } catch {
    return null;
  }
}
