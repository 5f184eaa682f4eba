// Changes a part of the page to match new HTML. Nodes that stay keep their focus, selection, scrolling and typed text.
function morph(target, html) {
  const parsed = document.createElement("template");
  parsed.innerHTML = html;
  morphChildren(target, parsed.content);
}

function morphChildren(target, wanted) {
  const ids = new Set([...wanted.children].map((child) => child.id));
  for (const child of [...target.children]) if (child.id && !ids.has(child.id)) child.remove();
  let next = target.firstChild;
  for (const node of [...wanted.childNodes]) {
    let match = next;
    while (node.id && match && match.id !== node.id) match = match.nextSibling;
    if (match?.nodeName !== node.nodeName || (match.id || "") !== (node.id || "")) {
      target.insertBefore(node, next);
      continue;
    }
    while (next !== match) next = removed(next);
    morphNode(match, node);
    next = match.nextSibling;
  }
  while (next) next = removed(next);
}

function morphNode(target, wanted) {
  if (target.nodeType !== Node.ELEMENT_NODE) {
    if (target.data !== wanted.data) target.data = wanted.data;
  } else if (!target.isEqualNode(wanted)) {
    for (const name of new Set([...target.getAttributeNames(), ...wanted.getAttributeNames()])) {
      const value = wanted.getAttribute(name);
      if (name === "open" || value === target.getAttribute(name)) continue; // the user opens and closes sections
      if (value === null) target.removeAttribute(name);
      else target.setAttribute(name, value);
    }
    morphChildren(target, wanted);
  }
}

function removed(node) {
  const following = node.nextSibling;
  node.remove();
  return following;
}
