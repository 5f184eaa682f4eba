// Keeps the form's texts, and shows what the server makes of them. Gradio supplies `element` and `server`.
let texts = {};
let drawn = { fields: "", starts: "" };
let latest = 0;
let pause;
const find = (selector) => element.querySelector(selector);
const all = (selector) => [...element.querySelectorAll(selector)];
window.etudeTexts = () => texts;

function fill() {
  for (const input of all("[data-key]")) {
    const text = texts[input.dataset.key] ?? "";
    if (input.options && ![...input.options].some((option) => option.value === text)) input.add(new Option(text, text));
    input.value = text;
  }
}

function redraw(html) {
  const open = new Map(all("details").map((section) => [section.id, section.open]));
  const focused = document.activeElement?.id;
  find("#fields").innerHTML = html;
  for (const section of all("details")) section.open = open.get(section.id) ?? section.open;
  fill();
  if (focused) document.getElementById(focused)?.focus();
}

function mark(errors) {
  for (const place of all("[data-error]")) {
    const error = errors[place.dataset.error] ?? "";
    if (error && !place.textContent) place.closest("details")?.setAttribute("open", "");
    place.textContent = error;
  }
  for (const input of all("[data-key]")) {
    input.setAttribute("aria-invalid", input.dataset.key in errors);
    input.classList.toggle("set", input.value !== "");
  }
  for (const section of all("details")) {
    const count = section.querySelectorAll(".set").length;
    section.querySelector(".count").textContent = count ? `${count} set` : "";
  }
}

async function review() {
  const asked = ++latest;
  const answer = await server.review(texts);
  if (asked !== latest) return;
  if (answer.fields !== drawn.fields) redraw(answer.fields);
  if (answer.starts !== drawn.starts) {
    const chosen = find("#start-from").value || "recipe:quickstart";
    find("#start-from").innerHTML = answer.starts;
    find("#start-from").value = chosen;
  }
  drawn = answer;
  mark(answer.errors);
  document.getElementById("yaml").textContent = answer.yaml;
  document.getElementById("command").textContent = answer.command;
}

async function begin(choice) {
  const answer = await server.begin(choice);
  find("#start-error").textContent = answer.error ?? "";
  if (answer.error) return;
  texts = answer.texts;
  fill();
  await review();
}

element.addEventListener("input", async ({ target }) => {
  if (target.dataset.key) {
    texts[target.dataset.key] = target.value;
    clearTimeout(pause);
    pause = setTimeout(review, target.options ? 0 : 250);
  } else if (target.id === "start-from") {
    const [kind, ...name] = target.value.split(":");
    begin({ kind, name: name.join(":") });
  } else if (target.files?.length) {
    await begin({ kind: "file", name: target.files[0].name, text: await target.files[0].text() });
    find("#start-from").value = "nothing:";
    target.value = "";
  }
});

begin({ kind: "recipe", name: "quickstart" });
