// Holds the place and what was typed, sends them to the server, and shows the tab that it draws.
// Gradio supplies `element` and `server`. The templates ask for behaviour through these attributes:
//   data-go       a click merges this JSON into the place; null removes a key
//   data-place    the input's value is this key of the place, and data-value is the value that is drawn
//   data-typed    the input's value is kept under this key, and data-value is its default
//   data-slot     the input's value is this slot of the New run form
//   data-action   a click runs this action, with the named inputs of the enclosing data-inputs
//   data-problem  shows the error of the action whose button has the same data-blame
//   data-live     this text takes the element's place while the server is lost
//   data-scroll   a click scrolls to the element of this id
//   data-reveal   the sections around it are opened when it appears
const SECONDS_OF_SILENCE = 30; // a tunnel that has died may never answer
const find = (selector) => element.querySelector(selector);
const all = (selector, within = element) => [...within.querySelectorAll(selector)];
const visit = recall("visit") ?? remember("visit", crypto.getRandomValues(new Uint32Array(4)).join("-"));
const typed = recall("typed") ?? {};
const opened = recall("opened") ?? {};
const acting = new Set();
const revealed = new WeakSet();
let place = placeInAddress();
let problem = {};
let asked = 0;
let drawn = "";
let mark = null; // the checksum of `drawn`, so that the server sends only HTML that has changed
let timer;
let ready = false;
let justSent = false;
let awaited = null; // "check" or "start", from that click until its verdict or the user's next move

function placeInAddress() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

// Safari refuses a page that writes its address often, so that is done only when it changes.
function writeAddress(how) {
  const hash = `#${new URLSearchParams(place)}`;
  if (hash !== location.hash) history[how](null, "", hash);
}

function state() {
  const ofForm = { source: form().source, undo: forms.length > 1 ? "yes" : "" };
  return { visit, place, slots: form().slots, typed: { ...typed, ...ofForm } };
}

function setTyped(changes) {
  Object.assign(typed, changes);
  remember("typed", Object.fromEntries(Object.entries(typed).filter(([key]) => !key.startsWith("changes:"))));
}

async function call(name, more) {
  const silence = setTimeout(showLost, 1000 * SECONDS_OF_SILENCE);
  const answer = await server[name]({ ...state(), ...more }).catch(() => null);
  clearTimeout(silence);
  if (!answer) showLost();
  return answer;
}

function showLost() {
  find("#lost").hidden = false;
  for (const live of all("[data-live]")) live.textContent = live.dataset.live;
}

// Any answer that is still on its way is dropped, since it was drawn for an earlier state.
function refreshAfter(milliseconds = 0) {
  asked += 1;
  clearTimeout(timer);
  timer = setTimeout(refresh, milliseconds);
}

async function refresh() {
  const mine = asked;
  ready ||= await begin();
  const answer = ready && mine === asked && (await call("draw", { mark }));
  if (mine !== asked) return;
  if (!answer) return refreshAfter(2000);
  if (answer.started && form().slots["run.dir"]?.trim() === answer.started) {
    setSlot("run.dir", answer.next_name);
    return awaited === "start" ? go({ tab: "runs", run: answer.started }) : refreshAfter();
  }
  if (answer.storable) {
    form().storable = answer.storable;
    storeForms();
  }
  place = answer.place;
  writeAddress("replaceState");
  show(answer);
  refreshAfter(1000 * answer.seconds);
}

async function begin() {
  const source = "recipe:quickstart";
  const answer = await call("act", { given: forms.length ? { action: "new.restore" } : { action: "new.load", source } });
  if (!answer || ready) return ready;
  if (forms.length) form().slots = answer.slots ?? form().slots;
  else replaceForm(answer.slots ?? {}, source);
  setTyped(answer.typed ?? {});
  return true;
}

function show(answer) {
  const page = document.documentElement;
  const follows = justSent || (find("[data-writing]") && page.scrollHeight - innerHeight - scrollY < 60);
  justSent = false;
  drawn = answer.html ?? drawn;
  if (answer.html !== null || !find("#lost").hidden) morph(find("#tab"), drawn);
  find("#lost").hidden = true;
  mark = answer.mark;
  find("#tab").removeAttribute("aria-busy");
  fill();
  for (const found of all("[data-reveal]").filter((one) => !revealed.has(one))) {
    revealed.add(found);
    const section = found.closest("details");
    if (section) section.open = opened[section.id] = true;
  }
  if (awaited && find("[data-refused]")) {
    awaited = null;
    showVerdict();
  }
  if (follows) scrollTo(0, page.scrollHeight);
}

function showVerdict() {
  const invalid = find('[aria-invalid="true"]');
  const section = invalid?.closest("details");
  if (section) section.open = true;
  (invalid ?? find("#outcome"))?.scrollIntoView({ block: "center" });
  invalid?.focus({ preventScroll: true });
}

function fill() {
  for (const tab of all('[role="tab"]')) tab.setAttribute("aria-selected", tab.dataset.tab === place.tab);
  for (const section of all("details[id]")) section.open = opened[section.id] ?? section.open;
  for (const shown of all("[data-problem]")) shown.textContent = problem[shown.dataset.problem] ?? "";
  for (const input of all("[data-slot], [data-typed], [data-value]")) {
    const { slot, typed: key, value: usual = "" } = input.dataset;
    let text = (slot ? form().slots[slot] : typed[key]) ?? usual;
    if (input.options && ![...input.options].some((option) => option.value === text)) text = usual;
    if (input.type === "checkbox") input.checked = Boolean(text);
    else if (input.value !== text && !(input.type === "number" && input === document.activeElement)) input.value = text;
  }
}

function go(changes, pause = 0) {
  const isElsewhere = ["tab", "task", "page"].some((key) => changes[key] && changes[key] !== place[key]);
  place = Object.fromEntries(Object.entries({ ...place, ...changes }).filter(([, value]) => value !== null));
  if (!pause) writeAddress(isElsewhere ? "pushState" : "replaceState");
  if (isElsewhere) scrollTo(0, 0);
  find("#tab").setAttribute("aria-busy", "true");
  awaited = null;
  refreshAfter(pause);
}

async function act(control, more = {}) {
  const { action, blame } = control.dataset;
  if (acting.has(action)) return;
  acting.add(action);
  const inputs = all("[name]", control.closest("[data-inputs]") ?? control);
  const values = inputs.map((input) => [input.name, valueOf(input)]);
  const answer = await call("act", { given: { ...control.dataset, ...Object.fromEntries(values), ...more } });
  acting.delete(action);
  if (!answer) return;
  problem = { [blame]: answer.error };
  if (answer.slots) replaceForm(answer.slots, more.source);
  for (const [key, text] of Object.entries(answer.sent ?? {})) setTyped({ [key]: (typed[key] ?? "").replace(text, "") });
  setTyped(answer.typed ?? {});
  go(answer.place ?? {});
  justSent = Boolean(answer.sent);
  if (justSent) fill();
  if (action === "new.check") awaited = "starts" in control.dataset ? "start" : "check";
}

function valueOf(input) {
  return input.type === "checkbox" ? (input.checked ? "yes" : "") : input.value;
}

function actOnFile(input) {
  const [file] = input.files;
  const reader = new FileReader();
  const isImage = input.accept.startsWith("image");
  reader.onload = () => act(input, isImage ? { url: reader.result } : { source: `file:${file.name}`, text: reader.result });
  reader[isImage ? "readAsDataURL" : "readAsText"](file);
  input.value = "";
}

async function copy(button) {
  const shown = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(shown); // this shows what was taken, and serves where there is no clipboard
  await navigator.clipboard?.writeText(shown.textContent).catch(() => null);
}

element.addEventListener("click", ({ target }) => {
  const clicked = target.closest("[data-go], [data-tab], button[data-action], [data-copy], [data-scroll], #undo, #show-verdict");
  if (!clicked) return;
  if (clicked.dataset.tab) go({ tab: clicked.dataset.tab, seen: null });
  else if (clicked.dataset.go) go(JSON.parse(clicked.dataset.go));
  else if (clicked.dataset.action) act(clicked);
  else if (clicked.dataset.copy) copy(clicked);
  else if (clicked.dataset.scroll) find(`#${clicked.dataset.scroll}`).scrollIntoView({ block: "center" });
  else if (clicked.id === "show-verdict") showVerdict();
  else {
    undoForm();
    go({});
  }
});

element.addEventListener("input", ({ target }) => {
  const pause = target.options ? 0 : 200;
  const { slot, typed: key, place: part, resets = "" } = target.dataset;
  const changes = Object.fromEntries(resets.split(" ").map((name) => [name, null]));
  problem = {};
  if (target.type === "file") return target.files.length && actOnFile(target);
  if (target.id === "start-from") return act(target, { source: target.value });
  if (slot) setSlot(slot, target.value, "guarded" in target.dataset);
  if (key) setTyped({ [key]: valueOf(target) });
  if (part && target.value === "") return; // a number is being retyped
  go(part ? { ...changes, [part]: target.value } : changes, pause);
});

element.addEventListener("keydown", (event) => {
  if (event.target.id !== "message" || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  find("#send").click();
});

element.addEventListener("focusout", ({ target }) => target.type === "number" && refreshAfter());

// A section's toggle does not bubble, so it is heard on its way down.
element.addEventListener(
  "toggle",
  ({ target }) => remember("opened", Object.assign(opened, { [target.id]: target.open })),
  true,
);

addEventListener("popstate", () => {
  place = placeInAddress();
  refreshAfter();
});

refresh();
