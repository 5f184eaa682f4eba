// Runs when a view appears. Gradio supplies `element` and `trigger`.
element.addEventListener("click", (event) => {
  const copied = event.target.closest("[data-copy]");
  if (copied) navigator.clipboard?.writeText(document.getElementById(copied.dataset.copy).textContent);
  const clicked = event.target.closest("[data-action]");
  if (clicked) trigger("select", { ...clicked.dataset });
});

element.addEventListener("change", ({ target }) => {
  if (!target.files?.length) return;
  const reader = new FileReader();
  reader.onload = () => trigger("upload", { url: reader.result });
  reader.readAsDataURL(target.files[0]);
  target.value = "";
});
