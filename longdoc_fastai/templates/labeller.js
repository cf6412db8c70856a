// The page of `Labeller`. Whatever comes from a document or a question is set as text, and never as markup.

const BLOCK_LENGTH = 2000; // The document is laid out in blocks, so that a highlight redraws only a few
const CONTEXT_LENGTH = 110;
const MOST_MATCHES = 500;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function button(className, label, key, action) {
  const element = make("button", className, ...(key ? [make("kbd", "", key)] : []), label);
  // The second click of a double one would land on the next question.
  element.addEventListener("click", (event) => event.detail < 2 && action());
  return element;
}

const inOneLine = (text) => text.replace(/\s+/g, " ");
const percent = (share) => (share == null ? "" : `${Math.round(100 * share)}%`);

/** The whole document, with a search box. `onSelect` gets the start and the end of text that is selected. */
class DocumentPane {
  constructor(onSelect) {
    this.search = Object.assign(make("input", ""), { type: "search", placeholder: "Search the document ( / )" });
    this.count = make("span", "ld-quiet");
    this.body = make("div", "ld-text");
    this.element = make("section", "ld-document", make("div", "ld-row", this.search, this.count), this.body);
    this.show("");

    this.search.addEventListener("input", () => this.find());
    this.search.addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.showMatch(this.match + (event.shiftKey ? -1 : 1));
    });
    this.body.addEventListener("mousedown", () => {
      const onRelease = (event) => {
        const span = this.selectedSpan(event);
        if (span && this.text.slice(span.start, span.end).trim()) onSelect(this.withContext(span));
      };
      window.addEventListener("mouseup", onRelease, { once: true, capture: true });
    });
  }

  /** A mark is stored as a quotation, so words that the document has twice take their neighbours along. */
  withContext({ start, end }) {
    for (let tries = 0; tries < 40 && this.occurrences(this.text.slice(start, end), 2).length > 1; tries++) {
      start -= this.text.slice(Math.max(start - 40, 0), start).match(/\S*\s*$/)[0].length;
      end += this.text.slice(end, end + 40).match(/^\s*\S*/)[0].length;
    }
    return { start, end };
  }

  occurrences(quotation, most) {
    const words = quotation.split(/\s+/).filter(Boolean);
    const pattern = new RegExp(words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("\\s*"), "gi");
    const spans = [];
    for (const found of words.length ? this.text.matchAll(pattern) : []) {
      if (spans.push({ start: found.index, end: found.index + found[0].length }) === most) break;
    }
    return spans;
  }

  show(text) {
    Object.assign(this, { text, blocks: [], painted: new Set(), spans: [], matches: [], match: 0 });
    let start = 0;
    for (const [number, page] of text.split("\f").entries()) {
      for (let from = 0; from < page.length; ) {
        const lineEnd = page.indexOf("\n", from + BLOCK_LENGTH);
        const to = lineEnd < 0 ? page.length : lineEnd + 1;
        const element = make("div", "ld-block", page.slice(from, to));
        if (from === 0 && page.length < text.length) element.dataset.page = `Page ${number + 1}`;
        this.blocks.push({ element, start: start + from, end: start + to });
        from = to;
      }
      start += page.length + 1;
    }
    this.body.replaceChildren(this.blocks.reduce((all, block) => (all.append(block.element), all), new DocumentFragment()));
  }

  selectedSpan({ clientX, clientY }) {
    const selection = window.getSelection();
    if (this.body.contains(selection.anchorNode) && !this.body.contains(selection.focusNode)) {
      // The mouse has left the pane, so the selection ends at the nearest place inside it.
      const box = this.body.getBoundingClientRect();
      const within = (place, low, size) => Math.min(Math.max(place, low + 4), low + size - 4);
      const [x, y] = [within(clientX, box.left, this.body.clientWidth), within(clientY, box.top, box.height)];
      const caret = document.caretPositionFromPoint?.(x, y);
      if (!this.body.contains(caret?.offsetNode ?? null)) return null;
      selection.extend(caret.offsetNode, caret.offset);
    }
    if (selection.isCollapsed) return null;
    const range = selection.getRangeAt(0);
    const touched = this.blocks.filter((block) => range.intersectsNode(block.element));
    if (!touched.length) return null;
    const offsetIn = (block, node, offset, otherwise) => {
      if (!block.element.contains(node)) return otherwise;
      const before = new Range();
      before.setStart(block.element, 0);
      before.setEnd(node, offset);
      return block.start + before.toString().length;
    };
    const [first, last] = [touched[0], touched.at(-1)];
    const start = offsetIn(first, range.startContainer, range.startOffset, first.start);
    const end = offsetIn(last, range.endContainer, range.endOffset, last.end);
    selection.removeAllRanges();
    return { start, end };
  }

  find() {
    this.matches = this.occurrences(this.search.value, MOST_MATCHES);
    this.showMatch(0);
  }

  showMatch(number) {
    const total = this.matches.length;
    this.match = total ? (number + total) % total : 0;
    const more = total === MOST_MATCHES ? " or more" : "";
    this.count.textContent = total ? `${this.match + 1} of ${total}${more}` : this.search.value.trim() ? "Not found" : "";
    this.highlight(this.spans);
    if (total) this.scrollTo(this.matches[this.match].start);
  }

  highlight(spans) {
    this.spans = spans;
    const found = this.matches.map((one, i) => ({ ...one, kind: i === this.match ? "ld-this-match" : "ld-match" }));
    for (const block of this.blocks) {
      const own = [...spans, ...found].filter((span) => span.start < block.end && span.end > block.start);
      if (!own.length && !this.painted.delete(block)) continue;
      if (own.length) this.painted.add(block);
      const inside = own.flatMap((span) => [span.start, span.end]).filter((cut) => cut > block.start && cut < block.end);
      const cuts = [...new Set([block.start, ...inside, block.end])].sort((a, b) => a - b);
      const pieces = cuts.slice(1).map((end, i) => {
        const kinds = own.filter((span) => span.start < end && span.end > cuts[i]).map((span) => span.kind);
        const piece = make("span", kinds.join(" "), this.text.slice(cuts[i], end));
        piece.dataset.start = cuts[i];
        return piece;
      });
      block.element.replaceChildren(...pieces);
    }
  }

  scrollTo(start) {
    const piece = this.body.querySelector(`[data-start="${start}"]`);
    if (!piece) return;
    // Twice, since the blocks get their true height only once they are in view.
    const centre = () => {
      this.body.scrollTop += piece.getBoundingClientRect().top - this.body.getBoundingClientRect().top - 120;
    };
    centre();
    requestAnimationFrame(() => requestAnimationFrame(() => piece.isConnected && centre()));
  }
}

function figuresPanel(figures, current, wasOpen) {
  const line = figures.questions?.[current];
  const own = line?.right == null ? "" : `This question: ${percent(line.right)} right, and ${percent(line["by guessing"])} by guessing; ${line.trend}.`;
  const progress = figures.n_documents ? `${figures.n_labelled} of ${figures.n_documents} documents have answers. ` : "";
  const panel = make("div", "ld-figures", make("p", "", progress + (figures.verdict ?? "")), make("p", "", own));
  if (figures.questions?.length > 1) {
    const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", String(cell))));
    const rows = figures.questions.map((one, i) =>
      row("td", [figures.names[i], one.documents, percent(one.right), percent(one["by guessing"]), one.trend]),
    );
    const table = make("table", "", row("th", ["Question", "Documents", "Right", "By guessing", "Trend"]), ...rows);
    panel.append(Object.assign(make("details", "", make("summary", "", "All questions"), table), { open: wasOpen }));
  }
  return panel;
}

function render({ model, el }) {
  const pane = new DocumentPane(addSelection);
  const [asking, cards, below] = [make("div", ""), make("div", "ld-cards"), make("div", "")];
  const notice = make("p", "ld-notice");
  const columns = make("div", "ld-columns", make("section", "ld-question", asking, notice, cards), pane.element);
  const root = make("div", "ld-labeller", columns, below);
  root.tabIndex = 0;
  root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the keys for its own
  notice.setAttribute("role", "alert");
  el.append(root);

  let view, marks, isOffered, waiting, shownDocument;
  let typedAhead = []; // Keys that are pressed during a save are for the questions after it
  const isSame = (one, other) => one.start === other.start && one.end === other.end;
  const isPassage = (mark) => view.passages.some((passage) => isSame(passage, mark));
  const isMarked = (span) => marks.some((mark) => isSame(mark, span));
  const textOf = (mark) => mark.text ?? pane.text.slice(mark.start, mark.end);

  function send(action, more = {}) {
    if (waiting) return;
    const tellOfDelay = () => {
      typedAhead = [];
      notice.textContent = "That is not saved yet: the kernel is busy or gone. After a restart, run this cell again.";
    };
    waiting = setTimeout(tellOfDelay, 3000); // first, because sending to a kernel that is gone throws
    model.send({ action, step: view.step, ...more });
  }

  const answer = (number) => send("answer", { answer: number, marks: marks.map(textOf) });

  function setMarks(chosen, scrollTo) {
    [marks, isOffered] = [chosen, false];
    draw();
    if (scrollTo) pane.scrollTo(scrollTo.start);
    showChosenCard(scrollTo);
  }

  function showChosenCard(passage) {
    const chosen = [...cards.querySelectorAll(".ld-chosen")];
    const card = chosen.find((one) => one.passage === passage) ?? chosen[0];
    cards.scrollTop = card ? card.offsetTop - 6 : 0;
  }

  function addSelection(span) {
    if (!view.is_done) setMarks([...(isOffered ? [] : marks), span]);
  }

  function choose(passage, addsIt) {
    const others = marks.filter((mark) => !isSame(mark, passage));
    setMarks(isMarked(passage) && !isOffered ? others : [...(addsIt ? others : []), passage], passage);
  }

  function passageCard(passage) {
    const { start, end } = passage;
    const quoted = make(
      "div", "",
      make("span", "ld-quiet", inOneLine(pane.text.slice(Math.max(start - CONTEXT_LENGTH, 0), start)).replace(/^\S*/, "…")),
      make("span", "ld-own", inOneLine(pane.text.slice(start, end))),
      make("span", "ld-quiet", inOneLine(pane.text.slice(end, end + CONTEXT_LENGTH)).replace(/\S*$/, "…")),
    );
    const title = make("div", "ld-title", `Page ${passage.page}${isMarked(passage) ? " · marked" : ""}`);
    const card = make("div", `ld-passage${isMarked(passage) ? " ld-chosen" : ""}`, title, quoted);
    card.addEventListener("click", (event) => event.detail < 2 && choose(passage, event.shiftKey));
    return Object.assign(card, { passage });
  }

  function ownMark(mark) {
    const remove = button("", "Remove", "", () => setMarks(marks.filter((other) => other !== mark)));
    return make("div", "ld-passage ld-chosen ld-selection", make("span", "", inOneLine(textOf(mark))), remove);
  }

  function moves() {
    const back = Object.assign(button("", "Back", "←", () => send("back")), { disabled: !view.can_go_back });
    const undo = Object.assign(button("", "Undo", "U", () => send("undo")), { disabled: !view.can_undo });
    return make("div", "ld-row", back, ...(view.is_done ? [] : [button("", "Skip", "→", () => send("skip"))]), undo);
  }

  function drawEnd() {
    const again = button("ld-answer", `Go to the ${view.n_open} skipped`, "", () => send("skipped"));
    asking.replaceChildren(make("h3", "", "That was the last question."), ...(view.n_open ? [again] : []), moves());
  }

  function drawQuestion() {
    const answers = view.answers.map((text, i) =>
      button(`ld-answer${i === view.given ? " ld-given" : ""}`, text, i < 9 ? String(i + 1) : "", () => answer(i)),
    );
    const hint = view.passages.length
      ? "Mark the evidence: click a passage, use ↑ and ↓, or select text in the document."
      : "No passage has the question's words. Select the text that shows the answer in the document.";
    const left = view.n_open == null ? "" : ` · ${view.n_open} left`;
    asking.replaceChildren(
      make("div", "ld-quiet ld-place", `${shownDocument.name} · question ${view.number + 1} of ${view.n_questions}${left}`),
      make("h3", "", view.name),
      make("p", "ld-wording", view.wording === view.name ? "" : view.wording),
      make("div", "ld-row ld-buttons", make("div", "ld-row", ...answers), moves()),
      make("p", "ld-quiet", hint, make("span", "ld-keys", " Click here first, to use the keys.")),
    );
    cards.replaceChildren(...marks.filter((mark) => !isPassage(mark)).map(ownMark), ...view.passages.map(passageCard));
    const withKind = (kind) => (span) => ({ ...span, kind });
    pane.highlight([...view.passages.map(withKind("ld-suggested")), ...marks.map(withKind("ld-marked"))]);
  }

  function draw() {
    const hadFocus = root.contains(document.activeElement) && document.activeElement !== pane.search;
    if (view.is_done) drawEnd();
    else drawQuestion();
    if (hadFocus) root.focus({ preventScroll: true });
  }

  function drawFigures() {
    const wasOpen = below.querySelector(".ld-figures details")?.open ?? false;
    below.replaceChildren(figuresPanel(model.get("figures"), view.number, wasOpen));
    if (view.unread.length) {
      const summary = make("summary", "", `${view.unread.length} document(s) cannot be read, and are passed over`);
      below.append(make("details", "ld-quiet", summary, ...view.unread.map((error) => make("p", "", error))));
    }
  }

  function update() {
    clearTimeout(waiting);
    [view, waiting] = [model.get("question"), null];
    const isRetry = Boolean(view.problem && marks);
    if (shownDocument !== model.get("document")) {
      shownDocument = model.get("document");
      pane.show(shownDocument.text ?? "");
    }
    if (!isRetry) {
      isOffered = Boolean(view.offers_first);
      marks = view.is_done ? [] : isOffered ? view.passages.slice(0, 1) : view.marks;
      pane.search.value = "";
      pane.find();
    }
    notice.textContent = view.problem;
    root.dataset.step = view.step;
    root.classList.toggle("ld-done", Boolean(view.is_done));
    draw();
    drawFigures();
    showChosenCard();
    pane.scrollTo((marks[0] ?? view.passages?.[0])?.start);
    if (view.problem) typedAhead = [];
    while (typedAhead.length && !waiting) actionsOfKeys()[typedAhead.shift()]?.();
  }

  function moveChoice(step) {
    const next = view.passages.findIndex(isMarked) + step;
    const passage = view.passages[next < -1 ? view.passages.length - 1 : next];
    setMarks([...marks.filter((mark) => !isPassage(mark)), ...(passage ? [passage] : [])], passage);
  }

  function actionsOfKeys() {
    const keys = { ArrowLeft: () => send("back"), u: () => send("undo"), U: () => send("undo") };
    if (!view.is_done) {
      Object.assign(keys, { ArrowRight: () => send("skip"), "/": () => pane.search.focus() });
      Object.assign(keys, { ArrowDown: () => moveChoice(1), ArrowUp: () => moveChoice(-1) });
      view.answers.slice(0, 9).forEach((_, i) => (keys[i + 1] = () => answer(i)));
    }
    return keys;
  }

  root.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    event.stopPropagation();
    if (event.target === pane.search) return event.key === "Escape" ? root.focus() : undefined;
    const keys = actionsOfKeys();
    if (!Object.hasOwn(keys, event.key) && !/^[1-9]$/.test(event.key)) return;
    event.preventDefault();
    if (event.repeat) return; // a key that is held down must not answer unseen questions
    if (waiting) typedAhead.push(event.key);
    else keys[event.key]?.();
  });

  model.on("change:question", update);
  model.on("change:figures", drawFigures);
  update();
  requestAnimationFrame(() => pane.scrollTo(view.passages?.[0]?.start));
  return () => clearTimeout(waiting);
}

export default { render };
