// Every panel's front end. Python sends HTML; an element with `data-action` sends back what was done to it.

const TREE_KEYS = {
  ArrowDown: "down", ArrowUp: "up", ArrowRight: "open", ArrowLeft: "close", Home: "first", End: "last",
  Enter: "measure", " ": "toggle", p: "pin", c: "compare", u: "undo", Escape: "stop",
};

/** Replaces the content, and keeps the focus, a half-typed value and the scroll positions. */
function replace(el, html) {
  const focused = el.contains(document.activeElement) ? document.activeElement : null;
  const scrolled = [...el.querySelectorAll("[data-key]")].map((each) => [each.dataset.key, each.scrollTop]);
  const find = (key) => el.querySelector(`[data-key="${CSS.escape(key)}"]`);
  el.innerHTML = html;
  for (const [key, top] of scrolled) find(key)?.scrollTo({ top });
  const again = focused?.dataset.key && find(focused.dataset.key);
  if (again) {
    if (again.tagName === "INPUT") again.value = focused.value;
    again.focus({ preventScroll: true });
  }
}

/** Scrolls the tree, and never the notebook around it. */
function reveal(row) {
  const tree = row.closest("[role=tree]");
  const top = Math.min(Math.max(tree.scrollTop, row.offsetTop + 2 * row.offsetHeight - tree.clientHeight), row.offsetTop);
  tree.scrollTo({ top });
}

async function copy(button) {
  try {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.textContent = "Copied";
  } catch {
    // A page that is not served from localhost or over HTTPS has no clipboard.
    getSelection().selectAllChildren(button.closest("section").querySelector("pre"));
    button.textContent = "Selected: press Ctrl+C";
  }
}

/** A widget's messages wait for the running cell to end. A new comm, on a subshell of its own, does not. */
async function stopPastRunningCell(kernel, address) {
  const comm = kernel.createComm("forklab.stop");
  comm.commsOverSubshells = "perComm";
  await comm.subshellStarted;
  await comm.open({ address }).done;
  comm.close();
}

function render({ model, el }) {
  function send(action, value = "") {
    const kernel = model.widget_manager?.kernel;
    if (action === "stop" && kernel?.supportsSubshells) stopPastRunningCell(kernel, model.get("address"));
    else model.send({ action, value });
  }
  let cursor = null;

  function draw() {
    replace(el, model.get("html"));
    const row = el.querySelector("[role=treeitem][aria-selected=true]");
    if (row && row.id !== cursor) reveal(row);
    cursor = row?.id;
  }

  el.addEventListener("click", (event) => {
    const target = event.target.closest("[data-copy], [data-action]:not(form, select)");
    if (target?.dataset.copy !== undefined) copy(target);
    else if (target) send(target.dataset.action, target.dataset.value);
  });
  el.addEventListener("change", ({ target }) => {
    if (target.dataset.action) send(target.dataset.action, target.value);
  });
  el.addEventListener("submit", (event) => {
    event.preventDefault();
    send(event.target.dataset.action, event.target.querySelector("input").value);
  });
  el.addEventListener("keydown", (event) => {
    // Inside a notebook, Enter does not submit a form by itself.
    if (event.key === "Enter" && event.target.matches("input")) event.target.form.requestSubmit();
    const action = event.target.matches("[role=tree]") && TREE_KEYS[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    send(action);
  });

  el.classList.add("forklab", "fl-panel");
  el.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrows and the letters for itself
  const dim = () => el.setAttribute("aria-busy", model.get("is_drawing"));
  model.on("change:html", draw);
  model.on("change:is_drawing", dim);
  draw();
  dim();
  send("shown");
  return () => {
    model.off("change:html", draw);
    model.off("change:is_drawing", dim);
  };
}

export default { render };
